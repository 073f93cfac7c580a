//! Groth16 over BLS12-381, with bellperson's keys and proofs, written once over a back end.

mod derive;
mod derived_file;
mod key;
mod key_file;
mod lane;
mod layout;
mod lean;
mod prover;
mod query;
mod reduction;
mod setup;
mod stopwatch;
mod stored_query;
#[cfg(test)]
pub mod suite;
mod sums;
mod transposed;
mod trapdoor;

pub use derive::DERIVE_STEPS;
pub use derived_file::DerivedFile;
pub use key::{Key, Plan};
pub use key_file::KeyFile;
pub use lane::{Ahead, LaneInput};
pub use layout::{Need, batch_limit};
pub use prover::{Blinding, Header};
pub use query::Unreadable;
pub use setup::generate;
use stopwatch::Stopwatch;
pub use stopwatch::{Lap, Stage};
pub use sums::Sums;
pub use trapdoor::Trapdoor;
#[cfg(test)]
pub use {
    reduction::Reduction,
    setup::{columns, powers},
};
