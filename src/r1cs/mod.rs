//! Rank-1 constraint systems and their witnesses, in the packed forms that back ends read.
//!
//! Variables are numbered as in a Groth16 key: the constant one, the other public inputs, then the
//! private variables.

mod assignment;
mod baseline;
mod bits;
mod draft;
mod duplicates;
mod linear;
mod matrices;
#[cfg(feature = "cuda")]
mod narrow;
mod recorder;
#[cfg(test)]
pub mod reference;
mod sboxes;
#[cfg(feature = "cuda")]
mod stored;
mod witness;

pub use assignment::Assignment;
pub use baseline::{Baseline, EqualVariables, Hints};
pub use bits::{Bits, Mask};
pub use draft::Draft;
pub use linear::{Elimination, Query};
pub use matrices::{Instance, Matrices, Side, Sparse, Stretch, Term};
#[cfg(feature = "cuda")]
pub use matrices::{PORT, Template};
pub use recorder::{Prefix, record};
pub use witness::{Shape, Unpacked, Witness};
#[cfg(feature = "cuda")]
pub use {
    duplicates::Duplicate, narrow::narrow_coefficient, sboxes::SBox, stored::StoredValues,
    witness::RepeatedBlock,
};
