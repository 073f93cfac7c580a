//! Where requests wait, so that a waiting job takes no memory.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use jiff::Timestamp;
use tempfile::{NamedTempFile, TempPath};
use tracing::warn;
use uuid::Uuid;

/// Sealing leaves this much of the disk free for PoSt, or an eighth of a smaller disk.
const POST_BYTES: u64 = 1 << 30;

/// What the store knows of a request that is in the spool at the start.
pub enum Fate {
    Needed,
    Spent,
    /// Its job is unknown. It may never have been accepted, or the database may have lost it.
    Doubtful,
}

#[derive(Clone)]
pub struct Spool(PathBuf);

/// Moves a file of the data folder to where nothing reads or deletes it.
pub fn set_aside(data_dir: &Path, path: &Path) -> io::Result<()> {
    let dir = data_dir.join("orphans");
    fs::create_dir_all(&dir)?;
    warn!("{} belongs to no stored job, and moves to {}", path.display(), dir.display());
    let name = path.file_name().unwrap_or_default().display();
    fs::rename(path, dir.join(format!("{}-{name}", Timestamp::now().as_second())))
}

impl Spool {
    /// Removes the uploads that were cut off, and deals with each job's request as its `fate` says.
    pub fn open(data_dir: &Path, fate: impl Fn(Uuid) -> Result<Fate>) -> Result<Self> {
        let spool = Self(data_dir.join("spool"));
        fs::create_dir_all(&spool.0)?;
        for entry in fs::read_dir(&spool.0)? {
            let path = entry?.path();
            let name = path.file_name().and_then(OsStr::to_str);
            let Some(stem) = name.and_then(|name| name.strip_suffix(".request")) else { continue };
            match stem.parse().map_or(Ok(Fate::Spent), &fate)? {
                Fate::Needed => {}
                Fate::Spent => fs::remove_file(path)?,
                Fate::Doubtful => set_aside(data_dir, &path)
                    .unwrap_or_else(|error| warn!("cannot move {}: {error}", path.display())),
            }
        }
        Ok(spool)
    }

    /// A file that is removed when it is dropped.
    pub fn create(&self) -> io::Result<NamedTempFile> {
        self.restore()?;
        tempfile::Builder::new().suffix(".request").tempfile_in(&self.0)
    }

    /// Makes the folder again, if it has been deleted.
    pub fn restore(&self) -> io::Result<()> {
        fs::create_dir_all(&self.0)
    }

    /// Fails if the disk's last room is all that is left.
    pub fn ensure_room_for_post(&self) -> Result<()> {
        let disk = rustix::fs::statvfs(&self.0)?;
        let [free, all] = [disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize);
        let kept = POST_BYTES.min(all / 8);
        ensure!(
            free >= kept,
            "its disk is nearly full, and the last {} are for PoSt",
            ByteSize(kept)
        );
        Ok(())
    }

    pub fn path(&self, id: Uuid) -> PathBuf {
        self.0.join(format!("{id}.request"))
    }

    /// Deletes a job's request. If that fails, the next start deletes it.
    pub async fn discard(&self, id: Uuid) {
        let _ = tokio::fs::remove_file(self.path(id)).await;
    }

    /// Makes an upload a job's durable request. It is still removed when it is dropped.
    pub fn adopt(&self, upload: TempPath, id: Uuid) -> io::Result<TempPath> {
        upload.persist(self.path(id))?;
        let request = TempPath::try_from_path(self.path(id))?;
        let sync = |path: &Path| File::open(path)?.sync_all();
        // Side by side, since on a busy disk each sync waits behind the reads of a key.
        thread::scope(|scope| {
            let folder = thread::Builder::new().spawn_scoped(scope, || sync(&self.0))?;
            sync(&request).and(folder.join().expect("a sync does not panic"))
        })?;
        Ok(request)
    }
}
