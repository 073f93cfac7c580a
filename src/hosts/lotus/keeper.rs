//! Keeps the call folder a copy of the open calls, and resumes those that an earlier process left.
//!
//! Only the keeper's thread touches the disk, and nothing waits for it beyond [`DISK_TIME`]. So while
//! the disk is full, read-only, gone or hung, calls go on from memory, and they are written once it is mended.

use std::{
    fs, io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, atomic::Ordering, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use tracing::{info, warn};

use super::{
    Scheduler, Worker,
    call_folder::{CallFolder, InUse},
    open_calls::{Differences, Storage},
};
use crate::hosts::retries::Complaint;

/// How long anything waits for the disk.
pub const DISK_TIME: Duration = Duration::from_secs(5);
/// How often the folder is compared with the open calls while no call changes.
const LOOK_PERIOD: Duration = Duration::from_secs(1);

struct Keeper {
    worker: Arc<Worker>,
    dir: PathBuf,
    folder: Option<CallFolder>,
    /// The device and inode of the data folder that last held the call folder.
    home: Option<(u64, u64)>,
}

impl Worker {
    /// Starts the keeper. Of the folder's faults, only another worker's use of it is an error.
    ///
    /// With sealing off, no folder is made, and the calls in one that is there are still finished.
    pub fn keep_calls(self: &Arc<Self>, data_dir: &Path) -> Result<()> {
        let dir = self.settings.call_folder(data_dir);
        let is_sealing = self.settings.schedulers.contains(&Scheduler::Sealing);
        let (worker, (tell, opened)) = (self.clone(), mpsc::channel());
        thread::Builder::new().name("keeper".into()).spawn(move || {
            if !is_sealing && !dir.exists() {
                return drop(tell.send(None));
            }
            let (folder, error) = match CallFolder::open(&dir) {
                Ok(folder) => (Some(folder), None),
                Err(error) => (None, Some(error)),
            };
            let _ = tell.send(error);
            let home = folder.as_ref().and_then(|_| home_of(&dir));
            Keeper { worker, dir, folder, home }.run()
        })?;
        match opened.recv_timeout(DISK_TIME) {
            Ok(Some(error)) if error.is::<InUse>() => return Err(error),
            Ok(_) => {}
            Err(_) => warn!("{} does not answer, so stored calls wait for it", data_dir.display()),
        }
        Ok(())
    }
}

impl Keeper {
    fn run(mut self) {
        let mut complaint = Complaint::default();
        loop {
            match self.update().with_context(|| format!("in {}", self.dir.display())) {
                Ok(()) if complaint.clear() => info!("the call folder is up to date again"),
                Ok(()) => {}
                Err(cause) => complaint.raise("the call folder cannot be kept up to date", cause),
            }
            self.worker.calls.await_change(LOOK_PERIOD);
        }
    }

    /// Brings the folder and the open calls into step as far as it can, and returns the first error.
    fn update(&mut self) -> Result<()> {
        let Self { worker, dir, folder, home } = self;
        let calls = &worker.calls;
        let listed = reopened(folder, home, dir).and_then(|folder| Ok((folder, folder.list()?)));
        let (folder, files) = listed.inspect_err(|_| calls.set_all_in_memory())?;
        let Differences { closed, unknown, unwritten } = calls.compare(&files);

        // Removing comes first, since it may make the room for writing.
        let removed = try_all(closed, |call| folder.remove(call));
        let written = try_all(unwritten, |(call, request)| {
            let written = folder.write(call, &request);
            let storage = if written.is_ok() { Storage::Stored } else { Storage::InMemory };
            calls.set_storage(call, storage);
            written
        });
        let read = try_all(unknown, |call| folder.read(call).map(|json| worker.resume(call, json)));
        worker.knows_stored_calls.store(read.is_ok(), Ordering::Release);
        written.context("cannot write a call")?;
        read.context("cannot read a call")?;
        removed.context("cannot remove a call")
    }
}

fn home_of(dir: &Path) -> Option<(u64, u64)> {
    fs::metadata(dir.parent()?).ok().map(|home| (home.dev(), home.ino()))
}

/// Returns the call folder that is at `dir` now, opening it again if need be. None is made in another
/// data folder than before, since that may be a bare mount point, and the disk's return would hide the
/// calls in it.
fn reopened<'a>(
    held: &'a mut Option<CallFolder>,
    home: &mut Option<(u64, u64)>,
    dir: &Path,
) -> Result<&'a CallFolder> {
    if let Some(folder) = held.take().filter(CallFolder::is_in_place) {
        return Ok(held.insert(folder));
    }
    ensure!(
        home.is_none() || *home == home_of(dir) || dir.is_dir(),
        "the data folder has gone: mount its disk again, or make this folder"
    );
    let folder = held.insert(CallFolder::open(dir)?);
    *home = home_of(dir);
    Ok(folder)
}

/// Runs `work` on every item, even after an error, and returns the first error.
fn try_all<T>(items: Vec<T>, work: impl FnMut(T) -> io::Result<()>) -> io::Result<()> {
    let results: Vec<_> = items.into_iter().map(work).collect();
    results.into_iter().collect()
}
