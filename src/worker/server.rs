//! A worker's own side: it answers each call on a thread of its own, so that none waits for another.

use std::{
    collections::HashMap,
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    panic::{self, AssertUnwindSafe},
    path::Path,
    sync::{Arc, Weak},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use parking_lot::Mutex;
use rustix::process::{Signal, set_parent_process_death_signal};
use tracing::info;

#[cfg(feature = "fault-injection")]
use super::{Injected, remembered::Remembered};
use super::{
    OpenedFor, WithBackend, channel,
    protocol::{
        Answer, Call, CallError, Message, Outcome, Residency, Sent, Setup, StartError, State, Step,
    },
};
use crate::{
    backend::{Backend, is_out_of_memory},
    filecoin::Kind,
    groth16::{Ahead, Key, LaneInput, Lap, Need, Unreadable},
    health::Dependency,
    keys::{KeyFolder, KeyId},
    r1cs::Witness,
};

/// How often a GPU's worker reports its memory, which other programs change at any time.
const REPORT_PERIOD: Duration = Duration::from_millis(250);

/// Serves the socket on standard input until it closes.
pub fn serve() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"proofd-worker")?;
    // Terminals and service managers signal every process, but the service needs its workers while it drains.
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        #[allow(unsafe_code)]
        // SAFETY: no handler is installed.
        unsafe {
            libc::signal(signal, libc::SIG_IGN)
        };
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (setup, _): (Setup, _) =
        channel::receive(&socket).ok().flatten().context("only `proofd serve` starts a worker")?;
    let data_dir = Path::new(&setup.data_dir);
    let keys =
        KeyFolder::at(setup.params_dir.clone().into(), setup.dev_params).caching_in(data_dir);
    let purpose = OpenedFor::Serving { data_dir, is_restart: setup.is_restart };
    let served = setup.device.open(purpose, Session { socket: &socket, keys, setup: &setup });
    served.or_else(|error| {
        let sort = if is_out_of_memory(&error) { StartError::NoRoom } else { StartError::Broken };
        channel::send(&socket, &Err::<State, _>(sort(format!("{error:#}"))), &[])
    })
}

struct Session<'a> {
    socket: &'a UnixStream,
    keys: KeyFolder,
    #[cfg_attr(not(feature = "fault-injection"), expect(dead_code))]
    setup: &'a Setup,
}

impl WithBackend for Session<'_> {
    fn note_methods(&mut self, choice: String) {
        info!("the GPU adds points by {choice}");
    }

    fn run<B: Backend>(self, device: B) -> Result<()> {
        #[cfg(feature = "fault-injection")]
        self.setup.injected.start()?;
        let Self { socket, keys, .. } = self;
        let (loaded, replies) = (Mutex::default(), Mutex::new(socket.try_clone()?));
        let server = Arc::new(Server {
            loaded,
            device,
            keys,
            replies,
            #[cfg(feature = "fault-injection")]
            injected: self.setup.injected.clone(),
            #[cfg(feature = "fault-injection")]
            remembered: Remembered::from_environment(),
        });
        let state = server.state();
        channel::send(socket, &Ok::<_, StartError>(&state), &[])?;
        if state.memory.used.is_some() {
            let server = server.clone();
            thread::Builder::new().name("reports".into()).spawn(move || {
                loop {
                    thread::sleep(REPORT_PERIOD);
                    server.tell(0, None);
                }
            })?;
        }
        let mut running = HashMap::<u64, Weak<Ahead>>::new();
        while let Some(((number, call), files)) = channel::receive(socket)? {
            if let Call::Ahead(witnesses) = &call {
                if let Some(ahead) = running.get(&number).and_then(Weak::upgrade) {
                    ahead.give(numbered(witnesses, files));
                }
                continue;
            }
            let (server, ahead) = (server.clone(), Arc::default());
            running.retain(|_, ahead| ahead.strong_count() > 0);
            running.insert(number, Arc::downgrade(&ahead));
            thread::Builder::new().spawn(move || {
                let answer = AssertUnwindSafe(|| server.answer(number, call, files, ahead));
                let panicked = |_| Err(CallError::Broken("the worker panicked".into()));
                server.tell(number, Some(panic::catch_unwind(answer).unwrap_or_else(panicked)));
            })?;
        }
        Ok(())
    }
}

struct Server<B: Backend> {
    loaded: Mutex<HashMap<KeyId, Arc<Key<B>>>>,
    device: B,
    keys: KeyFolder,
    replies: Mutex<UnixStream>,
    #[cfg(feature = "fault-injection")]
    injected: Injected,
    #[cfg(feature = "fault-injection")]
    remembered: Option<Remembered>,
}

