//! Why a request cannot be proved.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Failed jobs are stored with these names.
#[derive(Clone, Debug, thiserror::Error, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Invalid {
    /// It cannot be read.
    #[error("{0}")]
    Malformed(String),
    /// It can be read, but its parts disagree, or what it claims is false.
    #[error("{0}")]
    Inconsistent(String),
    /// The same, for these sectors of a PoSt alone: the caller can skip them and try again.
    #[error("{detail}")]
    BadSectors { sectors: Vec<u64>, detail: String },
}

/// One defect of a vanilla proof.
#[derive(Clone, Debug)]
pub struct Defect {
    /// For a PoSt, whose vanilla proof it is in.
    pub sector: Option<u64>,
    pub detail: String,
}

impl Defect {
    /// A fault with this detail, unless `holds`.
    pub fn unless(holds: bool, detail: impl FnOnce() -> String) -> Result<(), Self> {
        if holds { Ok(()) } else { Err(Self { sector: None, detail: detail() }) }
    }
}

impl From<Defect> for Invalid {
    fn from(fault: Defect) -> Self {
        Self::Inconsistent(fault.detail)
    }
}

impl Invalid {
    /// Names every sector at fault, and explains the first few. `None` if there is no fault.
    pub(super) fn from_faults(faults: Vec<Defect>) -> Option<Self> {
        const EXPLAINED: usize = 3;
        let by_sector: BTreeMap<u64, &str> =
            faults.iter().rev().filter_map(|fault| Some((fault.sector?, &*fault.detail))).collect();
        if by_sector.is_empty() {
            return faults.into_iter().next().map(Self::from);
        }
        let sectors: Vec<u64> = by_sector.keys().copied().collect();
        let causes =
            by_sector.iter().take(EXPLAINED).map(|(sector, why)| format!("sector {sector}: {why}"));
        let causes = causes.collect::<Vec<_>>().join("; ");
        Some(Self::BadSectors {
            detail: format!("the vanilla proofs of sectors {sectors:?} are invalid ({causes})"),
            sectors,
        })
    }
}
