//! A service's keys: their states, kept current, and the disk that they are on.

use std::{
    collections::{HashMap, HashSet},
    fs::{self, File},
    io,
    num::NonZeroU64,
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::fs::{Advice, fadvise};
use tokio::time::sleep;

use super::{KeyFolder, KeyId, KeyStates, verdict, verifier::VerifierFiles};
use crate::{
    filecoin::{Circuit, Statement},
    health::{Dependency, Disk, Fault, compute},
};

/// How often the keys' files are checked for changes, and their disk for a hang.
const SURVEY_PERIOD: Duration = Duration::from_secs(1);
/// A call to the keys' disk that takes longer than this counts as a hang.
const DISK_LIMIT: Duration = Duration::from_secs(5);
/// The size of the network's key for aggregation, which is hashed at its first use.
const SRS_BYTES: u64 = 300 << 20;
const PAGE_BYTES: u64 = 4096;

pub struct WatchedKeys {
    pub states: KeyStates,
    pub disk: Arc<Disk>,
    /// Each circuit's `.params` path, cached because upstream takes a while to name one.
    paths: HashMap<Circuit, PathBuf>,
    files: VerifierFiles,
    /// The circuits whose keys upstream's verifier has read, each with whether it has aggregated.
    verified: Mutex<HashSet<(Circuit, bool)>>,
}

/// Reads the start of a file from its disk, and not from the page cache, which would hide a hang.
fn touch(path: &Path) -> io::Result<()> {
    let file = File::open(path)?;
    fadvise(&file, 0, NonZeroU64::new(PAGE_BYTES), Advice::DontNeed)?;
    file.read_at(&mut [0], 0).map(drop)
}

impl WatchedKeys {
    /// Surveys the folder now, and then every second.
    pub async fn start(folder: KeyFolder) -> Result<Arc<Self>> {
        let path = |circuit: Circuit| Ok((circuit, folder.params_path(circuit)?));
        let keys = Arc::new(Self {
            paths: Circuit::all().map(path).collect::<Result<_>>()?,
            states: KeyStates::new(folder),
            disk: Disk::new(Dependency::KeyDisk, DISK_LIMIT)?,
            files: VerifierFiles::default(),
            verified: Mutex::default(),
        });
        keys.survey().await;
        let own = keys.clone();
        tokio::spawn(async move {
            loop {
                sleep(SURVEY_PERIOD).await;
                own.survey().await;
            }
        });
        Ok(keys)
    }

    /// Brings every key's state, and the disk's, up to date.
    pub async fn survey(self: &Arc<Self>) {
        let keys = self.clone();
        let survey = move || {
            let KeyFolder { dir, is_dev, .. } = &keys.states.folder;
            let unreadable = |path: &Path| format!("cannot read {}", path.display());
            // A disk that fails as a whole says nothing of its keys.
            let folder = match fs::metadata(dir) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => {
                    return Err(error).context(unreadable(dir));
                }
                folder => folder.map(drop),
            };
            for (&circuit, path) in &keys.paths {
                keys.states.look(circuit, path);
                // These reads only let the time limit catch a hung disk. An error in a file is its own
                // key's fault.
                let _ = (touch(path), touch(&path.with_extension("derived")));
            }
            // A development folder may be missing, since generating the first key creates it.
            if *is_dev { Ok(()) } else { folder.with_context(|| unreadable(dir)) }
        };
        self.disk.probe(survey).await;
    }

    pub fn is_dev(&self) -> bool {
        self.states.folder.is_dev
    }

    pub fn can_load(&self, circuit: Circuit) -> bool {
        !self.states.has_file_fault(circuit) && self.disk.fault().is_none()
    }

    /// Why [`Self::can_load`] is false, if it is.
    pub fn load_fault(&self, circuit: Circuit) -> Option<Fault> {
        let disk = self.disk.fault();
        // Until the disk has answered, a key only seems to be missing.
        let is_judged = disk.is_none() || self.states.is_known(circuit);
        is_judged.then(|| self.states.file_fault(circuit)).flatten().or(disk)
    }

    /// Starts a thread that checks a newly loaded key's file against the manifest.
    pub fn start_audit(self: &Arc<Self>, key: KeyId) {
        let keys = self.clone();
        // With no thread to be had, the key's next load tries again.
        let _ =
            thread::Builder::new().name("audit".into()).spawn(move || keys.states.run_audit(key));
    }

    /// Reads the aggregation key into memory, unless it is held already.
    pub async fn hold_srs(self: &Arc<Self>) -> Result<(), Fault> {
        let (keys, path) = (self.clone(), self.states.folder.srs_path());
        let name = path.file_name().unwrap_or_default();
        if self.files.has(name) {
            return Ok(());
        }
        let read = move || {
            let folder = &keys.states.folder;
            Ok(folder.generate_srs().and_then(|()| folder.read_srs()))
        };
        let bytes = self.disk.call(SRS_BYTES, read).await?;
        let bytes = bytes.map_err(|error| Dependency::Key.fault(error))?;
        self.files.add(name, &bytes).map_err(|error| Dependency::Host.fault(error))
    }

    /// Runs [`verdict`] in `pool`, or else in rayon's global pool. Needs no disk once the circuit's key
    /// has been seen.
    pub async fn verify(
        self: &Arc<Self>,
        statement: Arc<dyn Statement>,
        proofs: Vec<u8>,
        pool: Option<Arc<rayon::ThreadPool>>,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let (circuit, keys) = (statement.circuit(), self.clone());
        if self.states.verifying_digest(circuit).is_none() {
            // A worker has only just generated the key.
            self.survey().await;
        }
        let missing = || Dependency::Key.fault(self.states.folder.missing(circuit));
        let key = self.states.give_to_verifier(circuit).ok_or_else(missing)?;
        let verify = move || {
            let sort = (circuit, statement.aggregates());
            let is_first = !keys.verified.lock().contains(&sort);
            let show = || {
                let path = keys.paths[&circuit].with_extension("vk");
                keys.files.add(path.file_name().unwrap_or_default(), &key.bytes)?;
                keys.files.show()
            };
            // Upstream keeps a key that it has read, so only a few statements need the folder again.
            let _showing = match show() {
                Err(error) if is_first => return Err(Dependency::Host.fault(error)),
                showing => showing.ok(),
            };
            let judge = || verdict(&*statement, &proofs);
            let judged = pool.map_or_else(judge, |pool| pool.install(judge));
            if matches!(judged, Ok(Some(_))) {
                keys.verified.lock().insert(sort);
            }
            // Upstream's errors hide their causes, but a key that it has already read cannot be the cause.
            let cause = if is_first { Dependency::Key } else { Dependency::Host };
            judged.map_err(|error| cause.fault(error))
        };
        compute(verify).await?
    }
}
