//! Groth16 over BLS12-381, with bellperson's keys and proofs, written once over a back end.

mod derive;
mod derived_file;
mod key;
mod key_file;
mod prover;
mod query;
mod setup;
mod stopwatch;
#[cfg(test)]
pub mod suite;
mod transposed;
mod trapdoor;

pub use derive::DERIVE_STEPS;
pub use key::{Key, Plan};
pub use key_file::KeyFile;
pub use prover::{Blinding, Header, Sums};
pub use setup::generate;
pub use stopwatch::{Lap, Stage, Stopwatch};
pub use trapdoor::Trapdoor;
