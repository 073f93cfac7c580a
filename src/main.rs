//! proofd: an HTTP service that makes Filecoin's Groth16 proofs on NVIDIA GPUs.
//!
//! Each module uses only those that follow it here: `cli`, `grpc`, `http`, `pipeline`, `provers`,
//! `fleet`, `timeline`, `worker`, `store`, `filecoin`, `groth16`, `backend`, `r1cs`.

mod backend;
mod cli;
mod failure;
mod filecoin;
mod fleet;
mod groth16;
mod grpc;
mod http;
mod keys;
mod pipeline;
mod progress;
mod provers;
mod r1cs;
mod store;
mod timeline;
mod worker;

use std::process::ExitCode;

fn main() -> ExitCode {
    #[allow(unsafe_code)]
    // SAFETY: no thread has started.
    unsafe {
        cli::main()
    }
}
