//! What a request is for, in the terms by which an operator looks for its job.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{
    Binary, Invalid, Kind, List, ProofType, RequestBody, Text,
    fields::{self, malformed},
};

pub const MOST_REQUEST_ID_BYTES: usize = 255;

/// What a job is for. Each field is null in a job that an earlier release accepted.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct Subject {
    /// The type's name in `filecoin-proofs-api`, however the request gave it.
    pub registered_proof: Option<String>,
    /// Null for a WindowPoSt, and for a SnapDeals whose request gave none.
    pub sector_number: Option<u64>,
    /// For a WindowPoSt of one partition.
    pub partition_index: Option<u32>,
    /// The caller's own id for the request.
    pub request_id: Option<String>,
}

/// A PoSt's vanilla proof starts with its sector's number.
fn first_sector(List(proofs): &List<Binary>) -> Option<u64> {
    match proofs.first()? {
        Binary::Base64(Text(text)) => fields::binary(&fields::base64("", text).ok()?).ok(),
        Binary::Raw(bytes) => fields::binary(bytes).ok(),
    }
}

impl Subject {
    /// Of a body whose statement has been checked.
    pub(super) fn of(body: &RequestBody) -> Result<Self, Invalid> {
        let proof_type = ProofType::find(body.kind, &fields::text(&body.registered_proof))?;
        let request_id = body
            .request_id
            .as_ref()
            .map(|id| id.as_str().map_or_else(|| id.to_string(), Into::into));
        if request_id.as_ref().is_some_and(|id| id.len() > MOST_REQUEST_ID_BYTES) {
            return Err(malformed(
                "request_id",
                format_args!("has over {MOST_REQUEST_ID_BYTES} bytes"),
            ));
        }
        // A SnapDeals' proof does not depend on its sector's number, so a bad one refuses nothing.
        let number = |field: &Option<_>| fields::number("", field.as_ref()?).ok();
        Ok(Self {
            registered_proof: Some(proof_type.to_string()),
            sector_number: match body.kind {
                Kind::Porep | Kind::Snap => number(&body.sector_number),
                Kind::WinningPost => body.vanilla_proofs.as_ref().and_then(first_sector),
                Kind::WindowPost => None,
            },
            partition_index: number(&body.partition_index).and_then(|index| index.try_into().ok()),
            request_id: request_id.filter(|id| !id.is_empty()),
        })
    }
}
