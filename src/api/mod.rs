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

pub use self::{
    browser::LocalNames,
    connections::ConnectionLimits,
    listen::{Listener, ListenerTls, read_pem, tls_config},
    tokens::Tokens,
    upload::Uploads,
};
pub use crate::pipeline::Protocol;
