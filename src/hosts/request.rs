//! The requests that are sent to the service. It is the service that checks them.
//!
//! A `request_id` must depend on the task alone, and not on the call that brought it: only the same bytes
//! find the same job.

use super::readers::Outcomes;
use crate::filecoin::{Binary, ProofType, RequestBody};

/// What Lotus and damocles call a sector, in their logs and their storage.
pub fn sector_name(miner_id: u64, number: u64) -> String {
    format!("s-t0{miner_id}-{number}")
}

/// Fills in a sealing request's miner and sector, and names the request after them.
pub fn for_sector(miner_id: u64, number: u64, rest: RequestBody) -> RequestBody {
    RequestBody {
        request_id: Some(sector_name(miner_id, number).into()),
        miner_id: miner_id.into(),
        sector_number: Some(number.into()),
        ..rest
    }
}

/// Builds a PoSt's request from at least one sector, of which none is faulty. Its id is the lowest
/// sector's name, followed by the highest one's number if there are several.
pub fn for_post(
    proof_type: ProofType,
    miner_id: u64,
    randomness: [u8; 32],
    partition_index: Option<u32>,
    sectors: &Outcomes,
) -> RequestBody<'_> {
    let mut numbers = sectors.keys();
    let first = sector_name(miner_id, *numbers.next().expect("a PoSt has a sector"));
    let id = numbers.next_back().map_or(first.clone(), |last| format!("{first}..{last}"));
    RequestBody {
        request_id: Some(id.into()),
        miner_id: miner_id.into(),
        randomness: Some(hex::encode(randomness)),
        partition_index: partition_index.map(Into::into),
        vanilla_proofs: Some(sectors.values().flatten().map(|proof| Binary::Raw(proof)).collect()),
        ..RequestBody::new(proof_type.circuit.kind, proof_type)
    }
}
