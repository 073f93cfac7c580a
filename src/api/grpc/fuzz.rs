//! The fuzzers' target for the messages that submit a job.

use axum::body::Bytes;
use prost::Message;
use serde_json::{Value, json};

use super::{
    messages::{ProofKind, ProveRequest, SubmitRequest},
    submission::{Method, parse},
};
use crate::{
    filecoin::{Kind, Remarks, Request, fields},
    fuzz::{
        Target, frugally,
        requests::{sample, smallest},
    },
};

fn submit_request(kind: Kind, proof_kind: ProofKind) -> SubmitRequest {
    let request = sample(smallest(kind));
    let binary =
        |name: &str| hex::decode(request[name].as_str().unwrap_or_default()).unwrap().into();
    let decode = |text: &Value| Bytes::from(fields::base64("", text.as_str().unwrap()).unwrap());
    let envelope = |output: &str| json!({"Phase1Out": output}).to_string().into();
    SubmitRequest {
        request_id: "a".into(),
        proof_kind: proof_kind.into(),
        registered_proof: if kind == Kind::Porep { 0 } else { smallest(kind).number() as u64 },
        vanilla_proof: request["vanilla_proof"].as_str().map(envelope).unwrap_or_default(),
        vanilla_proofs: request["vanilla_proofs"]
            .as_array()
            .into_iter()
            .flatten()
            .map(decode)
            .collect(),
        sector_number: request["sector_number"].as_u64().unwrap_or_default(),
        miner_id: 1000,
        randomness: binary("randomness"),
        comm_r_old: binary("comm_r_old"),
        comm_r_new: binary("comm_r_new"),
        comm_d_new: binary("comm_d_new"),
        ..Default::default()
    }
}

/// Returns whether `message` parses. If it does, its stored JSON must parse too, as it must after a restart.
fn read(method: Method, message: &[u8]) -> bool {
    let decoded =
        frugally(message, || parse(method, Bytes::copy_from_slice(message), &Remarks::default()));
    let Ok(decoded) = decoded else { return false };
    let stored = Request::parse(&decoded.json).unwrap();
    assert_eq!(stored.statement.circuit(), decoded.request.statement.circuit());
    true
}

pub fn submissions() -> Target {
    let kinds = [
        (Kind::Porep, ProofKind::Porep),
        (Kind::Snap, ProofKind::Snap),
        (Kind::WindowPost, ProofKind::WindowPost),
        (Kind::WinningPost, ProofKind::WinningPost),
    ];
    let seeds = kinds.into_iter().flat_map(|(kind, proof_kind)| {
        let submit = submit_request(kind, proof_kind);
        [submit.encode_to_vec(), ProveRequest { submit: Some(submit) }.encode_to_vec()]
    });
    Target::new(seeds.collect(), |message| {
        read(Method::Submit, message) | read(Method::Prove, message)
    })
}

#[test]
fn messages() {
    submissions().fuzz();
}
