//! The NTT's twiddle factors T[k]. `cuda/twiddles.cuh` derives the transform that both back ends use.

use std::sync::LazyLock;

use blstrs::Scalar;
use ff::{Field, PrimeField};

use super::Root;

pub const LOW_BITS: u32 = 18;
const HIGH_BITS: u32 = 12;

/// The last pass is the slower kind, but its twiddles are too many to keep as matrices.
const MIN_LAST_STAGES: u32 = 8;
pub const MATRIX_STAGES: u32 = 6;
pub const MATRIX_BYTES: usize = 1536;

/// How many passes of a GPU's NTT, from the root, may take their twiddles as matrices.
pub fn matrix_passes(n: usize) -> u32 {
    n.max(1).ilog2().saturating_sub(MIN_LAST_STAGES) / MATRIX_STAGES
}

/// Of the matrices that transforms of up to `size` elements read: at most 6 bytes an element. Those
/// of the domain read only the first half.
pub fn twiddle_bytes(size: usize) -> u64 {
    (MATRIX_BYTES as u64) << (MATRIX_STAGES * matrix_passes(size))
}

/// T[k] for k below 2^18, then T[k * 2^18]; or the inverses of those.
pub struct Twiddles(pub Vec<Scalar>);

impl Twiddles {
    pub fn of(root: Root) -> &'static Self {
        static TABLES: [LazyLock<Twiddles>; 2] = [
            LazyLock::new(|| Twiddles::new(Scalar::ROOT_OF_UNITY)),
            LazyLock::new(|| Twiddles::new(Scalar::ROOT_OF_UNITY_INV)),
        ];
        &TABLES[root as usize]
    }

    fn new(root: Scalar) -> Self {
        let products = |bits: std::ops::Range<u32>| {
            let mut table = vec![Scalar::ONE];
            for bit in bits {
                // T[2^bit] has order 2^(bit + 2).
                let factor = root.pow_vartime([1 << (Scalar::S - bit - 2)]);
                table.extend(table.iter().map(|lower| lower * factor).collect::<Vec<_>>());
            }
            table
        };
        Self([products(0..LOW_BITS), products(LOW_BITS..LOW_BITS + HIGH_BITS)].concat())
    }

    pub fn get(&self, node: usize) -> Scalar {
        let low = self.0[node % (1 << LOW_BITS)];
        match node >> LOW_BITS {
            0 => low,
            high => low * self.0[(1 << LOW_BITS) + high],
        }
    }
}
