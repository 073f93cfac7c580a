//! What a derived key says of each variable.
//!
//! A set of variables is stored as a bit for each, in little-endian 64-bit words. The sets of L, A and
//! B come first. A baseline then has three more, which are the circuit's wide variables, its own ones
//! and its own wide variables, and after them those variables' values, as little-endian integers.

use std::sync::Arc;

use blstrs::Scalar;

use crate::r1cs::{Baseline, Bits, Mask, Unpacked};

/// The variables that each query has points for, and the baseline.
pub struct Tables {
    pub l: Mask,
    pub a: Mask,
    pub b: Mask,
    pub baseline: Option<Arc<Baseline>>,
}

/// Takes a set of `len` bits off the front of `bytes`.
pub(super) fn take_set(bytes: &mut &[u8], len: usize) -> Option<Bits> {
    let mut set = Bits::default();
    for &word in bytes.split_off(..8 * len.div_ceil(64))?.as_chunks().0 {
        set.push(u64::from_le_bytes(word), (len - set.len()).min(64) as u32);
    }
    Some(set)
}

impl Tables {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (mut sets, mut values) = (vec![self.l.bits(), self.a.bits(), self.b.bits()], &[][..]);
        if let Some(Baseline { wide, values: own }) = self.baseline.as_deref() {
            sets.extend([wide, &own.ones, own.wide.bits()]);
            values = &own.values;
        }
        let words = sets.into_iter().flat_map(Bits::words).flat_map(|word| word.to_le_bytes());
        words.chain(values.iter().flat_map(Scalar::to_bytes_le)).collect()
    }

    pub(super) fn decode(mut bytes: &[u8], variables: usize) -> Option<Self> {
        let mut set = || take_set(&mut bytes, variables);
        let (l, a, b) = (set()?.into(), set()?.into(), set()?.into());
        let Some(wide) = set() else {
            return bytes.is_empty().then_some(Self { l, a, b, baseline: None });
        };
        let (ones, own_wide) = (set()?, Mask::from(set()?));
        if bytes.len() != 32 * own_wide.count() {
            return None;
        }
        let values = bytes.as_chunks().0.iter().map(|bytes| Scalar::from_bytes_le(bytes).into());
        let values =
            Unpacked { first: 0, ones, wide: own_wide, values: values.collect::<Option<_>>()? };
        Some(Self { l, a, b, baseline: Some(Arc::new(Baseline { wide, values })) })
    }
}
