//! Proving in a child process for each device. A CUDA error is sticky for its process and a hung
//! kernel cannot be stopped, so only a new process recovers from either.

mod channel;
mod device;
#[cfg(feature = "fault-injection")]
mod injected;
mod process;
mod protocol;
#[cfg(feature = "fault-injection")]
mod remembered;
mod server;

#[cfg(feature = "fault-injection")]
pub use self::injected::Injected;
pub use self::{
    device::{Device, Kernels, OpenedFor, WithBackend},
    process::{Caller, Launch, Worker},
    protocol::{
        Answer, Call, CallError, Message, Outcome, Residency, Sent, Setup, StartError, State, Step,
    },
    server::serve,
};
