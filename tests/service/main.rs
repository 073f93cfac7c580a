//! The real program, over HTTP and on the command line. `PROOFD_BACKEND` picks its back end.

mod access;
mod api;
mod bad_input;
mod cluster;
mod command_line;
mod devices;
mod doctor;
mod durability;
mod fetch;
mod fleet;
mod gateway;
mod grpc;
mod grpc_client;
mod jobs;
mod keys;
mod overload;
mod pages;
mod placement;
mod proofs;
mod saved_files;
mod sealed;
mod supervision;
mod support;
mod telemetry;
mod timeline;
mod walkthrough;
