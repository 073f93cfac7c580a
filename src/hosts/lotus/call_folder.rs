//! The open calls on the disk. Every function may block for as long as the disk hangs.
//!
//! The miner waits for a call without limit and never repeats it, so a call must outlast the worker's
//! process. Each is one file, which holds its request and is named `METHOD_MINER_SECTOR_ID.json`.

use std::{
    collections::HashSet,
    fs::{self, File, TryLockError},
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use tracing::warn;

use super::call::{Call, SealingTask, SectorId};
use crate::private;

/// Ends the name of a file that is still being written.
const PARTIAL: &str = ".partial";

pub struct CallFolder {
    dir: PathBuf,
    /// The folder, held open and locked.
    handle: File,
}

#[derive(Debug, thiserror::Error)]
#[error("another worker uses {}: give each its own --data-dir", .0.display())]
pub struct InUse(PathBuf);

fn call_named(name: &str) -> Option<Call> {
    let parts: Vec<&str> = name.strip_suffix(".json")?.split('_').collect();
    let [method, miner, number, id] = parts[..] else { return None };
    let sector = SectorId { miner: miner.parse().ok()?, number: number.parse().ok()? };
    Some(Call { task: SealingTask::of_method(method)?, sector, id: id.parse().ok()? })
}

impl CallFolder {
    /// Opens and locks the folder, making it if need be. The error is [`InUse`] if another process has
    /// it open.
    pub fn open(dir: &Path) -> anyhow::Result<Self> {
        private::create_dir_all(dir)?;
        if let Err(error) = private::restrict(dir) {
            warn!("other users can list {}, whose mode cannot be changed: {error}", dir.display());
        }
        let handle = File::open(dir)?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { dir: dir.into(), handle }),
            Err(TryLockError::WouldBlock) => Err(InUse(dir.into()).into()),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    /// Whether `dir` still leads to the folder that was opened. It does not after a removal, a mount or
    /// an unmount.
    pub fn is_in_place(&self) -> bool {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        let (here, held) = (fs::metadata(&self.dir), self.handle.metadata());
        here.is_ok_and(|here| held.is_ok_and(|held| identity(here) == identity(held)))
    }

    /// Lists the stored calls, and removes any file whose writing was cut off, if the disk allows that.
    pub fn list(&self) -> io::Result<HashSet<Call>> {
        let mut calls = HashSet::new();
        for entry in fs::read_dir(&self.dir)? {
            let entry = entry?;
            match entry.file_name().to_string_lossy() {
                name if name.ends_with(PARTIAL) => _ = fs::remove_file(entry.path()),
                name => calls.extend(call_named(&name)),
            }
        }
        Ok(calls)
    }

    fn path(&self, Call { task, sector, id }: Call) -> PathBuf {
        self.dir.join(format!("{}_{}_{}_{id}.json", task.method(), sector.miner, sector.number))
    }

    /// Returns once the call is on the disk.
    pub fn write(&self, call: Call, request: &[u8]) -> io::Result<()> {
        let partial = self.dir.join(format!("call{PARTIAL}"));
        let mut options = File::options();
        let mut file =
            options.write(true).create(true).truncate(true).mode(0o600).open(&partial)?;
        let written = file.write_all(request).and_then(|()| file.sync_all());
        let renamed = written.and_then(|()| fs::rename(&partial, self.path(call)));
        renamed.inspect_err(|_| _ = fs::remove_file(&partial))?;
        self.handle.sync_all()
    }

    pub fn read(&self, call: Call) -> io::Result<Vec<u8>> {
        fs::read(self.path(call))
    }

    pub fn remove(&self, call: Call) -> io::Result<()> {
        fs::remove_file(self.path(call))
    }
}
