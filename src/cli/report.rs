//! Prints the error that ends a command, and picks its exit code.

use std::{
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Error;

use crate::{
    client::{self, Failure, Trouble},
    exit::Exit,
    keys::fetch::GatewayError,
};

fn exit_of_client(error: &client::Error) -> Exit {
    use client::Error;
    match error {
        Error::Failure(Failure::Cancelled(_)) => Exit::NotProved,
        Error::Failure(Failure::Request(problem)) if problem.status >= 500 => Exit::NotProved,
        Error::Failure(Failure::Request(_)) => Exit::Input,
        Error::Trouble(Trouble::Unauthorized(_)) => Exit::Unauthorized,
        Error::Trouble(Trouble::JobLost(_)) => Exit::NotProved,
        Error::Trouble(Trouble::Unsuited(problem)) => match &*problem.code {
            "key_unavailable" => Exit::Keys,
            "prover_not_found" => Exit::Usage,
            "job_too_large" => Exit::NotProved,
            _ => Exit::Failure,
        },
        Error::Trouble(Trouble::Keyless(_)) => Exit::Keys,
        Error::Trouble(Trouble::JobWaits { cause, .. }) if cause.is_key() => Exit::Keys,
        Error::Trouble(
            Trouble::JobWaits { .. }
            | Trouble::Unreachable { .. }
            | Trouble::Foreign { .. }
            | Trouble::Unavailable { .. },
        ) => Exit::Unavailable,
    }
}

fn exit_of(error: &Error) -> Exit {
    let of_gateway = |error: &GatewayError| match error {
        GatewayError::Unavailable(_) => Exit::Unavailable,
        GatewayError::WrongBytes(_) => Exit::Keys,
    };
    let known = error.downcast_ref().map(exit_of_client).or_else(|| Exit::carried_by(error));
    known.or_else(|| error.downcast_ref().map(of_gateway)).unwrap_or(Exit::Failure)
}

pub fn report(error: Error) -> ExitCode {
    let exit = exit_of(&error);
    if exit != Exit::OutputClosed {
        let _ = writeln!(io::stderr(), "error: {error:#}");
    }
    ExitCode::from(exit as u8)
}
