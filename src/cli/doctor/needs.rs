//! What one job of a circuit needs of memory, measured on a sample so that it takes no key.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::{
    backend::{Demand, MAX_BATCH},
    filecoin::{Circuit, Invalid, Kind, ProofType, Request, sample::Sample},
    r1cs::{Assignment, Mask},
};

/// As the pipeline batches witnesses and counts bodies.
const BATCH_BYTES: u64 = 1280 << 20;
const PARSE_FACTOR: u64 = 3;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Needs {
    /// For a WindowPoSt, of one full partition.
    pub body_bytes: u64,
    /// Of the memory that jobs share.
    pub job_bytes: u64,
    size: usize,
    staged_bytes: u64,
}

impl Needs {
    pub fn of(circuit: Circuit) -> Result<Self> {
        let sectors = (circuit.kind == Kind::WindowPost).then_some(1);
        let body = Sample { sectors, ..Sample::new(ProofType::current(circuit), 0) }.request()?;
        let statement = Request::parse(&body)?.statement;
        let (blocks, mut block) = (statement.blocks(), Assignment::default());
        statement.block(0, 0, &mut block).map_err(Invalid::from)?;
        let variables =
            statement.head(0).map_err(Invalid::from)?.variables() + blocks * block.variables();

        let body_bytes = (body.len() * sectors.map_or(1, |_| blocks)) as u64;
        let witness_bytes = statement.witness_bytes()?;
        let batch = (BATCH_BYTES / witness_bytes).clamp(1, MAX_BATCH as u64);
        let held = (2 * batch).min(statement.partitions() as u64);
        Ok(Self {
            body_bytes,
            job_bytes: PARSE_FACTOR * body_bytes + held * witness_bytes,
            size: variables.next_power_of_two(),
            staged_bytes: (batch + 1) * witness_bytes,
        })
    }

    pub fn demand(self, streams: bool) -> Demand {
        Demand { size: self.size, witness_bytes: self.staged_bytes, streams }
    }

    /// What a loaded key takes besides its points, short of its matrices, which are slow to record.
    pub fn fixed_bytes(self) -> u64 {
        5 * Mask::bytes(self.size)
    }
}
