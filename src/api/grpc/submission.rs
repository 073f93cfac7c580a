//! Turns a gRPC call that submits a job into a request.
//!
//! The message is decoded only once the memory budget has room for that.

use std::time::Duration;

use axum::body::{Body, Bytes};
use futures_util::{StreamExt, stream};
use http_body_util::Limited;
use prost::{
    DecodeError, Message, decode_length_delimiter,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::messages::{self, ProofKind, ProveRequest, SubmitRequest};
use crate::{
    api::{
        error::ApiError,
        upload::{UploadPermit, Uploads},
    },
    filecoin::{
        Binary, Invalid, Kind, List, MOST_ITEMS, MOST_REQUEST_ID_BYTES, Priority, Remarks,
        RequestBody, Text, fields, json,
    },
    pipeline::{Decoded, Format, Intake, Submission},
    queue::RepeatRule,
};

/// The size of gRPC's message prefix: a flag for compression, and the message's length.
const PREFIX_BYTES: usize = 5;
const MAX_SILENCE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Method {
    Submit,
    Prove,
}

/// The JSON that the store keeps of a message. Its digest finds a repeated call's job, also across
/// releases, so its form must not change.
#[derive(Serialize)]
struct Stored<'a> {
    kind: Kind,
    registered_proof: String,
    miner_id: u64,
    priority: Option<Priority>,
    sector_number: u64,
    vanilla_proof: Option<Text<'a>>,
    vanilla_proofs: Vec<Binary<'a>>,
    randomness: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    partition_index: Option<u32>,
    comm_r_old: String,
    comm_r_new: String,
    comm_d_new: String,
}

impl<'a> From<Stored<'a>> for RequestBody<'a> {
    fn from(stored: Stored<'a>) -> Self {
        Self {
            kind: stored.kind,
            registered_proof: stored.registered_proof.into(),
            miner_id: stored.miner_id.into(),
            sector_number: Some(stored.sector_number.into()),
            vanilla_proof: stored.vanilla_proof,
            circuit_proofs: None,
            vanilla_proofs: Some(List(stored.vanilla_proofs)),
            randomness: Some(stored.randomness),
            partition_index: stored.partition_index.map(Into::into),
            comm_r_old: Some(stored.comm_r_old),
            comm_r_new: Some(stored.comm_r_new),
            comm_d_new: Some(stored.comm_d_new),
            priority: stored.priority,
            deadline: None,
            request_id: None,
        }
    }
}

/// The JSON wrapper around a PoRep's vanilla proof, as `lotus-bench` saves it.
#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(rename = "Phase1Out", borrow)]
    output: Text<'a>,
}

#[derive(Deserialize)]
struct Output {
    registered_proof: String,
}

fn undecodable(error: DecodeError) -> Invalid {
    Invalid::Malformed(error.to_string())
}

/// Counts a message's fields, and those of its field `nested`, without decoding them. An empty vanilla
/// proof is two bytes on the wire, and sixteen times that once decoded.
fn count_fields(mut message: &[u8], nested: Option<u32>) -> Result<usize, DecodeError> {
    let mut count = 0;
    while !message.is_empty() && count <= MOST_ITEMS {
        let (tag, wire_type) = decode_key(&mut message)?;
        let mut value = message;
        skip_field(wire_type, tag, &mut message, DecodeContext::default())?;
        count += if Some(tag) == nested && wire_type == WireType::LengthDelimited {
            let length = decode_length_delimiter(&mut value)?;
            count_fields(&value[..length], None)?
        } else {
            1
        };
    }
    Ok(count)
}

fn decode(method: Method, message: Bytes) -> Result<SubmitRequest, Invalid> {
    let nested = matches!(method, Method::Prove).then_some(1);
    if count_fields(&message, nested).map_err(undecodable)? > MOST_ITEMS {
        return Err(Invalid::Malformed(format!("the message has more than {MOST_ITEMS} fields")));
    }
    match method {
        Method::Submit => SubmitRequest::decode(message).map_err(undecodable),
        Method::Prove => {
            fields::required("submit", ProveRequest::decode(message).map_err(undecodable)?.submit)
        }
    }
}

fn kind_of(proof_kind: i32) -> Option<Kind> {
    match proof_kind.try_into().ok()? {
        ProofKind::Porep => Some(Kind::Porep),
        ProofKind::Snap => Some(Kind::Snap),
        ProofKind::WindowPost => Some(Kind::WindowPost),
        ProofKind::WinningPost => Some(Kind::WinningPost),
        ProofKind::Unspecified => None,
    }
}

/// The `proof_kind` in the start of a `SubmitRequest`, which encoders write before the vanilla proofs.
fn kind_of_submit_head(mut head: &[u8]) -> Option<Kind> {
    const PROOF_KIND: u32 = 2;
    loop {
        match decode_key(&mut head).ok()? {
            (PROOF_KIND, WireType::Varint) => {
                return kind_of(decode_varint(&mut head).ok()?.try_into().ok()?);
            }
            (tag, wire_type) => {
                skip_field(wire_type, tag, &mut head, DecodeContext::default()).ok()?
            }
        }
    }
}

/// The `proof_kind` in the start of a `ProveRequest`, whose one field is a `SubmitRequest`.
fn kind_of_prove_head(mut head: &[u8]) -> Option<Kind> {
    decode_key(&mut head).and_then(|_| decode_length_delimiter(&mut head)).ok()?;
    kind_of_submit_head(head)
}

