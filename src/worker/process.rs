//! The service's end of a worker.

use std::{
    io::{self, ErrorKind},
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Result, anyhow};
use serde::{Serialize, de::DeserializeOwned};

use super::{
    channel,
    protocol::{Answer, Call, Reply, Setup, State, Trouble},
};
use crate::groth16::Lap;

/// The driver compiles the kernels for a card that is newer than the build, which takes minutes.
const START_LIMIT: Duration = Duration::from_secs(600);

/// How to start a worker.
pub struct Launch {
    /// The arguments with which this program runs [`super::serve`].
    pub arguments: Vec<String>,
    pub setup: Setup,
}

struct Process {
    child: Child,
    socket: UnixStream,
}

/// It is killed when it is dropped, or when the thread that started it ends.
pub struct Worker {
    process: Process,
    /// As of its last reply.
    pub state: State,
}

impl Process {
    /// The error says what became of the worker.
    fn ask<T: DeserializeOwned>(
        &mut self,
        message: &impl Serialize,
        files: &[BorrowedFd],
        limit: Duration,
    ) -> Result<T, String> {
        let exchange = || {
            self.socket.set_read_timeout(Some(limit))?;
            channel::send(&self.socket, message, files)?;
            channel::receive(&self.socket)
        };
        let error = match exchange() {
            Ok(Some((reply, _))) => return Ok(reply),
            Ok(None) => anyhow!("it closed its socket"),
            Err(error) => error,
        };
        if error
            .downcast_ref::<io::Error>()
            .is_some_and(|error| error.kind() == ErrorKind::WouldBlock)
        {
            return Err(format!("the worker gave no answer within {limit:?}"));
        }
        // A process's socket closes before its status is known, by as long as the driver takes to
        // free its memory.
        let ended = (0..100).find_map(|_| {
            thread::sleep(Duration::from_millis(20));
            self.ended()
        });
        Err(ended.unwrap_or_else(|| format!("the worker is lost: {error:#}")))
    }

    fn ended(&mut self) -> Option<String> {
        Some(format!("the worker ended with {}", self.child.try_wait().ok()??))
    }
}

impl Drop for Process {
    /// It waits, so that the next worker finds the device's memory free.
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Worker {
    pub fn start(launch: &Launch) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // The running program, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("proofd")
            .args(&launch.arguments)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null());
        // The service has read the settings, and exports the worker's spans.
        command.env_remove("PROOFD_CONFIG").env("OTEL_SDK_DISABLED", "true");
        launch.setup.device.confine(&mut command);
        let mut process = Process { child: command.spawn()?, socket };
        // It holds a copy of the worker's end, which would hide that end's closing.
        drop(command);
        let started = process.ask::<Result<State, String>>(&launch.setup, &[], START_LIMIT);
        Ok(Self { state: started.flatten().map_err(anyhow::Error::msg)?, process })
    }

    pub fn pid(&self) -> u32 {
        self.process.child.id()
    }

    /// How it ended, if it has.
    pub fn ended(&mut self) -> Option<String> {
        self.process.ended()
    }

    /// No reply within `limit` is a fault.
    pub fn call(
        &mut self,
        call: &Call,
        files: &[BorrowedFd],
        limit: Duration,
    ) -> Result<(Answer, Vec<Lap>), Trouble> {
        let Reply { outcome, state } =
            self.process.ask(call, files, limit).map_err(Trouble::Fault)?;
        self.state = state;
        outcome
    }
}
