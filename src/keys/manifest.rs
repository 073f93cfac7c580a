//! The list of keys that upstream publishes: each file's CID and digest, by its name.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::Deserialize;
use storage_proofs_core::parameter_cache::{PARAMETERS_DATA, SRS_PARAMETERS_DATA};

use crate::filecoin::json;

#[derive(Deserialize)]
pub struct Listed {
    pub cid: String,
    pub digest: String,
}

pub struct Manifest(HashMap<String, Listed>);

impl Manifest {
    /// Reads and merges these manifest files. With none, returns the manifest of the network's keys.
    pub fn read(files: &[PathBuf]) -> Result<Self> {
        let mut manifest = Self(HashMap::new());
        for path in files {
            let name = format!("the manifest {}", path.display());
            manifest.add(&name, &fs::read(path).with_context(|| format!("cannot read {name}"))?)?;
        }
        if files.is_empty() {
            for text in [PARAMETERS_DATA, SRS_PARAMETERS_DATA] {
                manifest.add("upstream's manifest", text.as_bytes())?;
            }
        }
        Ok(manifest)
    }

    fn add(&mut self, name: &str, bytes: &[u8]) -> Result<()> {
        self.0.extend(json::value::<HashMap<_, _>>(name, bytes)?);
        Ok(())
    }

    pub fn get(&self, key: &Path) -> Option<&Listed> {
        self.0.get(key.file_name()?.to_str()?)
    }

    pub fn lists(&self, key: &Path, digest: &str) -> bool {
        self.get(key).is_some_and(|listed| listed.digest.eq_ignore_ascii_case(digest))
    }
}
