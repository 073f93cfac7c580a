//! What every proof kind provides, and the witnesses that follow from it.

use std::{io, ops::Range};

use anyhow::Result;
use rayon::{iter::Either, prelude::*};

use super::{Circuit, Invalid, Kind, invalid::Defect};
use crate::{
    groth16::{Need, batch_limit},
    r1cs::{Assignment, Baseline, Draft, Witness},
};

/// A claim and its vanilla proof. Each partition's witness is a head and then equal blocks, one for
/// each challenge or sector, with the variables of upstream's circuit in upstream's order.
///
/// Assigning a block recomputes its hashes, so it also finds every fault that would leave the
/// circuit unsatisfied.
pub trait Statement: Send + Sync {
    fn circuit(&self) -> Circuit;

    fn partitions(&self) -> usize;

    fn blocks(&self) -> usize;

    /// How many of a partition's blocks come before those that only repeat the last of them.
    fn distinct_blocks(&self, _partition: usize) -> usize {
        self.blocks()
    }

    /// The public inputs, and the variables that the blocks share.
    fn head(&self, partition: usize) -> Result<Assignment, Defect>;

    /// Fills `z` even when it finds a fault.
    fn block(&self, partition: usize, block: usize, z: &mut Assignment) -> Result<(), Defect>;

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
    /// The same for every statement of its circuit. A witness's bytes are rounded up.
    pub fn need(&self) -> Result<Need, Invalid> {
        let (head, mut block) = (self.head(0)?, Assignment::default());
        // A fault here is reported later, together with all the others.
        let _ = self.block(0, 0, &mut block);
        let witness_bytes = head.bytes() + self.blocks() as u64 * block.bytes();
        let has_one_partition = self.circuit().kind == Kind::WinningPost;
        // The matrices keep one block. `tests.rs` holds these bounds against every circuit.
        let matrix_bytes_per_variable = match self.circuit().kind {
            Kind::Porep => 38,
            Kind::Snap => 20,
            Kind::WindowPost | Kind::WinningPost => 106,
        };
        let size = (head.variables() + self.blocks() * block.variables()).next_power_of_two();
        let is_sealing = !self.circuit().kind.is_post();
        let baseline_bytes = if is_sealing { Baseline::table_bytes(size) } else { 0 };
        Ok(Need {
            matrix_bytes: matrix_bytes_per_variable * block.variables() as u64 + baseline_bytes,
            size,
            witness_bytes,
            stored_bytes: head.bytes() + block.stored_bytes(self.blocks()),
            batch: if has_one_partition { 1 } else { batch_limit(witness_bytes) },
        })
    }

    /// The witnesses of the partitions in `keep`, if there is no fault in those of `check`, which
    /// include them. The inner error is that the system has no room for one.
    pub fn witnesses(
        &self,
        check: Range<usize>,
        keep: Range<usize>,
    ) -> Result<io::Result<Vec<Witness>>, Invalid> {
        let partitions = check.into_par_iter().map(|k| self.witness(k, keep.contains(&k)));
        let (witnesses, faults): (Vec<_>, Vec<Vec<Defect>>) = partitions.partition_map(either);
        match Invalid::from_faults(faults.concat()) {
            Some(invalid) => Err(invalid),
            None => Ok(witnesses.into_iter().flatten().collect()),
        }
    }

    fn witness(
        &self,
        partition: usize,
        kept: bool,
    ) -> Result<Option<io::Result<Witness>>, Vec<Defect>> {
        let distinct = self.distinct_blocks(partition);
        let (draft, mut faults) = match self.head(partition) {
            Ok(head) => (kept.then(|| Draft::new(head, distinct)), Vec::new()),
            Err(fault) => (None, vec![fault]),
        };
        let blocks = (0..distinct).into_par_iter().map_init(Assignment::default, |z, block| {
            z.clear();
            self.block(partition, block, z)?;
            #[allow(unsafe_code)]
            // SAFETY: each block comes once.
            Ok(draft.iter().flatten().next().map(|draft| unsafe { draft.place(block, z) }))
        });
        let (placed, more): (Vec<_>, Vec<Defect>) = blocks.partition_map(either);
        faults.extend(more);
        if !faults.is_empty() {
            return Err(faults);
        }
        let placed: io::Result<Vec<_>> = placed.into_iter().flatten().collect();
        Ok(draft.map(|draft| draft?.finish(placed?, self.blocks() - distinct)))
    }
}

fn either<T, E>(result: Result<T, E>) -> Either<T, E> {
    result.map_or_else(Either::Right, Either::Left)
}
