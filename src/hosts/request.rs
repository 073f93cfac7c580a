//! The requests that are sent to the service. It is the service that checks them.

use serde::Serialize;

use crate::filecoin::Binary;

/// What Lotus and damocles call a sector, in their logs and their storage.
pub fn sector_name(miner_id: u64, number: u64) -> String {
    format!("s-t0{miner_id}-{number}")
}

/// A `request_id` must depend on the task alone, and not on the call that brought it: only the same
/// bytes find the same job.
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
    pub request_id: String,
    pub registered_proof: String,
    pub miner_id: u64,
    pub randomness: String,
    pub vanilla_proofs: Vec<Binary<'a>>,
}

impl Request<'_> {
    pub fn to_json(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("it holds only text and numbers")
    }
}
