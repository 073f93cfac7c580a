//! The files that upstream's verifier reads.
//!
//! It takes an exclusive `flock` on a file that it has opened only to read, which NFS refuses. So a
//! service has it read copies, in a folder of the service's own. It keeps what it has read until the
//! process ends.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{Hash, blake2b};
use parking_lot::Mutex;
use storage_proofs_core::parameter_cache::parameter_cache_dir;
use tempfile::NamedTempFile;

use crate::filecoin::Circuit;

pub struct VerifierFiles {
    /// The folder that upstream reads, unless that is the folder of keys.
    copies: Option<PathBuf>,
    /// The originals that this process has copied.
    copied: Mutex<HashSet<PathBuf>>,
    /// The digest of each verifying key that the verifier has been given.
    given: Mutex<HashMap<Circuit, Hash>>,
}

impl VerifierFiles {
    pub fn new(keys: &Path) -> Self {
        let copies = Some(parameter_cache_dir()).filter(|dir| dir != keys);
        Self { copies, copied: Mutex::default(), given: Mutex::default() }
    }

    /// Puts a file of the key folder where the verifier reads it.
    pub fn provide(&self, original: &Path) -> Result<()> {
        let Some(dir) = &self.copies else { return Ok(()) };
        let copy = dir.join(original.file_name().context("a key has a name")?);
        if self.copied.lock().contains(original) && copy.exists() {
            return Ok(());
        }
        let write = || -> io::Result<()> {
            // A copy from an earlier start spares a full disk. The key for aggregation is too large to compare.
            let is_small = original.extension().is_some_and(|extension| extension == "vk");
            if is_small && fs::read(&copy).ok() == Some(fs::read(original)?) {
                return Ok(());
            }
            fs::create_dir_all(dir)?;
            let mut partial = NamedTempFile::new_in(dir)?;
            io::copy(&mut File::open(original)?, &mut partial)?;
            Ok(partial.into_temp_path().persist(&copy)?)
        };
        write().with_context(|| format!("cannot copy a key to {}", copy.display()))?;
        self.copied.lock().insert(original.into());
        Ok(())
    }

    /// Fails if the verifier may hold another verifying key for the circuit.
    pub fn ensure_current(&self, circuit: Circuit, verifying_key: &[u8]) -> Result<()> {
        let digest = blake2b(verifying_key);
        ensure!(
            *self.given.lock().entry(circuit).or_insert(digest) == digest,
            "the {circuit} key is now from another setup, and upstream's verifier keeps the first until a restart"
        );
        Ok(())
    }
}
