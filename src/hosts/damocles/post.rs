//! The stages `window_post` and `winning_post`, whose vanilla proofs are made here from the sectors' files.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Error, Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use filecoin_proofs_api::{SectorId, post};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::warn;

use super::replica::{OtherRows, SealedSector};
use crate::{
    filecoin::{Kind, ProofType, RequestBody, fields::prover_id_of},
    hosts::{
        readers::{Limits, Outcomes, Read, read_all},
        request::for_post,
    },
};

#[derive(Deserialize)]
pub struct PostTask {
    miner_id: u64,
    proof_type: String,
    replicas: Vec<SealedSector>,
    seed: [u8; 32],
}

/// A [`PostTask`] whose sectors have been read.
struct Opened {
    proof_type: ProofType,
    miner_id: u64,
    randomness: [u8; 32],
    sectors: Outcomes,
}

impl Opened {
    fn new(kind: Kind, task: PostTask, limits: Limits) -> Result<Self> {
        let proof_type = ProofType::find(kind, &task.proof_type).context("proof_type")?;
        // The sectors are sorted and without repeats, as on the chain. A V1 sector's challenges depend
        // on its place.
        let replicas: BTreeMap<SectorId, SealedSector> =
            task.replicas.into_iter().map(|replica| (replica.sector_id.into(), replica)).collect();
        ensure!(!replicas.is_empty(), "replicas is empty");
        ensure!(
            kind == Kind::WindowPost || replicas.len() == 1,
            "replicas has {} sectors, and a {kind} takes one",
            replicas.len()
        );
        // The chain clears the randomness's top two bits, and upstream refuses a value that has them set.
        let mut randomness = task.seed;
        randomness[31] &= 0x3f;
        let sectors: Vec<SectorId> = replicas.keys().copied().collect();
        let leaves = post::generate_fallback_sector_challenges(
            proof_type.post(),
            &randomness,
            &sectors,
            prover_id_of(task.miner_id),
        )?;
        let read: Read = Arc::new(move |sector| {
            replicas[&sector.into()].vanilla_proof(proof_type, &leaves[&sector.into()])
        });
        let numbers: Vec<u64> = sectors.into_iter().map(u64::from).collect();
        let sectors = read_all(&numbers, &read, limits)?;
        // A wrong `FIL_PROOFS_ROWS_TO_DISCARD` fails the task, unless it suits some sector: then the
        // others' files are at fault.
        if sectors.values().all(Result::is_err) {
            let mut causes = sectors.values().filter_map(|outcome| outcome.as_ref().err());
            if let Some(cause) = causes.find(|cause| cause.is::<OtherRows>()) {
                bail!("{cause}");
            }
        }
        Ok(Self { proof_type, miner_id: task.miner_id, randomness, sectors })
    }

    /// The sectors that gave no vanilla proof, and why.
    fn faults(&self) -> impl Iterator<Item = (u64, &Error)> {
        self.sectors.iter().filter_map(|(&sector, outcome)| Some((sector, outcome.as_ref().err()?)))
    }

    fn request(&self) -> RequestBody<'_> {
        for_post(self.proof_type, self.miner_id, self.randomness, None, &self.sectors)
    }
}

/// Answers a `window_post` task. With a faulty sector there is no proof: damocles asks again without
/// the sectors in `faults`.
pub fn window(
    task: PostTask,
    limits: Limits,
    prove: impl Fn(RequestBody) -> Result<Vec<u8>>,
) -> Result<Value> {
    let opened = Opened::new(Kind::WindowPost, task, limits)?;
    let mut faults = Vec::new();
    for (sector, error) in opened.faults() {
        warn!(sector, cause = format!("{error:#}"), "a sector is faulty");
        faults.push(sector);
    }
    if !faults.is_empty() {
        return Ok(json!({"proofs": [], "faults": faults}));
    }
    let proof = prove(opened.request())?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)], "faults": []}))
}

pub fn winning(
    task: PostTask,
    limits: Limits,
    prove: impl Fn(RequestBody) -> Result<Vec<u8>>,
) -> Result<Value> {
    let opened = Opened::new(Kind::WinningPost, task, limits)?;
    if let Some((sector, error)) = opened.faults().next() {
        bail!("sector {sector} is faulty: {error:#}");
    }
    let proof = prove(opened.request())?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)]}))
}