fn numbered(witnesses: &[Sent], files: Vec<File>) -> Vec<(u64, Witness)> {
    witnesses
        .iter()
        .zip(files)
        .map(|(sent, file)| (sent.id, Witness::new(file, sent.shape)))
        .collect()
}

/// Classifies a call's error. A shortage of memory is `NoRoom`, and any other error of the device breaks the
/// worker. The rest are a fault of the key if it could not be read, and otherwise of `cause`.
fn call_error<B: Backend>(error: anyhow::Error, cause: Dependency) -> CallError {
    match error {
        _ if is_out_of_memory(&error) => CallError::NoRoom(format!("{error:#}")),
        _ if B::is_fault(&error) => CallError::Broken(format!("{error:#}")),
        _ if error.is::<Unreadable>() => CallError::Fault(Dependency::Key.fault(error)),
        _ => CallError::Fault(cause.fault(error)),
    }
}

impl<B: Backend> Server<B> {
    fn state(&self) -> State {
        State {
            name: self.device.describe(),
            memory: self.device.memory(),
            uploaded_bytes: self.device.uploaded_bytes(),
            busy: self.device.pacer().busy(),
        }
    }

    /// Sends the service a call's outcome, or only the worker's state. The state is read under the
    /// socket's lock, so that its counts never go back.
    fn tell(&self, call: u64, outcome: Option<Outcome>) {
        let socket = self.replies.lock();
        // This fails only if the service has gone, which ends the worker.
        let _ = channel::send(&socket, &Message { call, outcome, state: self.state() }, &[]);
    }

    fn answer(&self, number: u64, call: Call, files: Vec<File>, ahead: Arc<Ahead>) -> Outcome {
        match call {
            Call::Load { key, need, room, generate } => {
                match self.load(key, need, room, generate) {
                    Ok(answer) => Ok((answer, Vec::new())),
                    Err(error) => Err(call_error::<B>(error, Dependency::Key)),
                }
            }
            Call::Evict(key) => {
                let evicted = self.loaded.lock().remove(&key);
                drop(evicted);
                Ok((Answer::Evicted, Vec::new()))
            }
            Call::Prove { step, key, witnesses, urgency } => {
                if files.len() != witnesses.len() {
                    return Err(CallError::Broken(
                        "the worker cannot receive its witnesses".into(),
                    ));
                }
                let (own, ahead) = (&numbered(&witnesses, files), &*ahead);
                let task = LaneInput { own, ahead, urgency, progress: &|| self.tell(number, None) };
                self.prove(step, key, &task)
                    .map_err(|error| call_error::<B>(error, Dependency::Host))
            }
            Call::Ahead(_) => unreachable!("it goes to a call that runs"),
        }
    }

    fn load(&self, id: KeyId, need: Need, room: u64, generate: bool) -> Result<Answer> {
        if generate && self.keys.generate(id.circuit, &self.device)?.is_some() {
            self.keys.write_verifying_key(id)?;
        }
        let plan = self.keys.plan(id)?;
        let firm = if id.circuit.kind == Kind::WinningPost { room } else { 0 };
        let (key, bytes) = plan.load_within(&self.device, need, room, firm)?;
        let layout = key.layout;
        let [resident, all] = [layout.resident, plan.point_bytes()].map(|at| ByteSize(at.total()));
        info!("loaded the {id} key on {}: {resident} of {all} resident", self.device.describe());
        #[cfg(feature = "fault-injection")]
        if let Some(remembered) = &self.remembered {
            let mut files = vec![self.keys.params_path(id.circuit)?];
            files.extend(id.derived.then(|| files[0].with_extension("derived")));
            files.retain(|path| path.exists());
            remembered.note_load(id, &files, &format!("{} {layout:?}", self.device.describe()))?;
        }
        self.loaded.lock().insert(id, key.into());
        let has_side_lane = layout.side.is_some();
        Ok(Answer::Loaded(Residency { bytes, streams: resident < all, has_side_lane }))
    }

    fn prove(&self, step: Step, id: KeyId, task: &LaneInput) -> Result<(Answer, Vec<Lap>)> {
        let key = self.loaded.lock().get(&id).cloned().context("the key is not loaded")?;
        let compute = || match step {
            Step::Sums => {
                key.sums(task).map(|(sums, laps)| (Answer::Sums(key.header.into(), sums), laps))
            }
            Step::Quotient => key.quotient(task).map(|(h, laps)| (Answer::Quotient(h), laps)),
        };
        #[cfg(feature = "fault-injection")]
        let compute = || match &self.remembered {
            Some(remembered) => remembered.answer((step, id, task), compute),
            None => compute(),
        };
        let (answer, laps) = compute()?;
        #[cfg(feature = "fault-injection")]
        let answer = self.injected.spoil(id, answer);
        Ok((answer, laps))
    }
}
