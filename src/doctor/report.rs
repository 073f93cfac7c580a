//! What the doctor has found, for people and for programs.

use serde::Serialize;

use crate::filecoin::Kind;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Ok,
    Warning,
    Failed,
}

#[derive(Serialize)]
pub struct Check {
    pub name: String,
    pub status: Verdict,
    pub detail: String,
    pub fix: Option<String>,
}

impl Check {
    pub fn ok(name: impl Into<String>, detail: impl Into<String>) -> Self {
        Self { name: name.into(), status: Verdict::Ok, detail: detail.into(), fix: None }
    }

    /// Returns the check with this verdict, and with the fix that it needs.
    pub fn needing(self, status: Verdict, fix: impl Into<String>) -> Self {
        Self { status, fix: Some(fix.into()), ..self }
    }
}

#[derive(Serialize)]
pub struct Report {
    pub sector_size: String,
    pub can_prove: Vec<Kind>,
    pub checks: Vec<Check>,
}
