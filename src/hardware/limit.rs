//! An entry of `--gpu-memory-limit`.

use std::{fmt, str::FromStr};

use anyhow::Result;

use crate::values;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Limit {
    /// All of the GPU's free memory, less the headroom for other programs.
    Auto,
    All,
    Bytes(u64),
}

impl Limit {
    pub fn bytes(self) -> u64 {
        match self {
            Self::Auto | Self::All => u64::MAX,
            Self::Bytes(bytes) => bytes,
        }
    }
}

impl FromStr for Limit {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        Ok(match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Self::Auto,
            "all" => Self::All,
            _ => Self::Bytes(values::size(text)?.0),
        })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::All => f.write_str("all"),
            Self::Bytes(bytes) => write!(f, "{bytes}B"),
        }
    }
}
