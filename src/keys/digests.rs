//! Digests of key files, remembered for as long as a file is unchanged.
//!
//! A record is one line: `HEADER`, whose number is the format's version; the file's inode, size and
//! time of change; and its digest. One that differs in any but the last is made again.
//!
//! A service keeps records in its data folder. `params` keeps them beside the keys, where a service
//! looks first.

use std::{
    fs::{self, File, Metadata},
    io::{self, BufReader},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use parking_lot::Mutex;
use tracing::warn;

const HEADER: &str = "proofd digest 1";
const DIGITS: usize = 32;

/// Within a folder of keys, the folder of all that is proofd's own.
pub const OWN_FOLDER: &str = ".proofd";

/// A file's digest, in the form that upstream's manifest gives.
pub fn digest(bytes: impl io::Read) -> io::Result<String> {
    let mut state = blake2b_simd::State::new();
    io::copy(&mut BufReader::with_capacity(1 << 20, bytes), &mut state)?;
    Ok(state.finalize().to_hex()[..DIGITS].into())
}

/// What changes when a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileIdentity {
    inode: u64,
    size: u64,
    /// In seconds and nanoseconds.
    changed: (i64, i64),
}

impl From<Metadata> for FileIdentity {
    fn from(file: Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// The place of a file's record, and what the record must start with while the file is as it is now.
pub struct Record {
    path: PathBuf,
    identity: String,
}

impl Record {
    fn new(dir: &Path, key: &Path, file: &File) -> io::Result<Self> {
        let FileIdentity { inode, size, changed: (seconds, nanoseconds) } = file.metadata()?.into();
        Ok(Self {
            path: dir.join(key.file_name().unwrap_or_default()).with_extension("digest"),
            identity: format!("{HEADER} {inode} {size} {seconds}.{nanoseconds} "),
        })
    }

    pub fn beside(key: &Path, file: &File) -> io::Result<Self> {
        Self::new(&key.with_file_name(OWN_FOLDER), key, file)
    }

    pub fn read(&self) -> Option<String> {
        let line = fs::read_to_string(&self.path).ok()?;
        line.strip_prefix(&self.identity).filter(|found| found.len() == DIGITS).map(Into::into)
    }

    pub fn write(&self, digest: &str) {
        let made = fs::create_dir_all(self.path.parent().expect("it is in a folder"));
        if let Err(error) =
            made.and_then(|()| fs::write(&self.path, self.identity.clone() + digest))
        {
            warn!("cannot write {}: {error}", self.path.display());
        }
    }
}

/// A service's folder of records, if there is one. Its lock keeps two threads from hashing one file.
pub struct Digests(Mutex<Option<PathBuf>>);

impl Digests {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self(dir.into())
    }

    /// A file's digest: a remembered one, or else a new one.
    pub fn of(&self, path: &Path) -> io::Result<String> {
        let file = File::open(path)?;
        if let Some(found) = Record::beside(path, &file)?.read() {
            return Ok(found);
        }
        let dir = self.0.lock();
        let record = dir.as_ref().map(|dir| Record::new(dir, path, &file)).transpose()?;
        if let Some(found) = record.as_ref().and_then(Record::read) {
            return Ok(found);
        }
        let found = digest(file)?;
        record.inspect(|record| record.write(&found));
        Ok(found)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_digest_is_remembered_until_its_file_changes() {
        // The start of RFC 7693's BLAKE2b-512 of "abc".
        const ABC: &str = "ba80a53f981c4d0d6a2797b69f12f6e9";
        let dir = tempfile::tempdir().unwrap();
        let (key, record) = (dir.path().join("a.params"), dir.path().join("records/a.digest"));
        let found = || Digests::new(Some(dir.path().join("records"))).of(&key).unwrap();
        fs::write(&key, "abc").unwrap();
        assert_eq!(found(), ABC);

        let written = fs::read_to_string(&record).unwrap();
        fs::write(&record, written.replace(ABC, &"0".repeat(32))).unwrap();
        assert_eq!(found(), "0".repeat(32));
        fs::write(&record, &written[..written.len() - 1]).unwrap();
        assert_eq!(found(), ABC);

        Record::beside(&key, &File::open(&key).unwrap()).unwrap().write(&"1".repeat(32));
        assert_eq!(found(), "1".repeat(32));

        fs::write(&key, "abcd").unwrap();
        assert_eq!(found(), digest(&b"abcd"[..]).unwrap());
    }
}
