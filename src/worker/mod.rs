//! Proving in a child process for each device. A CUDA error is sticky for its process and a hung
//! kernel cannot be stopped, so only a new process recovers from either.

mod channel;
mod device;
mod process;
mod protocol;
#[cfg(feature = "fault-injection")]
mod remembered;
mod server;

pub use self::{
    device::{Device, WithBackend},
    process::{Caller, Launch, Worker},
    protocol::{Answer, Call, CallError, Message, Outcome, Residency, Sent, Setup, State, Step},
    server::serve,
};
