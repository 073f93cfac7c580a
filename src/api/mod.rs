//! The service's protocols, as thin adapters over the pipeline: listeners, access, HTTP and gRPC.

mod error;
pub mod grpc;
pub mod http;
mod listen;
mod tokens;
mod upload;

pub use self::{
    listen::{Listener, Protocol, read_pem, tls_config},
    tokens::Tokens,
    upload::Uploads,
};
