//! For tests: the answers that workers of this build have given, kept in a folder.
//!
//! A task's answer depends only on its key and its witnesses, and most tests prove the same few
//! samples. Witnesses, blinding and verifying stay real, and a new build computes every answer afresh.

use std::{
    collections::HashMap,
    env,
    fs::{self, File},
    io,
    os::unix::fs::{FileExt, MetadataExt},
    path::PathBuf,
};

use anyhow::Result;
use blake2b_simd::blake2bp;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use super::{Answer, Step};
use crate::{
    groth16::{LaneInput, Lap},
    keys::KeyId,
};

pub struct Remembered {
    dir: PathBuf,
    /// For each loaded key, a hash that has taken in the build, the key's files and its layout.
    keys: Mutex<HashMap<KeyId, blake2bp::State>>,
}

impl Remembered {
    /// `None` unless `PROOFD_TEST_ANSWERS` names a folder.
    pub fn from_environment() -> Option<Self> {
        Some(Self { dir: env::var_os("PROOFD_TEST_ANSWERS")?.into(), keys: Mutex::default() })
    }

    /// Hashes what a newly loaded key's answers depend on. `layout` describes the device, and how the
    /// key is laid out on it.
    pub fn note_load(&self, key: KeyId, files: &[PathBuf], layout: &str) -> Result<()> {
        let (program, mut hash) = (fs::metadata("/proc/self/exe")?, blake2bp::State::new());
        hash.update(format!("{} {} {layout}", program.mtime(), program.mtime_nsec()).as_bytes());
        for path in files {
            io::copy(&mut File::open(path)?, &mut hash)?;
        }
        self.keys.lock().insert(key, hash);
        Ok(())
    }

    /// Returns a task's remembered answer, which has no laps, or else computes the answer and remembers it.
    pub fn answer(
        &self,
        (step, key, task): (Step, KeyId, &LaneInput),
        compute: impl FnOnce() -> Result<(Answer, Vec<Lap>)>,
    ) -> Result<(Answer, Vec<Lap>)> {
        let mut hash = self.keys.lock()[&key].clone();
        for (_, witness) in task.own {
            let mut bytes = vec![0; witness.file.metadata()?.len() as usize];
            witness.file.read_exact_at(&mut bytes, 0)?;
            hash.update(&bincode::serialize(&(step, witness.shape))?).update(&bytes);
        }
        let path = self.dir.join(hash.finalize().to_hex().as_str());
        if let Ok(bytes) = fs::read(&path) {
            return Ok((bincode::deserialize(&bytes)?, Vec::new()));
        }
        let (answer, laps) = compute()?;
        // A failed write is ignored, since a test may have limited the size of files.
        let _ = (|| -> Result<()> {
            fs::create_dir_all(&self.dir)?;
            let partial = NamedTempFile::new_in(&self.dir)?;
            bincode::serialize_into(&partial, &answer)?;
            Ok(partial.into_temp_path().persist(path)?)
        })();
        Ok((answer, laps))
    }
}
