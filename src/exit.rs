//! The program's exit codes, which an error can carry.

use anyhow::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Failure = 1,
    /// A wrong flag or setting. clap exits with the same code.
    Usage = 2,
    Input = 3,
    Keys = 4,
    /// Another try may do better.
    Unavailable = 5,
    Unauthorized = 6,
    NotProved = 7,
    /// What a shell shows for SIGPIPE.
    OutputClosed = 141,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Coded(Error, Exit);

impl Exit {
    /// The same error, with this code.
    pub fn with(self, error: impl Into<Error>) -> Error {
        Coded(error.into(), self).into()
    }

    /// The code that [`Self::with`] has given the error, if any.
    pub fn carried_by(error: &Error) -> Option<Self> {
        error.downcast_ref().map(|Coded(_, exit)| *exit)
    }
}
