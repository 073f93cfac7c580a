//! The stages `c2` and `snap_prove`, whose tasks hold their vanilla proofs. Bytes are arrays of numbers.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};

use crate::{
    filecoin::{
        Binary, Kind, RequestBody, Text,
        fields::{prover_id_of, replica_cid},
        json,
    },
    hosts::request::for_sector,
};

#[derive(Deserialize)]
pub struct C2Task<'a> {
    /// A `SealCommitPhase1Output`.
    #[serde(borrow)]
    c1out: &'a RawValue,
    prover_id: [u8; 32],
    sector_id: u64,
    miner_id: u64,
}

#[derive(Deserialize)]
struct C1Output {
    registered_proof: String,
}

#[derive(Deserialize)]
pub struct SnapTask {
    registered_proof: String,
    /// Misspelt, as in damocles.
    vannilla_proofs: Vec<Vec<u8>>,
    comm_r_old: [u8; 32],
    comm_r_new: [u8; 32],
    comm_d_new: [u8; 32],
}

pub fn c2(task: C2Task, prove: impl Fn(RequestBody) -> Result<Vec<u8>>) -> Result<Value> {
    let C2Task { c1out, prover_id, sector_id, miner_id } = task;
    ensure!(prover_id == prover_id_of(miner_id), "prover_id is not that of miner_id {miner_id}");
    let c1out = c1out.get().as_bytes();
    let C1Output { registered_proof } = json::value("c1out", c1out)?;
    let request = RequestBody {
        vanilla_proof: Some(Text::base64_of(c1out)),
        ..RequestBody::new(Kind::Porep, registered_proof)
    };
    let proof = prove(for_sector(miner_id, sector_id, request))?;
    Ok(json!({"proof": proof}))
}

pub fn snap(
    task: SnapTask,
    miner_id: Option<u64>,
    prove: impl Fn(RequestBody) -> Result<Vec<u8>>,
) -> Result<Value> {
    let proof = prove(RequestBody {
        // The task names no sector, but the chain shows this CID for the sector.
        request_id: Some(replica_cid(task.comm_r_old).into()),
        miner_id: miner_id.into(),
        comm_r_old: Some(hex::encode(task.comm_r_old)),
        comm_r_new: Some(hex::encode(task.comm_r_new)),
        comm_d_new: Some(hex::encode(task.comm_d_new)),
        vanilla_proofs: Some(task.vannilla_proofs.iter().map(|proof| Binary::Raw(proof)).collect()),
        ..RequestBody::new(Kind::Snap, task.registered_proof)
    })?;
    Ok(proof.into())
}
