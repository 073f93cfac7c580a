//! The `c1.json` that `lotus-bench` saves, as a request.

use anyhow::Result;
use serde::Deserialize;
use serde_json::json;

use super::{fields, request::Text};

#[derive(Deserialize)]
struct Saved<'a> {
    #[serde(rename = "SectorNum")]
    sector_number: u64,
    #[serde(rename = "Phase1Out", borrow)]
    output: Text<'a>,
}

#[derive(Deserialize)]
struct Output {
    registered_proof: String,
}

/// The request for a `c1.json`, which does not say whose sector it is. Any other file is returned
/// as it is, for the service to judge.
pub fn as_request(file: Vec<u8>, miner_id: &str) -> Result<Vec<u8>> {
    let Ok(Saved { sector_number, output: Text(output) }) = fields::json("the file", &file) else {
        return Ok(file);
    };
    let Output { registered_proof } =
        fields::json("Phase1Out", &fields::base64("Phase1Out", &output)?)?;
    let request = json!({
        "kind": "porep", "registered_proof": registered_proof, "miner_id": miner_id,
        "sector_number": sector_number, "vanilla_proof": output,
    });
    Ok(serde_json::to_vec(&request)?)
}
