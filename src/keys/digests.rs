//! Digests of key files, remembered for as long as a file is unchanged.
//!
//! A record is one line: `HEADER`, whose number is the format's version; the file's inode, size and
//! time of change; and its digest. A record whose header or file identity does not match is made again.
//!
//! A service keeps records in its data folder. `params` keeps them beside the keys, where a service
//! looks first, or in its `--digest-dir`.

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

/// The subfolder of a key folder where proofd keeps its own files.
pub const OWN_FOLDER: &str = ".proofd";

/// A file's digest, in the form that upstream's manifest gives.
pub fn digest(bytes: impl io::Read) -> io::Result<String> {
    let mut state = blake2b_simd::State::new();
    io::copy(&mut BufReader::with_capacity(1 << 20, bytes), &mut state)?;
    Ok(state.finalize().to_hex()[..DIGITS].into())
}

/// The metadata that changes when a file is written or replaced.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct FileIdentity {
    inode: u64,
    size: u64,
    /// The file's ctime, in seconds and nanoseconds.
    changed: (i64, i64),
}

impl From<Metadata> for FileIdentity {
    fn from(file: Metadata) -> Self {
        Self { inode: file.ino(), size: file.len(), changed: (file.ctime(), file.ctime_nsec()) }
    }
}

/// The path of a file's digest record, and the prefix that the record must have to match the file as it
/// is now.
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

    fn read(&self) -> Option<String> {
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

/// The digest records of key files: those beside the keys, and those in `dir`, if there is one.
pub struct Digests {
    dir: Option<PathBuf>,
    /// Keeps two threads of a service from hashing one file.
    hashing: Mutex<()>,
}

impl Digests {
    pub fn new(dir: Option<PathBuf>) -> Self {
        Self { dir, hashing: Mutex::default() }
    }

    /// Where a new digest is to be written: in the folder of records, or else beside the key.
    pub fn record(&self, path: &Path, file: &File) -> io::Result<Record> {
        self.dir
            .as_ref()
            .map_or_else(|| Record::beside(path, file), |dir| Record::new(dir, path, file))
    }

    pub fn remembered(&self, path: &Path, file: &File) -> io::Result<Option<String>> {
        Ok(Record::beside(path, file)?.read().or(self.record(path, file)?.read()))
    }

    /// Returns a file's remembered digest, or else hashes the file. Writes nothing beside the keys.
    pub fn of(&self, path: &Path) -> io::Result<String> {
        let file = File::open(path)?;
        if let Some(found) = self.remembered(path, &file)? {
            return Ok(found);
        }
        let (_hashing, record) = (self.hashing.lock(), self.record(path, &file)?);
        if let Some(found) = record.read() {
            return Ok(found);
        }
        let found = digest(file)?;
        if self.dir.is_some() {
            record.write(&found);
        }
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
