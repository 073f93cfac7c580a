//! A worker's own side: it answers calls on one back end, and loads the next call's witnesses
//! meanwhile.

use std::{
    cmp::Reverse,
    fs::File,
    io,
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
    thread,
};

use anyhow::{Context, Result, ensure};
use blstrs::G1Projective;
use group::Group;
use rustix::process::{Signal, set_parent_process_death_signal};

use super::{
    WithBackend, channel,
    protocol::{Answer, Call, Reply, Setup, State, Step, Trouble},
    residents::Residents,
};
use crate::{
    backend::{Backend, Demand},
    filecoin::{KeyFolder, KeyId},
    groth16::{Lap, Stage, Stopwatch},
    r1cs::Witness,
    store::Failure,
};

/// Serves the socket on standard input until it closes.
///
/// # Safety
/// No other thread may be running.
#[allow(unsafe_code)]
pub unsafe fn serve() -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    rustix::thread::set_name(c"proofd-worker")?;
    // Terminals and service managers signal every process, but the service drains through this one.
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: no handler is installed.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (setup, _): (Setup, _) =
        channel::receive(&socket).ok().flatten().context("only `proofd serve` starts a worker")?;
    // SAFETY: the caller's promise.
    let keys = unsafe { KeyFolder::select(Some(Path::new(&setup.params_dir)), setup.dev_params) };
    let keys = keys.caching_in(Path::new(&setup.data_dir));
    let served = setup
        .device
        .open(true, Session { socket: &socket, keys, wrong_points: setup.wrong_points });
    served.or_else(|error| channel::send(&socket, &Err::<State, _>(format!("{error:#}")), &[]))
}

struct Session<'a> {
    socket: &'a UnixStream,
    keys: KeyFolder,
    wrong_points: bool,
}

impl WithBackend for Session<'_> {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let Self { socket, keys, wrong_points } = self;
        let (staged, residents) = (Vec::new(), Residents::default());
        let mut prover =
            Prover { staged, staged_key: None, residents, backend, keys, wrong_points };
        channel::send(socket, &Ok::<_, String>(prover.state()), &[])?;
        while let Some((call, files)) = channel::receive(socket)? {
            let outcome = prover.answer(call, files);
            channel::send(socket, &Reply { outcome, state: prover.state() }, &[])?;
        }
        Ok(())
    }
}

struct Prover<B: Backend> {
    /// Witnesses on the back end, by id. All are of one circuit, and so of one size.
    staged: Vec<(u64, B::Witness)>,
    staged_key: Option<KeyId>,
    residents: Residents<B>,
    backend: B,
    keys: KeyFolder,
    wrong_points: bool,
}

/// An error is a fault if it is the device's, and otherwise a `failure` of the job.
fn trouble<B: Backend>(error: anyhow::Error, failure: fn(anyhow::Error) -> Failure) -> Trouble {
    match B::is_fault(&error) {
        true => Trouble::Fault(format!("{error:#}")),
        false => Trouble::Failed(error.downcast().unwrap_or_else(failure)),
    }
}

fn find<W>(staged: &[(u64, W)], id: u64) -> Option<&W> {
    staged.iter().find(|(other, _)| *other == id).map(|(_, loaded)| loaded)
}

impl<B: Backend> Prover<B> {
    fn state(&self) -> State {
        State {
            name: self.backend.describe(),
            capacity_bytes: self.backend.capacity(),
            reserved_bytes: self.residents.bytes(&self.backend, Demand::default()),
            device_used_bytes: self.backend.used_bytes().ok().flatten(),
            uploaded_bytes: self.backend.uploaded_bytes(),
            keys: self.residents.sizes().collect(),
        }
    }

    fn answer(&mut self, call: Call, files: Vec<File>) -> Result<(Answer, Vec<Lap>), Trouble> {
        let done = match call {
            Call::Load { key, witness_bytes } => {
                self.staged.clear();
                self.residents.load(&mut self.backend, &self.keys, key, witness_bytes)
            }
            Call::Evict(key) => {
                self.staged.clear();
                self.residents.evict(&mut self.backend, key)
            }
            Call::Prove { step, key, witnesses, own, slots } => {
                let witnesses = witnesses.into_iter().zip(files);
                let witnesses: Vec<_> = witnesses
                    .map(|(sent, file)| (sent.id, Witness { file, shape: sent.shape }))
                    .collect();
                let proved = self.prove(step, key, witnesses.split_at(own), slots);
                return proved.map_err(|error| trouble::<B>(error, Failure::prover));
            }
        };
        done.map(|()| (Answer::Done, Vec::new())).map_err(|error| trouble::<B>(error, Failure::key))
    }

    fn prove(
        &mut self,
        step: Step,
        key: KeyId,
        (own, ahead): (&Numbered, &Numbered),
        slots: usize,
    ) -> Result<(Answer, Vec<Lap>)> {
        if self.staged_key.replace(key) != Some(key) {
            self.staged.clear();
        }
        let Self { staged, backend, residents, wrong_points, .. } = self;
        let key = residents.get(key).context("the key is not loaded")?;
        ensure!(
            own.iter().all(|(_, z)| z.shape.variables == key.variables),
            "a witness does not fit its circuit"
        );

        let wanted = || own.iter().chain(ahead).map(|&(id, _)| id);
        let missing = wanted().filter(|&id| find(staged, id).is_none()).count();
        staged.sort_by_key(|&(id, _)| Reverse((wanted().any(|other| other == id), id)));
        staged.truncate(slots - missing);
        let load_missing = |witnesses: &Numbered, staged: &[(u64, B::Witness)]| -> Result<Vec<_>> {
            let missing = witnesses.iter().filter(|&&(id, _)| find(staged, id).is_none());
            missing.map(|(id, z)| Ok((*id, backend.load_witness(z)?))).collect()
        };

        let mut watch = Stopwatch::start(&*backend)?;
        staged.extend(watch.time(Stage::Upload, |_| load_missing(own, staged))?);
        let z: Vec<&B::Witness> =
            own.iter().map(|&(id, _)| find(staged, id).expect("it is loaded")).collect();
        let error =
            if *wrong_points { G1Projective::generator() } else { G1Projective::identity() };
        let (answer, prefetched) = thread::scope(|scope| {
            let prefetch = scope.spawn(|| load_missing(ahead, staged));
            let answer = match step {
                Step::Sums => key.sums(&mut watch, &z).map(|mut sums| {
                    sums[0].l += error;
                    Answer::Sums(key.header.into(), sums)
                }),
                Step::Quotient => {
                    key.quotient(&mut watch, z[0]).map(|h| Answer::Quotient(h + error))
                }
            };
            (answer, prefetch.join())
        });
        // A load that failed is tried again, and reported, by the call that needs it.
        if let Ok(Ok(prefetched)) = prefetched {
            staged.extend(prefetched);
        }
        Ok((answer?, watch.laps()?))
    }
}

type Numbered = [(u64, Witness)];
