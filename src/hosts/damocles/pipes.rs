//! The pipe that carries the answers to damocles.

use std::{
    fmt::Display,
    future::pending,
    io::{self, Write},
    os::fd::AsFd,
};

use tokio::{io::Interest, net::unix::pipe};

pub fn write_line(line: impl Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{line}").and_then(|()| out.flush())
}

/// Returns once standard output has no reader. A file never loses its reader.
pub async fn output_closed() {
    // The checked constructor would make the pipe non-blocking, for `write_line` too.
    let output = io::stdout().as_fd().try_clone_to_owned();
    match output.and_then(pipe::Sender::from_owned_fd_unchecked) {
        Ok(output) => drop(output.ready(Interest::ERROR).await),
        Err(_) => pending().await,
    }
}
