//! The data folder: opening it, however late its disk allows that, and finding its faults.

use std::{
    ffi::OsString,
    fs::{self, File, TryLockError},
    io::ErrorKind,
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Error, Result, bail};
use parking_lot::Mutex;
use rustix::fs::Access;
use tracing::warn;

use super::{
    Unsuitable,
    sqlite::{self, Sqlite},
};
use crate::{
    private,
    queue::spool::{Fate, Spool},
};

/// What a service or a Lotus worker keeps in a data folder.
const OWN_ENTRIES: [&str; 11] = [
    sqlite::FILE_NAME,
    "jobs.sqlite-wal",
    "jobs.sqlite-shm",
    "spool",
    "orphans",
    "reserve",
    "probe",
    "matrices",
    "digests",
    "methods",
    "lotus-calls",
];

/// The data folder, once this process has locked it.
struct Taken {
    lock: File,
    /// `None` in a fleet.
    sqlite: Option<Arc<Sqlite>>,
}

/// The data folder. Its methods block, except for [`Self::sqlite`].
pub struct DataFolder {
    dir: PathBuf,
    spool: Spool,
    holds_jobs: bool,
    taken: Mutex<Option<Arc<Taken>>>,
    /// Held while the folder is being locked and opened.
    taking: Mutex<()>,
}

/// Marks an error as [`Unsuitable`] if it comes from the set-up, and not from a failing disk.
fn of_set_up(error: std::io::Error) -> Error {
    match error.kind() {
        ErrorKind::PermissionDenied | ErrorKind::NotADirectory | ErrorKind::AlreadyExists => {
            Unsuitable(error.to_string()).into()
        }
        _ => error.into(),
    }
}

pub fn identity(file: fs::Metadata) -> (u64, u64) {
    (file.dev(), file.ino())
}

impl DataFolder {
    pub fn new(dir: &Path, spool: Spool, holds_jobs: bool) -> Self {
        Self {
            dir: dir.into(),
            spool,
            holds_jobs,
            taken: Mutex::default(),
            taking: Mutex::default(),
        }
    }

    /// A single service's jobs, once the folder has been opened.
    pub fn sqlite(&self) -> Option<Arc<Sqlite>> {
        self.taken.lock().as_ref()?.sqlite.clone()
    }

    /// Closes the service's own entries to other users. The folder itself stays as it is if it holds
    /// anything else, such as keys or a socket, which others may need.
    fn make_private(&self) -> Result<()> {
        for path in OWN_ENTRIES.map(|name| self.dir.join(name)) {
            if let Err(error) = private::restrict(&path) {
                warn!(
                    "other users can read {}, whose mode cannot be changed: {error}",
                    path.display()
                );
            }
        }
        let is_own =
            |name: OsString| name == "lost+found" || OWN_ENTRIES.iter().any(|own| name == *own);
        if fs::read_dir(&self.dir)?.all(|entry| entry.is_ok_and(|entry| is_own(entry.file_name())))
        {
            // This fails on a volume that belongs to root, and the entries are private anyway.
            let _ = private::restrict(&self.dir);
        }
        Ok(())
    }

    fn take(&self) -> Result<Taken> {
        private::create_dir_all(&self.dir).map_err(of_set_up)?;
        let writable = rustix::fs::access(&self.dir, Access::WRITE_OK);
        let lock =
            writable.map_err(Into::into).and_then(|()| File::open(&self.dir)).map_err(of_set_up)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(Unsuitable("another proofd is using it".into())),
            locked => locked?,
        }
        self.make_private()?;
        if self.holds_jobs {
            let sqlite = Sqlite::open(&self.dir, self.spool.clone())?;
            self.spool.tidy(|id| sqlite.fate(id))?;
            return Ok(Taken { lock, sqlite: Some(sqlite.into()) });
        }
        if self.dir.join(sqlite::FILE_NAME).try_exists()? {
            let counts = Sqlite::open(&self.dir, self.spool.clone())?.census();
            if let left @ 1.. = counts.iter().map(|count| count.queued).sum::<usize>() {
                bail!(Unsuitable(format!(
                    "{left} of its own jobs have not ended: serve without --database-url until they have, or choose another --data-dir"
                )));
            }
        }
        // A replica's spool has only uploads.
        self.spool.tidy(|_| Ok(Fate::Spent))?;
        Ok(Taken { lock, sqlite: None })
    }

    /// Whether a different folder is now at the path and should replace this one, as when a disk is
    /// mounted late or again. A bare mount point has no jobs, so it replaces nothing.
    fn is_superseded(&self, taken: &Taken) -> bool {
        let (own, found) = (taken.lock.metadata().ok(), fs::metadata(&self.dir).ok());
        own.map(identity) != found.map(identity)
            && (!self.holds_jobs || self.dir.join(sqlite::FILE_NAME).exists())
    }

    /// Locks and opens the folder for this process, unless it is open already.
    pub fn open(&self) -> Result<()> {
        let _taking = self.taking.lock();
        let earlier = self.taken.lock().clone();
        if earlier.as_ref().is_none_or(|taken| self.is_superseded(taken)) {
            let taken = self.take().with_context(|| self.dir.display().to_string())?;
            if let Some(earlier) = earlier {
                warn!("{} is another folder now, and is opened anew", self.dir.display());
                if let (Some(new), Some(old)) = (&taken.sqlite, &earlier.sqlite) {
                    new.adopt(old, &earlier.lock)?;
                }
            }
            let replaced = self.taken.lock().replace(taken.into());
            replaced
                .and_then(|replaced| replaced.sqlite.clone())
                .inspect(|sqlite| sqlite.abandon());
        }
        Ok(())
    }

    /// Fails unless the folder is open, has room, and takes a write that reaches its disk.
    pub fn probe(&self) -> Result<()> {
        self.open()?;
        if let Some(sqlite) = self.sqlite() {
            sqlite.check()?;
            sqlite.ensure_indexes();
        }
        self.spool.restore()?;
        self.spool.ensure_not_full()?;
        let path = self.dir.join("probe");
        let write = || {
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            file.write_all_at(&rand::random::<[u8; 32]>(), 0).and_then(|()| file.sync_data())
        };
        write().with_context(|| format!("cannot write {}", path.display()))
    }
}
