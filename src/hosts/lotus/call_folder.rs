//! The calls whose results the miner has not taken yet.
//!
//! The miner waits for a call without limit and never repeats it, so a call must outlast the worker's
//! process. Each is one file, which holds its request and is named `METHOD_MINER_SECTOR_ID.json`.

use std::{
    fs::{self, File, TryLockError},
    io::{self, Write},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use super::call::{Call, SectorId, Task};

/// Ends the name of a file that is still being written.
const PARTIAL: &str = ".partial";

pub struct CallFolder {
    dir: PathBuf,
    /// The folder itself, locked.
    handle: File,
}

fn call_named(name: &str) -> Option<Call> {
    let parts: Vec<&str> = name.strip_suffix(".json")?.split('_').collect();
    let [method, miner, number, id] = parts[..] else { return None };
    let sector = SectorId { miner: miner.parse().ok()?, number: number.parse().ok()? };
    Some(Call { task: Task::of_method(method)?, sector, id: id.parse().ok()? })
}

impl CallFolder {
    pub fn open(data_dir: &Path) -> Result<Self> {
        let dir = data_dir.join("lotus-calls");
        let unusable = || format!("cannot keep calls in {}", dir.display());
        let handle =
            fs::create_dir_all(&dir).and_then(|()| File::open(&dir)).with_context(unusable)?;
        match handle.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another worker uses {}: give each its own --data-dir", dir.display())
            }
            locked => locked.with_context(unusable)?,
        }
        // A folder that takes no file would fail every call.
        tempfile::tempfile_in(&dir).with_context(unusable)?;
        Ok(Self { dir, handle })
    }

    /// The calls that an earlier process left. The files that it did not finish are removed.
    pub(super) fn recover(&self) -> io::Result<Vec<Call>> {
        let mut calls = Vec::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            match entry.file_name().to_string_lossy() {
                name if name.ends_with(PARTIAL) => fs::remove_file(entry.path())?,
                name => calls.extend(call_named(&name)),
            }
        }
        Ok(calls)
    }

    fn path(&self, Call { task, sector, id }: Call) -> PathBuf {
        self.dir.join(format!("{}_{}_{}_{id}.json", task.method(), sector.miner, sector.number))
    }

    /// Returns once the call is on the disk.
    pub(super) fn insert(&self, call: Call, request: &[u8]) -> io::Result<()> {
        let mut file = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(&self.dir)?;
        file.write_all(request)?;
        file.as_file().sync_all()?;
        file.persist(self.path(call))?;
        self.handle.sync_all()
    }

    pub(super) fn request(&self, call: Call) -> io::Result<Vec<u8>> {
        fs::read(self.path(call))
    }

    /// If this fails, the next start delivers the result again, which the miner ignores.
    pub(super) fn remove(&self, call: Call) {
        let _ = fs::remove_file(self.path(call));
    }
}
