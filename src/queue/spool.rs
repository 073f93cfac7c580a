//! Where requests arrive and wait, so that a waiting job takes no memory.

use std::{
    ffi::OsStr,
    fs::{self, File},
    io::{self, Write},
    ops::Range,
    os::unix::fs::{DirBuilderExt, FileExt},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use bytesize::ByteSize;
use jiff::Timestamp;
use tempfile::{NamedTempFile, TempPath};
use tracing::warn;
use uuid::Uuid;

use crate::{
    health::{Disk, Fault},
    private,
};

/// Sealing leaves this much of the disk free for PoSt, or an eighth of a smaller disk.
const POST_BYTES: u64 = 1 << 30;
/// A disk with less than this free is full.
const LEAST_FREE_BYTES: u64 = 256 << 10;

/// What the store knows of the job of a request that is found in the spool at start-up.
pub enum Fate {
    Needed,
    Spent,
    /// The job is unknown. It may never have been accepted, or the database may have lost it.
    Doubtful,
}

/// The folder that holds requests. Its methods block, unless they are async.
#[derive(Clone)]
pub struct Spool {
    dir: Arc<Path>,
    disk: Arc<Disk>,
}

/// A body in the spool. The file is removed when this is dropped, unless a job has adopted it.
pub struct SpoolFile {
    /// `None` only while this is being dropped.
    file: Option<Arc<NamedTempFile>>,
    spool: Spool,
}

/// Moves a file of the data folder to where nothing reads or deletes it.
pub fn set_aside(data_dir: &Path, path: &Path) -> io::Result<()> {
    let dir = data_dir.join("orphans");
    private::create_dir_all(&dir)?;
    warn!("{} belongs to no stored job, and moves to {}", path.display(), dir.display());
    let name = path.file_name().unwrap_or_default().display();
    fs::rename(path, dir.join(format!("{}-{name}", Timestamp::now().as_second())))
}

impl Spool {
    pub fn new(data_dir: &Path, disk: Arc<Disk>) -> Self {
        Self { dir: data_dir.join("spool").into(), disk }
    }

    /// Removes the uploads that were cut off, and deals with each job's request as its `fate` says.
    pub fn tidy(&self, fate: impl Fn(Uuid) -> Result<Fate>) -> Result<()> {
        self.restore()?;
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            let name = path.file_name().and_then(OsStr::to_str);
            let Some(stem) = name.and_then(|name| name.strip_suffix(".request")) else { continue };
            match stem.parse().map_or(Ok(Fate::Spent), &fate)? {
                Fate::Needed => {}
                Fate::Spent => fs::remove_file(path)?,
                Fate::Doubtful => {
                    set_aside(self.dir.parent().expect("it is in the data folder"), &path)
                        .unwrap_or_else(|error| warn!("cannot move {}: {error}", path.display()))
                }
            }
        }
        Ok(())
    }

    /// Makes the spool folder, unless it exists.
    pub fn restore(&self) -> Result<()> {
        match fs::DirBuilder::new().mode(0o700).create(&self.dir) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            made => made.with_context(|| format!("cannot make {}", self.dir.display())),
        }
    }

    fn temporary_file(&self) -> Result<NamedTempFile> {
        self.restore()?;
        Ok(tempfile::Builder::new().suffix(".request").tempfile_in(&self.dir)?)
    }

    /// Creates an empty file in the spool, unless the disk has a fault.
    pub async fn create(&self) -> Result<SpoolFile, Fault> {
        if let Some(fault) = self.disk.fault() {
            return Err(fault);
        }
        let spool = self.clone();
        let create = move || Ok(SpoolFile { file: Some(spool.temporary_file()?.into()), spool });
        self.disk.call(0, create).await
    }

    /// The disk's free bytes and total bytes.
    fn room(&self) -> Result<[u64; 2]> {
        let disk = rustix::fs::statvfs(&*self.dir)?;
        Ok([disk.f_bavail, disk.f_blocks].map(|blocks| blocks * disk.f_frsize))
    }

    pub fn ensure_not_full(&self) -> Result<()> {
        ensure!(self.room()?[0] >= LEAST_FREE_BYTES, "its disk is full");
        Ok(())
    }

    /// Fails if writing `bytes` more would use the space that is kept for PoSt.
    pub fn ensure_room_for_post(&self, bytes: u64) -> Result<()> {
        let [free, all] = self.room()?;
        let kept = POST_BYTES.min(all / 8);
        ensure!(
            free >= kept + bytes,
            "its disk is nearly full, and the last {} are for PoSt",
            ByteSize(kept)
        );
        Ok(())
    }

    pub fn path(&self, id: Uuid) -> PathBuf {
        self.dir.join(format!("{id}.request"))
    }

    /// Stores a job's request durably, by renaming `spooled` if it is given, or else by writing
    /// `request`. The file is still removed when the returned path is dropped.
    pub fn keep(&self, id: Uuid, request: &[u8], spooled: Option<&SpoolFile>) -> Result<TempPath> {
        let write = || -> Result<_> {
            let mut file = self.temporary_file()?;
            file.write_all(request)?;
            Ok(Arc::new(file))
        };
        let file = spooled.map_or_else(write, |spooled| Ok(spooled.file()))?;
        fs::rename(file.path(), self.path(id))?;
        let kept = TempPath::try_from_path(self.path(id))?;
        // Sync the file and the folder in parallel, since on a busy disk each sync waits behind a key's
        // reads.
        thread::scope(|scope| {
            let sync_folder = || File::open(&self.dir)?.sync_all();
            let folder = thread::Builder::new().spawn_scoped(scope, sync_folder)?;
            file.as_file().sync_all().and(folder.join().expect("a sync does not panic"))
        })?;
        Ok(kept)
    }
}

impl Drop for SpoolFile {
    fn drop(&mut self) {
        self.spool.disk.discard(self.file.take());
    }
}

impl SpoolFile {
    fn file(&self) -> Arc<NamedTempFile> {
        self.file.clone().expect("only its drop takes it")
    }

    /// Appends `bytes` to the file. Only a PoSt's may use the disk's last free space.
    pub async fn append(&self, bytes: Bytes, is_post: bool) -> Result<(), Fault> {
        let (file, spool, count) = (self.file(), self.spool.clone(), bytes.len() as u64);
        let write = move || {
            if !is_post {
                spool.ensure_room_for_post(count)?;
            }
            Ok(file.as_file().write_all(&bytes)?)
        };
        self.spool.disk.call(count, write).await
    }

    pub async fn read(&self, range: Range<u64>) -> Result<Vec<u8>, Fault> {
        let (file, count) = (self.file(), range.end - range.start);
        let read = move || {
            let mut bytes = vec![0; count as usize];
            file.as_file().read_exact_at(&mut bytes, range.start)?;
            Ok(bytes)
        };
        self.spool.disk.call(count, read).await
    }
}
