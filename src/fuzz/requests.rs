//! Request bodies, the vanilla proofs in them, and saved files.

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use serde_json::{Value, json};

use super::{Target, frugally};
use crate::{
    filecoin::{Circuit, Kind, Owner, ProofType, Request, SectorSize, c1, fields, sample::Sample},
    r1cs::Assignment,
};

pub fn smallest(kind: Kind) -> ProofType {
    ProofType::current(Circuit { kind, size: SectorSize::KiB2 })
}

pub fn sample(proof_type: ProofType) -> Value {
    let sectors = (proof_type.circuit.kind == Kind::WindowPost).then_some(2);
    let request = Sample { sectors, ..Sample::new(proof_type, 0) }.request().unwrap();
    // What is computed once for the process is no part of any input's cost.
    Request::parse(&request).unwrap().statement.need().unwrap();
    serde_json::from_slice(&request).unwrap()
}

fn read_request(body: &[u8]) -> bool {
    let parsed = frugally(body, || Request::parse(body));
    assert!(parsed.as_ref().err().is_none_or(|error| error.to_string().len() < 1000));
    parsed.is_ok_and(|Request { statement, .. }| {
        let block = body.iter().map(|&byte| usize::from(byte)).sum::<usize>() % statement.blocks();
        let _ = statement.block(0, block, &mut Assignment::default());
        statement.head(0).is_ok()
    })
}

/// Requests of every kind, with every optional field.
pub fn bodies() -> Target {
    let seed = |&kind: &Kind| {
        let mut request = sample(smallest(kind));
        request["priority"] = json!("low");
        request["deadline"] = json!("2030-01-01T00:00:00Z");
        request["request_id"] = json!("a");
        match kind {
            Kind::Porep => request["circuit_proofs"] = json!(true),
            Kind::Snap => {
                let bytes = hex::decode(request["comm_r_new"].as_str().unwrap()).unwrap();
                request["comm_r_new"] = json!(fields::replica_cid(bytes.try_into().unwrap()));
            }
            Kind::WindowPost => request["partition_index"] = json!(0),
            Kind::WinningPost => request["miner_id"] = json!("f01000"),
        }
        request.to_string().into()
    };
    Target::new(Kind::value_variants().iter().map(seed).collect(), read_request)
}

/// The bytes of a request's first vanilla proof, which changes to their base64 would hardly reach.
pub fn vanilla_proofs(proof_type: ProofType) -> Target {
    let request = sample(proof_type);
    let text = request["vanilla_proof"].as_str().or(request["vanilla_proofs"][0].as_str()).unwrap();
    let body = request.to_string();
    let [before, after] = <[&str; 2]>::from(body.split_once(text).unwrap()).map(String::from);
    Target::new(vec![BASE64_STANDARD.decode(text).unwrap()], move |bytes| {
        read_request([&*before, &BASE64_STANDARD.encode(bytes), &after].concat().as_bytes())
    })
}

/// The three sorts of file that `proofd prove` takes.
pub fn saved_files() -> Target {
    let request = sample(smallest(Kind::Porep));
    let (sector, text) = (&request["sector_number"], request["vanilla_proof"].as_str().unwrap());
    let bare: Value = serde_json::from_slice(&BASE64_STANDARD.decode(text).unwrap()).unwrap();
    // Nothing here reads the paths, and most changes would land in them.
    let mut bare = bare.as_object().unwrap().clone();
    bare.remove("vanilla_proofs");
    let output = BASE64_STANDARD.encode(json!(bare).to_string());
    let files = [
        json!({"kind": "porep", "miner_id": 1000, "sector_number": sector}),
        json!({"SectorNum": sector, "Phase1Out": output}),
        json!(bare),
    ];
    let owner = Owner { miner_id: None, sector_number: sector.as_u64() };
    Target::new(files.map(|file| file.to_string().into()).into(), move |file| {
        c1::as_request("it", file.into(), owner).is_ok()
    })
}

#[test]
fn requests() {
    bodies().fuzz();
    saved_files().fuzz();
}

#[test]
fn poreps() {
    vanilla_proofs(smallest(Kind::Porep)).fuzz();
}

#[test]
fn snaps() {
    vanilla_proofs(smallest(Kind::Snap)).fuzz();
}

#[test]
fn posts() {
    vanilla_proofs(smallest(Kind::WindowPost)).fuzz();
    vanilla_proofs(smallest(Kind::WinningPost)).fuzz();
}
