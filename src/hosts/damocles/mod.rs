//! An external processor of Venus's damocles.
//!
//! damocles starts a processor for one stage, and writes tasks to its standard input, each as a line
//! of JSON with an id. The answers go to standard output in the order in which the tasks end.

mod post;
mod processor;
mod sealing;

pub use processor::{Processor, Stage};
