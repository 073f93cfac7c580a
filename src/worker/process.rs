//! The service's end of a worker.

use std::{
    io::{self, ErrorKind},
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Duration,
};

use anyhow::{Result, anyhow};
use rustix::{
    io::Errno,
    net::{RecvFlags, recv},
};
use serde::de::DeserializeOwned;
use wait_timeout::ChildExt;

use super::{
    channel,
    protocol::{Call, Message, Setup, StartError, State},
};
use crate::log;

/// How long the rest of a message may take once it has begun, in either direction.
const MESSAGE_LIMIT: Duration = Duration::from_secs(30);

/// How to start a worker.
pub struct Launch {
    /// The arguments with which this program runs [`super::serve`].
    pub arguments: Vec<String>,
    pub setup: Setup,
}

/// A worker process. It is killed when the thread that started it ends.
pub struct Worker {
    child: Child,
    socket: Arc<UnixStream>,
}

/// Sends calls to a worker, while another thread listens to it.
pub struct Caller(Arc<UnixStream>);

impl Caller {
    /// Sends a call. If that fails, the socket is shut, and so the listener learns that the worker is lost.
    pub fn call(&self, number: u64, call: &Call, files: &[BorrowedFd]) {
        if channel::send(&self.0, &(number, call), files).is_err() {
            let _ = self.0.shutdown(std::net::Shutdown::Both);
        }
    }

    /// A caller with no worker, and a function that gives its calls since the last time.
    #[cfg(test)]
    pub fn recorded() -> (Self, impl Fn() -> Vec<(u64, Call)>) {
        let (socket, theirs) = UnixStream::pair().unwrap();
        theirs.set_nonblocking(true).unwrap();
        let calls =
            move || std::iter::from_fn(|| Some(channel::receive(&theirs).ok()??.0)).collect();
        (Self(socket.into()), calls)
    }
}

impl Worker {
    pub fn spawn(launch: &Launch) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        // This path is the running program, even if an upgrade has replaced its file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("proofd")
            .args(&launch.arguments)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(log::relay()?);
        // The service has read the settings, and exports the worker's spans.
        command.env_remove("PROOFD_CONFIG").env("OTEL_SDK_DISABLED", "true");
        launch.setup.device.confine(&mut command);
        socket.set_write_timeout(Some(MESSAGE_LIMIT))?;
        channel::send(&socket, &launch.setup, &[])?;
        Ok(Self { child: command.spawn()?, socket: socket.into() })
    }

    /// The worker's first state, if it has opened its device within `patience`. The error says why it
    /// never will.
    pub fn started(&mut self, patience: Duration) -> Result<Option<State>, StartError> {
        self.receive::<Result<State, StartError>>(patience).map_err(StartError::Broken)?.transpose()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn caller(&self) -> Caller {
        Caller(self.socket.clone())
    }

    /// The worker's next message, if one comes in time. The error says what became of the worker.
    pub fn listen(&mut self, patience: Duration) -> Result<Option<Message>, String> {
        self.receive(patience)
    }

    fn receive<T: DeserializeOwned>(&mut self, patience: Duration) -> Result<Option<T>, String> {
        let receive = || {
            self.socket.set_read_timeout(Some(patience))?;
            if let Err(Errno::AGAIN | Errno::INTR) = recv(&self.socket, &mut [0], RecvFlags::PEEK) {
                return Ok(None);
            }
            self.socket.set_read_timeout(Some(MESSAGE_LIMIT))?;
            let message = channel::receive(&self.socket)?.ok_or(anyhow!("it closed its socket"))?;
            anyhow::Ok(Some(message.0))
        };
        receive().map_err(|error| {
            let kind = error.downcast_ref::<io::Error>().map(io::Error::kind);
            if kind == Some(ErrorKind::WouldBlock) {
                return format!("the worker gave no answer within {MESSAGE_LIMIT:?}");
            }
            // A process's socket closes before its status is known, by as long as the driver takes
            // to free its memory.
            let ended = self.ended(Duration::from_secs(2));
            ended.unwrap_or_else(|| format!("the worker is lost: {error:#}"))
        })
    }

    /// Describes how the worker's process ended, if it ends within `patience`.
    fn ended(&mut self, patience: Duration) -> Option<String> {
        let status = self.child.wait_timeout(patience).ok()??;
        Some(format!("the worker ended with {status}"))
    }

    /// Kills the worker, and says whether it has gone within `patience`. Until it has, it holds its device's
    /// memory. A process that is stuck in the driver, as when its GPU has fallen off the bus, never goes.
    pub fn stop(&mut self, patience: Duration) -> bool {
        let _ = self.child.kill();
        self.ended(patience).is_some()
    }
}
