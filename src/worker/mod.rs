//! Proving in a child process for each device. A CUDA error is sticky for its process and a hung
//! kernel cannot be stopped, so only a new process recovers from either.

mod channel;
mod device;
mod process;
mod protocol;
mod prover;
mod residents;

pub use self::{
    device::{Device, WithBackend},
    process::{Launch, Worker},
    protocol::{Answer, Call, Sent, Setup, Step, Trouble},
    prover::serve,
};
