//! What a circuit's derived key takes from typical witnesses.

use anyhow::Result;
use rayon::prelude::*;

use super::{Circuit, ProofType, Request, Statement, invalid::Defect, sample::Sample};
use crate::r1cs::{Assignment, Hints};

/// The sectors that the witnesses are drawn from. With one, its own values would pass for constants.
const SECTORS: u64 = 2;
/// How many blocks are drawn from each, at most.
const DRAWS: usize = 32;

impl Circuit {
    /// A sealing circuit's baseline is drawn from empty sectors. In those, both children of every node
    /// of tree D are equal, so its hashes are the same whatever the challenge. The rest of the circuit
    /// has little but its carry bits in common. A PoSt has nothing in common, and gets no baseline.
    pub fn hints(self) -> Result<Hints> {
        if self.kind.is_post() {
            return Ok(Hints::default());
        }
        let (mut heads, mut blocks, mut count) = (Vec::new(), Vec::new(), 0);
        // No benchmark's sample has these seeds.
        for seed in (0..SECTORS).map(|sector| u64::MAX - sector) {
            let sample = Sample { empty: true, ..Sample::new(ProofType::current(self), seed) };
            let statement: &dyn Statement = &*Request::parse(&sample.request()?)?.statement;
            let partitions = statement.partitions();
            count = statement.blocks();
            let block = |draw: usize| {
                let mut z = Assignment::default();
                statement.block(draw % partitions, draw / partitions, &mut z).map(|()| z)
            };
            let drawn = (0..DRAWS.min(partitions * count)).into_par_iter().map(block);
            blocks.extend(drawn.collect::<Result<Vec<_>, Defect>>().map_err(super::Invalid::from)?);
            let drawn = (0..partitions).into_par_iter().map(|partition| statement.head(partition));
            heads.extend(drawn.collect::<Result<Vec<_>, Defect>>().map_err(super::Invalid::from)?);
        }
        Ok(Hints::from_draws(&heads, &blocks, count))
    }
}
