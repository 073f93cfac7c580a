//! The stages `window_post` and `winning_post`, whose vanilla proofs are made here from the sectors' files.

use std::{collections::BTreeMap, fs, panic, path::PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use blstrs::Scalar;
use filecoin_hashers::{Domain, HashFunction, poseidon::PoseidonFunction};
use filecoin_proofs_api::{PrivateReplicaInfo, RegisteredPoStProof, SectorId, post};
use rayon::{iter::Either, prelude::*};
use serde::Deserialize;
use serde_json::{Value, json};
use storage_proofs_core::cache_key::CacheKey;
use storage_proofs_porep::stacked::PersistentAux;
use tracing::warn;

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

#[derive(Deserialize)]
struct Replica {
    sector_id: u64,
    comm_r: [u8; 32],
    cache_dir: PathBuf,
    sealed_file: PathBuf,
}

impl Replica {
    fn vanilla_proof(&self, proof_type: RegisteredPoStProof, leaves: &[u64]) -> Result<Vec<u8>> {
        self.check_commitment()?;
        let (cache, sealed) = (self.cache_dir.clone(), self.sealed_file.clone());
        // Upstream's error does not always name the file, and it panics on some damage.
        let generate = || {
            let replica = PrivateReplicaInfo::new(proof_type, self.comm_r, cache, sealed);
            post::generate_single_vanilla_proof(proof_type, self.sector_id.into(), &replica, leaves)
        };
        let proof = panic::catch_unwind(generate).unwrap_or_else(|_| Err(anyhow!("it is damaged")));
        proof.with_context(|| format!("in {:?} or {:?}", self.sealed_file, self.cache_dir))
    }

    /// Upstream's vanilla proof holds the files against the roots in `p_aux`, but not those against
    /// `comm_r`. Checking that here lets one answer list every faulty sector.
    fn check_commitment(&self) -> Result<()> {
        let path = self.cache_dir.join(CacheKey::PAux.to_string());
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let PersistentAux::<Scalar> { comm_c, comm_r_last } =
            bincode::deserialize(&bytes).with_context(|| format!("{path:?} is damaged"))?;
        ensure!(
            PoseidonFunction::hash2(&comm_c.into(), &comm_r_last.into()).into_bytes()
                == self.comm_r,
            "comm_r is not the hash of the roots in {path:?}"
        );
        Ok(())
    }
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
    fn new(kind: Kind, task: &Task) -> Result<Self> {
        let proof_type = ProofType::find(kind, &task.proof_type).context("proof_type")?;
        // Sorted and without repeats, as the chain has them. A V1 sector's challenges depend on its place.
        let replicas: BTreeMap<SectorId, &Replica> =
            task.replicas.iter().map(|replica| (replica.sector_id.into(), replica)).collect();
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
        let open = |(sector, replica): (SectorId, &Replica)| {
            let proof = replica.vanilla_proof(proof_type.post(), &leaves[&sector]);
            proof.map_or_else(|error| Either::Right((replica.sector_id, error)), Either::Left)
        };
        let (vanilla_proofs, faults) = replicas.into_par_iter().partition_map(open);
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
pub fn window(task: Task, prove: impl Fn(Request) -> Result<Vec<u8>>) -> Result<Value> {
    let opened = Opened::new(Kind::WindowPost, &task)?;
    for (sector, error) in &opened.faults {
        warn!(sector, cause = format!("{error:#}"), "a sector is faulty");
    }
    if !opened.faults.is_empty() {
        return Ok(json!({"proofs": [], "faults": Vec::from_iter(opened.faults.keys())}));
    }
    let proof = prove(Request::WindowPost(opened.request()))?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)], "faults": []}))
}

pub fn winning(task: Task, prove: impl Fn(Request) -> Result<Vec<u8>>) -> Result<Value> {
    let mut opened = Opened::new(Kind::WinningPost, &task)?;
    if let Some((sector, error)) = opened.faults.pop_first() {
        return Err(error.context(format!("sector {sector} is faulty")));
    }
    let proof = prove(Request::WinningPost(opened.request()))?;
    Ok(json!({"proofs": [BASE64_STANDARD.encode(proof)]}))
}
