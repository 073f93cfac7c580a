//! Where requests wait, so that a waiting job takes no memory.

use std::{
    collections::HashSet,
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    thread,
};

use tempfile::{NamedTempFile, TempPath};
use uuid::Uuid;

#[derive(Clone)]
pub struct Spool(PathBuf);

impl Spool {
    /// Removes the requests that belong to none of `jobs`: uploads that were cut off, and those of
    /// jobs that had just ended.
    pub fn open(data_dir: &Path, jobs: impl Iterator<Item = Uuid>) -> io::Result<Self> {
        let spool = Self(data_dir.join("spool"));
        let needed: HashSet<PathBuf> = jobs.map(|id| spool.path(id)).collect();
        fs::create_dir_all(&spool.0)?;
        for entry in fs::read_dir(&spool.0)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "request")
                && !needed.contains(&path)
            {
                fs::remove_file(path)?;
            }
        }
        Ok(spool)
    }

    /// A file that is removed when it is dropped.
    pub fn create(&self) -> io::Result<NamedTempFile> {
        tempfile::Builder::new().suffix(".request").tempfile_in(&self.0)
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
