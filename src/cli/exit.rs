//! The program's exit codes. An error that has none of these gives 1.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Error;

use crate::keys::fetch::GatewayError;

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

    pub fn of(error: &Error) -> Self {
        if let Some(error) = error.downcast_ref() {
            return super::client::exit_of(error);
        }
        match (error.downcast_ref(), error.downcast_ref()) {
            (Some(Coded(_, exit)), _) => *exit,
            (_, Some(GatewayError::Unavailable(_))) => Self::Unavailable,
            (_, Some(GatewayError::WrongBytes(_))) => Self::Keys,
            (None, None) => Self::Failure,
        }
    }
}

pub fn report(error: Error) -> ExitCode {
    let exit = Exit::of(&error);
    if exit != Exit::OutputClosed {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    ExitCode::from(exit as u8)
}
