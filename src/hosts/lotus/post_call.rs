//! The miner's calls for a PoSt, and their answers.
//!
//! Storage gives the same error for wrong parameters as for a lost sector. So all of a call is checked
//! here, where a mistake is an error and not a skipped sector.

use std::collections::BTreeMap;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json, value::RawValue};

use super::call::{Cid, SectorId, parameter};
use crate::filecoin::{ChallengedSector, Invalid, Kind, ProofType, Text, fields};

/// Lotus's `PostSectorChallenge`.
#[derive(PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct SectorChallenge {
    seal_proof: i64,
    sector_number: u64,
    #[serde(rename = "SealedCID")]
    sealed_cid: Cid,
    challenge: Vec<u64>,
    /// Whether SnapDeals has updated the sector, which then has other files.
    pub update: bool,
}

pub struct Sector {
    /// The challenge that is sent to the sector's storage.
    pub challenge: SectorChallenge,
    /// What the storage's vanilla proof is checked against.
    pub expected: ChallengedSector,
}

pub struct PostCall {
    pub proof_type: ProofType,
    pub miner_id: u64,
    pub randomness: [u8; 32],
    /// The partition's index, which only a WindowPoSt has.
    pub partition: Option<u32>,
    /// The challenged sectors, by their numbers. There is at least one.
    pub sectors: BTreeMap<u64, Sector>,
}

/// The worker's method for a kind of PoSt.
pub fn method_of(kind: Kind) -> &'static str {
    if kind == Kind::WindowPost { "GenerateWindowPoSt" } else { "GenerateWinningPoSt" }
}

fn inconsistent<T>(detail: String) -> Result<T, Invalid> {
    Err(Invalid::Inconsistent(detail))
}

/// Sorts the sectors by number and drops repeats, as the chain does. Fails if two entries for a sector
/// differ.
fn by_number(listed: Vec<SectorChallenge>) -> Result<BTreeMap<u64, SectorChallenge>, Invalid> {
    let mut sectors = BTreeMap::new();
    for sector in listed {
        let number = sector.sector_number;
        if sectors.get(&number).is_some_and(|earlier| *earlier != sector) {
            return inconsistent(format!("sectors has two different entries for sector {number}"));
        }
        sectors.insert(number, sector);
    }
    Ok(sectors)
}

impl PostCall {
    pub fn parse(kind: Kind, parameters: &[&RawValue]) -> Result<Self, Invalid> {
        let (proof_type, miner_id, sectors, partition, randomness) = match (kind, parameters) {
            (Kind::WindowPost, &[proof_type, miner, sectors, index, randomness]) => {
                (proof_type, miner, sectors, Some(index), randomness)
            }
            (Kind::WinningPost, &[proof_type, miner, sectors, randomness]) => {
                (proof_type, miner, sectors, None, randomness)
            }
            _ => {
                let (method, count) = (method_of(kind), parameters.len());
                return Err(Invalid::Malformed(format!("{method} cannot take {count} parameters")));
            }
        };
        let proof_type = parameter::<i64>("the proof type", proof_type)?;
        let Text(randomness) = parameter("randomness", randomness)?;
        let mut call = Self {
            proof_type: ProofType::find(kind, &proof_type.to_string())?,
            miner_id: parameter("the miner", miner_id)?,
            randomness: fields::bytes32("randomness", &fields::base64("randomness", &randomness)?)?,
            partition: partition.map(|index| parameter("partitionIdx", index)).transpose()?,
            sectors: BTreeMap::new(),
        };
        let (sectors, most) =
            (by_number(parameter("sectors", sectors)?)?, call.proof_type.post().sector_count());
        if !(1..=most).contains(&sectors.len()) {
            let (count, circuit) = (sectors.len(), call.proof_type.circuit);
            return inconsistent(format!(
                "sectors has {count} sectors, and a {circuit} call takes 1 to {most}"
            ));
        }
        let places = call.partition.unwrap_or(0) as usize * most..;
        for ((number, challenge), place) in sectors.into_iter().zip(places) {
            call.sectors.insert(number, call.checked(challenge, place)?);
        }
        Ok(call)
    }

    fn checked(&self, challenge: SectorChallenge, place: usize) -> Result<Sector, Invalid> {
        let Self { proof_type, randomness, .. } = *self;
        let (number, size) = (challenge.sector_number, proof_type.circuit.size);
        let is_its_type = |seal: ProofType| seal.number() as i64 == challenge.seal_proof;
        if !Kind::Porep.types().any(|seal| is_its_type(seal) && seal.circuit.size == size) {
            return inconsistent(format!("the SealProof of sector {number} is not a {size} type"));
        }
        let comm_r = &challenge.sealed_cid.text;
        let expected = ChallengedSector::new(proof_type, randomness, number, place, comm_r)?;
        if expected.leaves != challenge.challenge {
            return inconsistent(format!(
                "the Challenge of sector {number} is not what this randomness gives a {proof_type}"
            ));
        }
        Ok(Sector { challenge, expected })
    }

    pub fn kind(&self) -> Kind {
        self.proof_type.circuit.kind
    }

    pub fn sector_id(&self, number: u64) -> SectorId {
        SectorId { miner: self.miner_id, number }
    }

    pub fn answer_with_proof(&self, proof: &[u8]) -> Value {
        let (number, bytes) = (self.proof_type.number(), BASE64_STANDARD.encode(proof));
        let proof = json!({"PoStProof": number, "ProofBytes": bytes});
        match self.kind() {
            Kind::WindowPost => json!({"PoStProofs": proof, "Skipped": null}),
            _ => json!([proof]),
        }
    }

    /// The answer to a WindowPoSt that has faulty sectors. It is a success, since an error would lose
    /// their list. The miner then calls again without these sectors.
    pub fn answer_with_skips(&self, sectors: impl Iterator<Item = u64>) -> Value {
        let skipped: Vec<_> = sectors.map(|number| self.sector_id(number)).collect();
        json!({"PoStProofs": {"PoStProof": 0, "ProofBytes": null}, "Skipped": skipped})
    }
}
