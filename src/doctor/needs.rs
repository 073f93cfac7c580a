//! The memory that one job of a circuit needs, measured on a sample so that no key is needed.

use anyhow::Result;

use crate::{
    filecoin::{Circuit, Kind, ProofType, Request, sample::Sample},
    groth16::Need,
    pipeline::host_bytes,
};

#[derive(Clone, Copy)]
pub struct Needs {
    /// The request's size; for a WindowPoSt, with one full partition.
    pub body_bytes: u64,
    /// What the job takes of the host memory that jobs share.
    pub job_bytes: u64,
    pub of_prover: Need,
}

impl Needs {
    pub fn of(circuit: Circuit) -> Result<Self> {
        let sectors = (circuit.kind == Kind::WindowPost).then_some(1);
        let body = Sample { sectors, ..Sample::new(ProofType::current(circuit), 0) }.request()?;
        let statement = Request::parse(&body)?.statement;
        let body_bytes = (body.len() * sectors.map_or(1, |_| statement.blocks())) as u64;
        let of_prover = statement.need()?;
        let Need { witness_bytes, stored_bytes, .. } = of_prover;
        let job_bytes = host_bytes(body_bytes, statement.partitions(), witness_bytes, stored_bytes);
        Ok(Self { body_bytes, job_bytes, of_prover })
    }
}
