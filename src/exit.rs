//! The program's exit codes, which an error can carry.

use anyhow::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    Failure = 1,
    /// A wrong flag or setting. clap exits with the same code.
    Usage = 2,
    Input = 3,
    Keys = 4,
    /// The service or a gateway is unavailable, so another try may do better.
    Unavailable = 5,
    Unauthorized = 6,
    NotProved = 7,
    /// Standard output has lost its reader. This is the code that a shell shows for SIGPIPE.
    OutputClosed = 141,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:#}")]
struct Coded(Error, Exit);

impl Exit {
    /// Attaches this exit code to an error.
    pub fn with(self, error: impl Into<Error>) -> Error {
        Coded(error.into(), self).into()
    }

    /// The code that [`Self::with`] has given the error, if any.
    pub fn carried_by(error: &Error) -> Option<Self> {
        error.downcast_ref().map(|Coded(_, exit)| *exit)
    }
}
