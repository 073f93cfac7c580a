//! Disk space that is reserved for storing jobs' ends. Storing an end frees a request, so the queue
//! drains even when the disk is full.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use rand::RngCore;

/// The reserve's size: enough for a checkpoint of SQLite's log, which then frees the log's own space.
const BYTES: usize = 4 << 20;

/// A filler file, which is emptied when its space is needed.
pub struct Reserve(Mutex<PathBuf>);

impl Reserve {
    pub fn new(data_dir: &Path) -> Self {
        Self(data_dir.join("reserve").into())
    }

    pub fn release(&self) {
        let _ = File::create(&*self.0.lock());
    }

    /// Fills the reserve file, unless it is full already. While this fails, the disk is too full for a
    /// new job.
    pub fn restore(&self) -> io::Result<()> {
        let path = &*self.0.lock();
        if fs::metadata(path).is_ok_and(|file| file.len() == BYTES as u64) {
            return Ok(());
        }
        // Not zeros, which a file system that compresses would not store.
        let (mut file, mut bytes) = (File::create(path)?, vec![0; BYTES]);
        rand::thread_rng().fill_bytes(&mut bytes);
        file.write_all(&bytes).inspect_err(|_| drop(file.set_len(0)))
    }
}
