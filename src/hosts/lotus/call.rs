//! The miner's calls for sealing: their ids, and their parameters as requests to the service.

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use uuid::Uuid;

use crate::{
    client::Failure,
    filecoin::{Circuit, Invalid, Kind, ProofType, RequestBody, json},
    hosts::request::for_sector,
};

/// A kind's name in the miner's schedulers.
pub fn task_type(kind: Kind) -> &'static str {
    match kind {
        Kind::Porep => "seal/v0/commit/2",
        Kind::Snap => "seal/v0/provereplicaupdate/2",
        Kind::WindowPost => "post/v0/windowproof",
        Kind::WinningPost => "post/v0/winningproof",
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum SealingTask {
    Commit2,
    ReplicaUpdate2,
}

impl SealingTask {
    pub const ALL: [Self; 2] = [Self::Commit2, Self::ReplicaUpdate2];

    /// The task's method in the worker API. The miner's method that takes the result is this name after
    /// `Return`.
    pub fn method(self) -> &'static str {
        match self {
            Self::Commit2 => "SealCommit2",
            Self::ReplicaUpdate2 => "ProveReplicaUpdate2",
        }
    }

    pub fn of_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|task| task.method() == method)
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::Commit2 => Kind::Porep,
            Self::ReplicaUpdate2 => Kind::Snap,
        }
    }

    /// Builds the service's request from a call's `sector`, which is its first parameter, and its other
    /// `parameters`. Go writes an empty slice or CID as null.
    pub fn request(self, sector: SectorRef, parameters: &[&RawValue]) -> Result<Vec<u8>, Invalid> {
        let seal = ProofType::find(Kind::Porep, &sector.proof_type.to_string())?;
        let SectorId { miner, number } = sector.id;
        let cid = |name, raw| parameter::<Cid>(name, raw).map(|cid| cid.text);
        let request = match (self, parameters) {
            (Self::Commit2, [output]) => RequestBody {
                vanilla_proof: Some(parameter("the Commit1 output", output)?),
                ..RequestBody::new(Kind::Porep, seal)
            },
            (Self::ReplicaUpdate2, [key, sealed, unsealed, proofs]) => {
                let update = ProofType::current(Circuit { kind: Kind::Snap, ..seal.circuit });
                RequestBody {
                    comm_r_old: Some(cid("sectorKey", key)?),
                    comm_r_new: Some(cid("newSealed", sealed)?),
                    comm_d_new: Some(cid("newUnsealed", unsealed)?),
                    vanilla_proofs: Some(parameter("vanillaProofs", proofs)?),
                    ..RequestBody::new(Kind::Snap, update)
                }
            }
            _ => {
                let (method, count) = (self.method(), parameters.len() + 1);
                return Err(Invalid::Malformed(format!("{method} cannot take {count} parameters")));
            }
        };
        Ok(for_sector(miner, number, request).to_json())
    }
}

pub fn parameter<'a, T: Deserialize<'a>>(name: &str, raw: &'a RawValue) -> Result<T, Invalid> {
    json::value::<Option<T>>(name, raw.get().as_bytes())?
        .ok_or_else(|| Invalid::Malformed(format!("{name} is empty")))
}

#[derive(PartialEq, Deserialize, Serialize)]
pub struct Cid {
    #[serde(rename = "/")]
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct SectorId {
    pub miner: u64,
    pub number: u64,
}

#[derive(Clone, Copy, Deserialize)]
pub struct SectorRef {
    #[serde(rename = "ID")]
    pub id: SectorId,
    /// The chain's number for the type that the sector was sealed with, whichever the task.
    #[serde(rename = "ProofType")]
    proof_type: i64,
}

/// A call that the miner awaits the result of. Its JSON is Lotus's `CallID`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Call {
    #[serde(skip)]
    pub task: SealingTask,
    #[serde(rename = "Sector")]
    pub sector: SectorId,
    #[serde(rename = "ID")]
    pub id: Uuid,
}

/// The result of a call that gave no proof. Nothing converts the service's trouble into one, since that
/// is waited out.
#[derive(Clone, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct CallError {
    code: u32,
    pub message: String,
}

/// Lotus's `ErrUnknown`, which its own worker gives for a failed proof.
const FAILED: u32 = 0;
/// Lotus's `ErrTempWorkerRestart`, which its own worker gives for a call that a restart cut off.
const RESTARTED: u32 = 101;

impl CallError {
    pub fn lost() -> Self {
        Self { code: RESTARTED, message: "the worker has restarted without this call".into() }
    }
}

impl From<Invalid> for CallError {
    fn from(invalid: Invalid) -> Self {
        Self { code: FAILED, message: invalid.to_string() }
    }
}

impl From<Failure> for CallError {
    fn from(failure: Failure) -> Self {
        Self { code: FAILED, message: failure.to_string() }
    }
}
