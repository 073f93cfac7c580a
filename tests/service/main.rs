//! The real program, over HTTP and on the command line. `PROOFD_BACKEND` picks its back end.

mod access;
mod api;
mod bad_input;
mod cluster;
mod command_line;
mod durability;
mod fleet;
mod grpc;
mod grpc_client;
mod jobs;
mod keys;
mod overload;
mod pages;
mod proofs;
mod sealed;
mod supervision;
mod support;
mod telemetry;
mod timeline;
