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
use serde::Deserialize;
use tokio::time::timeout;

use super::messages::{self, ProofKind, ProveRequest, SubmitRequest};
use crate::{
    api::{error::ApiError, upload::Uploads},
    filecoin::{
        Binary, Invalid, Kind, MOST_ITEMS, MOST_REQUEST_ID_BYTES, Priority, Remarks, RequestBody,
        Text, fields, json,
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

/// The message as the body of `POST /proofs`, which is the form that the store keeps.
fn request_body<'a>(
    given: &'a SubmitRequest,
    remarks: &Remarks,
) -> Result<RequestBody<'a>, Invalid> {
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
    let label = &given.request_id[..given.request_id.floor_char_boundary(MOST_REQUEST_ID_BYTES)];
    Ok(RequestBody {
        request_id: Some(label.into()),
        miner_id: given.miner_id.into(),
        priority,
        sector_number: Some(given.sector_number.into()),
        vanilla_proof,
        vanilla_proofs: Some(given.vanilla_proofs.iter().map(|bytes| Binary::Raw(bytes)).collect()),
        randomness: Some(digits("randomness", &given.randomness)?),
        partition_index: (kind == Kind::WindowPost).then(|| given.partition_index.into()),
        comm_r_old: Some(digits("comm_r_old", &given.comm_r_old)?),
        comm_r_new: Some(digits("comm_r_new", &given.comm_r_new)?),
        comm_d_new: Some(digits("comm_d_new", &given.comm_d_new)?),
        ..RequestBody::new(kind, registered_proof)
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
    let body = request_body(&given, remarks)?;
    serde_json::to_writer(&mut json, &body).expect("it has no map");
    json.shrink_to_fit();
    let request = body.check()?;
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
) -> Result<Submission, ApiError> {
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
    let is_patient = matches!(method, Method::Prove);
    Ok(Submission { body, format, repeats: RepeatRule::UntilFailure, is_patient, permit: None })
}
