//! What the doctor has found, for people and for programs.

use anyhow::Result;
use serde::Serialize;

use crate::{cli::output, filecoin::Kind};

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

    /// The same finding, as one that needs `fix`.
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

impl Report {
    pub fn print(&self) -> Result<()> {
        let mut rows = Vec::new();
        for Check { name, status, detail, fix } in &self.checks {
            rows.push([output::name(status), name.clone(), detail.clone()]);
            rows.extend(
                fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]),
            );
        }
        output::table(&rows)?;
        let kinds: Vec<_> = self.can_prove.iter().map(Kind::to_string).collect();
        let kinds = if kinds.is_empty() { "nothing".into() } else { kinds.join(", ") };
        output::line(format_args!("\nAt {}, this machine can prove: {kinds}", self.sector_size))
    }
}
