//! The variables of upstream's gadgets, computed on machine words and field elements without
//! building a constraint. Each function allocates exactly what its gadget does, in the same order.

pub mod merkle;
pub mod poseidon;
pub mod sha256;
mod word;
