//! The submissions that were refused. They have no job, so this is their only record.

use std::{collections::VecDeque, fmt::Display};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;
use utoipa::ToSchema;

use super::{ServiceError, identity::Identity};
use crate::{filecoin::Kind, queue::name};

const KEPT: usize = 10;
const DETAIL_BYTES: usize = 1000;

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Refusal {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// The kind of proof asked for. Null if the request was not read that far.
    pub kind: Option<Kind>,
    /// The error's code, as in a problem's `code`.
    pub code: String,
    pub detail: String,
}

/// A protocol's error, which may be the reason for refusing a submission.
pub trait Reason: From<ServiceError> + Display {
    /// A stable name for programs to match on, which is the same in every protocol.
    fn code(&self) -> &'static str;
}

impl Refusal {
    pub fn new(kind: Option<Kind>, reason: &impl Reason) -> Self {
        let mut detail = reason.to_string();
        detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        Self { at: Timestamp::now(), kind, code: reason.code().into(), detail }
    }

    /// The kind's name in the log and the metrics, or `unknown`.
    pub(super) fn kind_name(&self) -> String {
        self.kind.map_or("unknown".into(), name)
    }
}

/// The most recent refusals, newest first.
#[derive(Default)]
pub struct Refusals(Mutex<VecDeque<Refusal>>);

impl Refusals {
    pub fn note(&self, refusal: Refusal, identity: &Identity) {
        let Refusal { code, detail, .. } = &refusal;
        warn!(kind = %refusal.kind_name(), %code, ?detail, caller = identity.name, "refused");
        let mut recent = self.0.lock();
        recent.push_front(refusal);
        recent.truncate(KEPT);
    }

    pub fn recent(&self) -> Vec<Refusal> {
        self.0.lock().iter().cloned().collect()
    }
}
