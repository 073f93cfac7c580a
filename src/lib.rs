//! Filecoin's Groth16 proofs on NVIDIA GPUs: PoRep C2, SnapDeals, WindowPoSt and WinningPoSt.
//!
//! The `proofd` program serves them over HTTP. A Rust program can also make them itself: a [`Prover`]
//! takes the JSON that `POST /proofs` takes, and returns a proof that upstream's verifier has accepted.
//!
//! ```no_run
//! use proofd::{Device, Keys, Prover};
//!
//! let mut prover = Prover::open(Keys::Network, Device::Gpu { number: 0, memory_limit: None })?;
//! let proof = prover.prove(&std::fs::read("request.json")?)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![cfg_attr(fuzzing, no_main)]

// `docs/internals.md` has the modules' jobs, and the order in which they may use each other.
mod api;
mod backend;
mod child_service;
mod cli;
mod client;
mod doctor;
mod exit;
mod failure;
mod filecoin;
#[cfg(test)]
mod fuzz;
mod groth16;
mod hardware;
mod health;
mod hosts;
mod keys;
mod log;
mod outbound;
mod pipeline;
mod private;
mod progress;
mod provers;
mod queue;
mod r1cs;
mod secrets;
mod standalone;
mod telemetry;
mod timeline;
mod values;
mod worker;

pub use standalone::{Device, Error, ErrorKind, Keys, Prover};

/// For this package's own program and benchmarks. Any release may change it.
#[doc(hidden)]
pub mod unstable {
    #[cfg(feature = "cuda")]
    pub use crate::backend::cuda::{Allotment, Card, Cuda};
    pub use crate::{
        backend::{
            Backend, Demand, DeviceBackend, KeyBackend, LaneBackend, Order, PointSource, Stay,
            Transform, cpu::Cpu, twiddle_bytes,
        },
        cli::main,
        filecoin::{
            Circuit, Kind, ProofType, Request, SectorSize, fields::replica_cid, sample::Sample,
            simulator::Simulator,
        },
    };
}
