//! An external processor of Venus's damocles.
//!
//! damocles starts a processor for one stage, and writes tasks to its standard input, each as a line
//! of JSON with an id. The answers go to standard output in the order in which the tasks end.
//!
//! An error pauses a sealing thread until an operator resumes it, or gives up a WindowPoSt's batch for
//! its deadline. A sector that is listed as faulty is skipped on the chain.

mod pipes;
mod post;
mod processor;
mod replica;
mod sealing;

pub use self::{
    processor::{Processor, Stage},
    replica::check_upstream_settings,
};
