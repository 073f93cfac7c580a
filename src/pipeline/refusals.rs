//! The submissions that were refused. They have no job, so this is their only record.

use std::collections::{BTreeMap, VecDeque};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;
use utoipa::ToSchema;

use crate::{filecoin::Kind, queue::name};

const KEPT: usize = 10;
const DETAIL_BYTES: usize = 1000;

#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Refusal {
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// Null if the request was not read that far.
    pub kind: Option<Kind>,
    /// The problem's code.
    pub code: String,
    pub detail: String,
}

#[derive(Default)]
pub struct Refusals {
    recent: Mutex<VecDeque<Refusal>>,
    counts: Mutex<BTreeMap<(String, &'static str), u64>>,
}

impl Refusals {
    pub fn note(&self, kind: Option<Kind>, code: &'static str, mut detail: String) {
        detail.truncate(detail.floor_char_boundary(DETAIL_BYTES));
        let label = kind.map_or("unknown".into(), name);
        warn!(kind = %label, %code, ?detail, "refused");
        *self.counts.lock().entry((label, code)).or_default() += 1;
        let mut recent = self.recent.lock();
        recent.push_front(Refusal { at: Timestamp::now(), kind, code: code.into(), detail });
        recent.truncate(KEPT);
    }

    /// From the newest.
    pub fn recent(&self) -> Vec<Refusal> {
        self.recent.lock().iter().cloned().collect()
    }

    /// Since the start, by kind and code.
    pub fn counts(&self) -> BTreeMap<(String, &'static str), u64> {
        self.counts.lock().clone()
    }
}
