//! Where requests wait, so that a waiting job takes no memory.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

pub struct Spool {
    dir: PathBuf,
    _lock: File,
}

impl Spool {
    /// Takes the data folder for this process, and clears what an earlier one left in it.
    pub fn open(data_dir: &Path) -> Result<Self> {
        let dir = data_dir.join("spool");
        let attempt = || -> Result<File> {
            fs::create_dir_all(&dir)?;
            let lock = File::open(data_dir)?;
            lock.try_lock().context("another proofd is using it")?;
            for entry in fs::read_dir(&dir)? {
                let path = entry?.path();
                if path.extension().is_some_and(|extension| extension == "request") {
                    fs::remove_file(path)?;
                }
            }
            Ok(lock)
        };
        let lock = attempt()
            .with_context(|| format!("cannot use the data folder {}", data_dir.display()))?;
        Ok(Self { dir, _lock: lock })
    }

    /// A file that is removed when it is dropped.
    pub fn create(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().suffix(".request").tempfile_in(&self.dir)
    }
}
