//! What every proof kind provides, and the witnesses that follow from it.

use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use super::{Circuit, Invalid, invalid::Fault};
use crate::r1cs::{Assignment, Witness};

/// A claim and its vanilla proof. Each partition's witness is a head and then equal blocks, one for
/// each challenge or sector, with the variables of upstream's circuit in upstream's order.
///
/// Assigning a block recomputes its hashes, so it also finds every fault that would leave the
/// circuit unsatisfied.
pub trait Statement: Send + Sync {
    fn circuit(&self) -> Circuit;

    fn partitions(&self) -> usize;

    fn blocks(&self) -> usize;

    /// The public inputs, and the variables that the blocks share.
    fn head(&self, partition: usize) -> Result<Assignment, Fault>;

    /// Fills `z` even when it finds a fault.
    fn block(&self, partition: usize, block: usize, z: &mut Assignment) -> Result<(), Fault>;

    /// Whether `finish` needs the key for aggregation.
    fn aggregates(&self) -> bool {
        false
    }

    /// From the partitions' proofs, end to end, to the bytes that upstream would return.
    fn finish(&self, proofs: Vec<u8>) -> Result<Vec<u8>> {
        Ok(proofs)
    }

    /// Asks upstream's verifier, with the inputs that the chain would give it.
    fn verify(&self, proof: &[u8]) -> Result<bool>;
}

impl dyn Statement + '_ {
    /// The size of one partition's witness, rounded up.
    pub fn witness_bytes(&self) -> Result<u64, Invalid> {
        let mut block = Assignment::default();
        // A fault here is reported later, together with all the others.
        let _ = self.block(0, 0, &mut block);
        Ok(self.head(0)?.bytes() + self.blocks() as u64 * block.bytes())
    }

    /// The witnesses of the partitions in `keep`, if there is no fault in those of `check`, which
    /// include them.
    pub fn witnesses(
        &self,
        check: Range<usize>,
        keep: Range<usize>,
    ) -> Result<Vec<Witness>, Invalid> {
        let partitions = check.into_par_iter().map(|partition| {
            let kept = keep.contains(&partition);
            let pieces = (0..=self.blocks()).into_par_iter().map(|piece| {
                let mut z = Assignment::default();
                match piece.checked_sub(1) {
                    None => z = self.head(partition)?,
                    Some(block) => self.block(partition, block, &mut z)?,
                }
                Ok(kept.then_some(z))
            });
            let (pieces, faults): (Vec<Option<Assignment>>, Vec<Fault>) =
                pieces.partition_map(either);
            (kept.then(|| pieces.into_iter().flatten().collect()), faults)
        });
        let (witnesses, faults): (Vec<Option<Witness>>, Vec<Vec<Fault>>) = partitions.unzip();
        match Invalid::from_faults(faults.concat()) {
            Some(invalid) => Err(invalid),
            None => Ok(witnesses.into_iter().flatten().collect()),
        }
    }
}

fn either<T, E>(result: Result<T, E>) -> rayon::iter::Either<T, E> {
    result.map_or_else(rayon::iter::Either::Right, rayon::iter::Either::Left)
}
