//! The stages `window_post` and `winning_post`, whose vanilla proofs are made here from the sectors' files.

use std::{collections::BTreeMap, sync::Arc};

use anyhow::{Context, Error, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use filecoin_proofs_api::{SectorId, post};
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::warn;

use super::{
    readers::{Limits, Read, read_all},
    replica::{Replica, Unread},
};
use crate::{
    filecoin::{Binary, Kind, ProofType, fields::prover_id_of},
    hosts::request::{Post, Request, sector_name},
};

#[derive(Deserialize)]
pub struct Task {
    miner_id: u64,
    proof_type: String,
    replicas: Vec<Replica>,
    seed: [u8; 32],
}

/// A task's sectors, read.
struct Opened {
    /// The lowest sector's name, and the highest one's number if that is another.
    request_id: String,
    proof_type: ProofType,
    miner_id: u64,
    randomness: [u8; 32],
    vanilla_proofs: Vec<Vec<u8>>,
    /// The sectors that gave no vanilla proof, and why.
    faults: BTreeMap<u64, Error>,
}

impl Opened {
    fn new(kind: Kind, task: Task, limits: Limits) -> Result<Self> {
        let proof_type = ProofType::find(kind, &task.proof_type).context("proof_type")?;
        // Sorted and without repeats, as the chain has them. A V1 sector's challenges depend on its place.
        let replicas: BTreeMap<SectorId, Replica> =
            task.replicas.into_iter().map(|replica| (replica.sector_id.into(), replica)).collect();
        ensure!(!replicas.is_empty(), "replicas is empty");
        ensure!(
            kind == Kind::WindowPost || replicas.len() == 1,
            "replicas has {} sectors, and a {kind} takes one",
            replicas.len()
        );
        // The chain clears the top two bits, and upstream refuses them.
        let mut randomness = task.seed;
        randomness[31] &= 0x3f;
        let sectors: Vec<SectorId> = replicas.keys().copied().collect();
        let mut request_id = sector_name(task.miner_id, sectors[0].into());
        if let [_, .., last] = sectors[..] {
            request_id += &format!("..{}", u64::from(last));
        }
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
        let outcomes = read_all(&numbers, &read, limits)?;
        let is_any_sound = outcomes.values().any(Result::is_ok);
        let (mut vanilla_proofs, mut faults) = (Vec::new(), BTreeMap::new());
        for (sector, outcome) in outcomes {
            match outcome {
                Ok(proof) => vanilla_proofs.push(proof),
                Err(Unread::Faulty(cause)) => drop(faults.insert(sector, cause)),
                // The setting suits another sector, so it is this one's files that differ.
                Err(Unread::OtherRows(cause)) if is_any_sound => drop(faults.insert(sector, cause)),
                Err(Unread::OtherRows(cause) | Unread::Shortage(cause)) => return Err(cause),
            }
        }
        Ok(Self {
            request_id,
            proof_type,
            miner_id: task.miner_id,
            randomness,
            vanilla_proofs,
            faults,
        })
    }

    fn request(&self) -> Post<'_> {
        Post {
            request_id: self.request_id.clone(),
            registered_proof: self.proof_type.to_string(),
            miner_id: self.miner_id,
            randomness: hex::encode(self.randomness),
            vanilla_proofs: self.vanilla_proofs.iter().map(|proof| Binary::Raw(proof)).collect(),
        }
    }
}

/// With a faulty sector there is no proof: damocles asks again without the sectors in `faults`.
pub fn window(
    task: Task,
    limits: Limits,
    prove: impl Fn(Request) -> Result<Vec<u8>>,
) -> Result<Value> {
    let opened = Opened::new(Kind::WindowPost, task, limits)?;
    for (sector, error) in &opened.faults {
        warn!(sector, cause = format!("{error:#}"), "a sector is faulty");
    }
    if !opened.faults.is_empty() {
        return Ok(json!({"proofs": [], "faults": Vec::from_iter(opened.faults.keys())}));
    }
    let proof = prove(Request::WindowPost(opened.request()))?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)], "faults": []}))
}

pub fn winning(
    task: Task,
    limits: Limits,
    prove: impl Fn(Request) -> Result<Vec<u8>>,
) -> Result<Value> {
    let mut opened = Opened::new(Kind::WinningPost, task, limits)?;
    if let Some((sector, error)) = opened.faults.pop_first() {
        return Err(error.context(format!("sector {sector} is faulty")));
    }
    let proof = prove(Request::WinningPost(opened.request()))?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)]}))
}
