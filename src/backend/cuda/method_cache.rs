//! Keeps a card's timed methods in a service's data folder, whose disk may be full or hung.
//!
//! Each card has a file of JSON. One for another format, driver or build counts as missing.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tracing::warn;

use super::{Card, Methods, Release};

const FORMAT: u32 = 1;
/// How long a start waits for the disk.
const PATIENCE: Duration = Duration::from_millis(100);

/// What a timing depends on, besides its card.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
struct Conditions {
    format: u32,
    driver: String,
    build: String,
}

#[derive(Deserialize, Serialize)]
struct Record {
    #[serde(flatten)]
    conditions: Conditions,
    methods: Methods,
}

pub struct MethodCache {
    path: PathBuf,
    conditions: Conditions,
}

/// Runs `work` on a thread of its own, which is left to go on if it takes long.
fn in_time<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Option<T> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new().name("methods".into()).spawn(move || done.send(work())).ok()?;
    outcome.recv_timeout(PATIENCE).ok()
}

fn store(path: &Path, record: &Record) -> Result<()> {
    let dir = path.parent().expect("it is in a folder");
    fs::create_dir_all(dir)?;
    // Several provers may share a card.
    let partial = NamedTempFile::new_in(dir)?;
    fs::write(&partial, serde_json::to_vec_pretty(record)?)?;
    Ok(partial.into_temp_path().persist(path)?)
}

impl MethodCache {
    pub fn of(card: &Card, data_dir: &Path) -> Result<Self> {
        // Many drivers run one release of CUDA. A container may lack this file.
        let module = fs::read_to_string("/sys/module/nvidia/version").unwrap_or_default();
        let digest = blake2b_simd::blake2bp::blake2bp(card.fatbin).to_hex();
        let conditions = Conditions {
            format: FORMAT,
            driver: format!("{} {module}", Release::of_driver()?).trim().into(),
            build: format!("{} {}", env!("CARGO_PKG_VERSION"), &digest[..16]),
        };
        Ok(Self { path: data_dir.join(format!("methods/{}.json", card.id()?)), conditions })
    }

    pub fn read(&self) -> Option<Methods> {
        let path = self.path.clone();
        let record: Record = serde_json::from_slice(&in_time(|| fs::read(path))?.ok()?).ok()?;
        (record.conditions == self.conditions).then_some(record.methods)
    }

    pub fn write(self, methods: Methods) {
        let Self { path, conditions } = self;
        in_time(move || {
            if let Err(error) = store(&path, &Record { conditions, methods }) {
                warn!("cannot write {}: {error:#}", path.display());
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use rustix::fs::{CWD, Mode, mkfifoat};

    use super::*;

    fn cache(dir: &Path, driver: &str, build: &str) -> MethodCache {
        let conditions = Conditions { format: FORMAT, driver: driver.into(), build: build.into() };
        MethodCache { path: dir.join("methods/card.json"), conditions }
    }

    #[test]
    fn a_record_counts_only_for_its_own_format_driver_and_build() {
        let dir = tempfile::tempdir().unwrap();
        let own = cache(dir.path(), "580", "a");
        assert_eq!(own.read(), None);
        let mut record = Record { conditions: own.conditions.clone(), methods: Methods::CHAINS };
        store(&own.path, &record).unwrap();
        // A read gives up on a slow disk.
        assert_eq!((0..100).find_map(|_| own.read()), Some(Methods::CHAINS));
        assert_eq!(cache(dir.path(), "590", "a").read(), None);
        assert_eq!(cache(dir.path(), "580", "b").read(), None);

        record.conditions.format += 1;
        store(&own.path, &record).unwrap();
        assert_eq!(own.read(), None);
        fs::write(&own.path, "{\"format\":").unwrap();
        assert_eq!(own.read(), None);
    }

    #[test]
    fn a_disk_that_hangs_or_takes_no_file_has_no_record() {
        let dir = tempfile::tempdir().unwrap();
        let own = || cache(dir.path(), "580", "a");
        let folder = dir.path().join("methods");
        fs::write(&folder, "").unwrap();
        own().write(Methods::XYZZ);
        assert_eq!(own().read(), None);

        let dir = tempfile::tempdir().unwrap();
        let hung = cache(dir.path(), "580", "a");
        fs::create_dir(dir.path().join("methods")).unwrap();
        // Opening a pipe waits for a writer.
        mkfifoat(CWD, &hung.path, Mode::RUSR).unwrap();
        assert_eq!(hung.read(), None);
    }
}
