//! Rank-1 constraint systems and their witnesses, in the packed forms that back ends read.
//!
//! Variables are numbered as in a Groth16 key: the constant one, the other public inputs, then the
//! private variables.

mod bits;
mod matrices;
mod recorder;
#[cfg(test)]
pub mod reference;
mod witness;

pub use bits::{Bits, Mask};
#[cfg(feature = "cuda")]
pub use matrices::PORT;
pub use matrices::{Instance, Matrices, Side, Sparse, Stretch, Term};
pub use recorder::{Prefix, record};
#[cfg(feature = "cuda")]
pub use witness::Repeats;
pub use witness::{Assignment, Draft, Shape, Unpacked, Witness};
