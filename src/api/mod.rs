//! The service's protocols, as thin adapters over the pipeline: listeners, access, HTTP and gRPC.

mod browser;
mod connections;
mod error;
pub mod grpc;
mod guard;
pub mod http;
mod listen;
mod tokens;
mod upload;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub use self::{
    browser::LocalNames,
    connections::ConnectionLimits,
    listen::{Listener, ListenerTls, read_pem, tls_config},
    tokens::Tokens,
    upload::Uploads,
};
pub use crate::pipeline::Protocol;

/// The one line that a command which listens prints on standard output, followed by the URL.
pub const LISTENING: &str = "listening on ";

/// Raises the limit on open files, since each upload takes a socket and a file.
pub fn raise_file_limit() -> anyhow::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