fn stored<'a>(given: &'a SubmitRequest, remarks: &Remarks) -> Result<Stored<'a>, Invalid> {
    let unknown =
        |name: &str, number: i32| Invalid::Malformed(format!("{name} {number} is unknown"));
    let kind = kind_of(given.proof_kind).ok_or_else(|| unknown("proof_kind", given.proof_kind))?;
    remarks.kind.get_or_init(|| kind);
    let priority =
        match given.priority.try_into().map_err(|_| unknown("priority", given.priority))? {
            messages::Priority::ByKind => None,
            messages::Priority::Low => Some(Priority::Low),
            messages::Priority::Normal => Some(Priority::Normal),
            messages::Priority::High => Some(Priority::High),
            messages::Priority::Critical => Some(Priority::Critical),
        };
    let (mut registered_proof, mut vanilla_proof) = (given.registered_proof.to_string(), None);
    if kind == Kind::Porep {
        let Envelope { output } = json::object("vanilla_proof", &given.vanilla_proof, |_| ())?;
        // cuzk uses the proof type inside `Phase1Out`, so some clients leave `registered_proof` unset.
        if given.registered_proof == 0 {
            let own: Output =
                json::short_strings("Phase1Out", &fields::base64("Phase1Out", &output.0)?)?;
            registered_proof = own.registered_proof;
        }
        vanilla_proof = Some(output);
    }
    Ok(Stored {
        kind,
        registered_proof,
        miner_id: given.miner_id,
        priority,
        sector_number: given.sector_number,
        vanilla_proof,
        vanilla_proofs: given.vanilla_proofs.iter().map(|bytes| Binary::Raw(bytes)).collect(),
        randomness: digits("randomness", &given.randomness)?,
        partition_index: (kind == Kind::WindowPost).then_some(given.partition_index),
        comm_r_old: digits("comm_r_old", &given.comm_r_old)?,
        comm_r_new: digits("comm_r_new", &given.comm_r_new)?,
        comm_d_new: digits("comm_d_new", &given.comm_d_new)?,
    })
}

fn digits(name: &str, bytes: &[u8]) -> Result<String, Invalid> {
    match bytes.len() {
        0..=32 => Ok(hex::encode(bytes)),
        length => Err(Invalid::Malformed(format!("{name} is not 32 bytes but {length}"))),
    }
}

/// Decodes and checks a message that submits a job. Its `request_id` becomes the idempotency key.
pub(super) fn parse(method: Method, message: Bytes, remarks: &Remarks) -> Result<Decoded, Invalid> {
    let mut json = Vec::with_capacity(message.len() / 2 * 3);
    let given = decode(method, message)?;
    let stored = stored(&given, remarks)?;
    serde_json::to_writer(&mut json, &stored).expect("it has no map");
    json.shrink_to_fit();
    let label = &given.request_id[..given.request_id.floor_char_boundary(MOST_REQUEST_ID_BYTES)];
    let request = RequestBody { request_id: Some(label.into()), ..stored.into() }.check()?;
    let idempotency_key = Some(given.request_id.into_bytes()).filter(|key| !key.is_empty());
    Ok(Decoded { request, json, idempotency_key })
}

/// Strips gRPC's prefix, and returns the message's length and a body that holds only the message.
async fn unframe(body: Body) -> Result<(u64, Body), ApiError> {
    let (mut rest, mut start) = (body.into_data_stream(), Vec::new());
    while start.len() < PREFIX_BYTES {
        let next = timeout(MAX_SILENCE, rest.next()).await.ok().flatten().and_then(Result::ok);
        start.extend(next.ok_or_else(|| ApiError::malformed("the call has no message"))?);
    }
    let first = Bytes::from(start.split_off(PREFIX_BYTES));
    let [0, a, b, c, d] = start[..] else {
        return Err(ApiError::malformed("the message is compressed: send it as it is"));
    };
    let length = u32::from_be_bytes([a, b, c, d]);
    let message = Body::from_stream(stream::iter([Ok(first)]).chain(rest));
    Ok((length.into(), Body::new(Limited::new(message, length as usize))))
}

/// Receives a call's message as a submission. Curio retries a failed `Prove` only a few times, and at
/// once, so that call is marked to wait out a fault.
pub async fn receive(
    intake: &Intake,
    uploads: &Uploads,
    method: Method,
    stream: Body,
) -> Result<(Submission, UploadPermit), ApiError> {
    let (body, format) = match method {
        Method::Submit => (
            intake.new_message(kind_of_submit_head),
            Format::Other(|message, remarks| parse(Method::Submit, message, remarks)),
        ),
        Method::Prove => (
            intake.new_message(kind_of_prove_head),
            Format::Other(|message, remarks| parse(Method::Prove, message, remarks)),
        ),
    };
    let (bytes, stream) = unframe(stream).await?;
    let body = uploads.gather(body, Some(bytes), stream).await?;
    if body.len != bytes {
        return Err(ApiError::malformed("the message ends early"));
    }
    let (permit, is_patient) =
        (uploads.permit(body.class(), bytes).await, matches!(method, Method::Prove));
    Ok((Submission { body, format, repeats: RepeatRule::UntilFailure, is_patient }, permit))
}
