//! Rank-1 constraint systems and their witnesses, in the packed forms that back ends read.
//!
//! Variables are numbered as in a Groth16 key: the constant one, the other public inputs, then the
//! private variables.

mod assignment;
mod bits;
mod draft;
mod duplicates;
mod matrices;
mod recorder;
#[cfg(test)]
pub mod reference;
mod sboxes;
#[cfg(feature = "cuda")]
mod stored;
mod witness;

pub use assignment::Assignment;
pub use bits::{Bits, Mask};
pub use draft::Draft;
#[cfg(feature = "cuda")]
pub use matrices::PORT;
pub use matrices::{Instance, Matrices, Side, Sparse, Stretch, Term};
pub use recorder::{Prefix, record};
pub use witness::{Shape, Unpacked, Witness};
#[cfg(feature = "cuda")]
pub use {duplicates::Duplicate, sboxes::SBox, stored::StoredValues, witness::Repeats};
