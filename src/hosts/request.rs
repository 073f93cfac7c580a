//! The requests that are sent to the service. It is the service that checks them.

use serde::Serialize;

use super::readers::Outcomes;
use crate::filecoin::{Binary, Kind, ProofType};

/// What Lotus and damocles call a sector, in their logs and their storage.
pub fn sector_name(miner_id: u64, number: u64) -> String {
    format!("s-t0{miner_id}-{number}")
}

/// The body of `POST /proofs`. A `request_id` must depend on the task alone, and not on the call that
/// brought it: only the same bytes find the same job.
#[derive(Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum Request<'a> {
    Porep {
        request_id: String,
        registered_proof: String,
        miner_id: u64,
        sector_number: u64,
        vanilla_proof: Binary<'a>,
    },
    Snap {
        request_id: String,
        registered_proof: String,
        #[serde(skip_serializing_if = "Option::is_none")]
        miner_id: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        sector_number: Option<u64>,
        comm_r_old: String,
        comm_r_new: String,
        comm_d_new: String,
        vanilla_proofs: Vec<Binary<'a>>,
    },
    WindowPost(Post<'a>),
    WinningPost(Post<'a>),
}

#[derive(Serialize)]
pub struct Post<'a> {
    request_id: String,
    registered_proof: String,
    miner_id: u64,
    randomness: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition_index: Option<u32>,
    vanilla_proofs: Vec<Binary<'a>>,
}

impl<'a> Request<'a> {
    /// Builds a PoSt's request from at least one sector, of which none is faulty. Its id is the lowest
    /// sector's name, followed by the highest one's number if there are several.
    pub fn post(
        proof_type: ProofType,
        miner_id: u64,
        randomness: [u8; 32],
        partition_index: Option<u32>,
        sectors: &'a Outcomes,
    ) -> Self {
        let mut numbers = sectors.keys();
        let first = sector_name(miner_id, *numbers.next().expect("a PoSt has a sector"));
        let post = Post {
            request_id: numbers
                .next_back()
                .map_or(first.clone(), |last| format!("{first}..{last}")),
            registered_proof: proof_type.to_string(),
            miner_id,
            randomness: hex::encode(randomness),
            partition_index,
            vanilla_proofs: sectors.values().flatten().map(|proof| Binary::Raw(proof)).collect(),
        };
        match proof_type.circuit.kind {
            Kind::WinningPost => Self::WinningPost(post),
            _ => Self::WindowPost(post),
        }
    }

    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only text and numbers")
    }
}
