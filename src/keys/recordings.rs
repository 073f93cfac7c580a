//! Circuits' matrices, kept in memory and on disk, because recording them takes up to a minute.
//!
//! A file holds `HEADER`, whose number is the format's version; the BLAKE2bp digest of the rest; and
//! the matrices in bincode. If a file fails any of these, the matrices are recorded again.

use std::{
    collections::HashMap,
    fs, io,
    path::{Path, PathBuf},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{OUTBYTES, blake2bp::blake2bp};
use clap::ValueEnum;
use parking_lot::Mutex;
use tempfile::NamedTempFile;
use tracing::{info, warn};

use crate::{
    filecoin::{Circuit, Kind},
    r1cs::Matrices,
};

const HEADER: &[u8] = b"proofd matrices 1\n";
/// How long a key's load waits for the cache, whose disk may hang. A read also gets the time that
/// its bytes take at the rate below.
const CACHE_PATIENCE: Duration = Duration::from_secs(1);
const LEAST_BYTES_PER_SECOND: u64 = 32 << 20;

pub struct Recordings {
    dir: Option<PathBuf>,
    loaded: HashMap<Circuit, Mutex<Option<Arc<Matrices>>>>,
}

fn decode(bytes: &[u8]) -> Result<Matrices> {
    let rest = bytes.strip_prefix(HEADER).context("it is not in this release's format")?;
    let (digest, body) = rest.split_at_checked(OUTBYTES).context("it is truncated")?;
    ensure!(blake2bp(body) == *digest, "it is damaged");
    Ok(bincode::deserialize(body)?)
}

fn store(path: &Path, matrices: &Matrices) -> Result<()> {
    let (body, dir) = (bincode::serialize(matrices)?, path.parent().expect("it is in a folder"));
    fs::create_dir_all(dir)?;
    // Several workers may record one circuit at once.
    let partial = NamedTempFile::new_in(dir)?;
    fs::write(&partial, [HEADER, blake2bp(&body).as_bytes(), &body].concat())?;
    Ok(partial.into_temp_path().persist(path)?)
}

/// Runs `work` on a thread of its own, and fails after `limit`, leaving the thread to go on.
fn in_time<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = mpsc::channel();
    thread::Builder::new().name("matrices".into()).spawn(move || done.send(work()))?;
    outcome.recv_timeout(limit).context("its disk is slow to answer")?
}

fn read(path: &Path) -> Result<Matrices> {
    let [first, second] = [path, path].map(PathBuf::from);
    let bytes = in_time(CACHE_PATIENCE, || Ok(fs::metadata(first)?.len()))?;
    let limit = CACHE_PATIENCE + Duration::from_secs(bytes / LEAST_BYTES_PER_SECOND);
    decode(&in_time(limit, || Ok(fs::read(second)?))?)
}

impl Recordings {
    pub fn new(dir: Option<PathBuf>) -> Self {
        let types = Kind::value_variants().iter().flat_map(|kind| kind.types());
        Self { dir, loaded: types.map(|found| (found.circuit, Mutex::default())).collect() }
    }

    pub fn get(&self, circuit: Circuit) -> Result<Arc<Matrices>> {
        Ok(match &mut *self.loaded[&circuit].lock() {
            Some(matrices) => matrices.clone(),
            unloaded => unloaded.insert(self.read_or_record(circuit)?).clone(),
        })
    }

    fn read_or_record(&self, circuit: Circuit) -> Result<Arc<Matrices>> {
        let Some(dir) = &self.dir else { return Ok(circuit.matrices()?.into()) };
        let path = dir.join(format!("{}.matrices", circuit.identifier()?));
        match read(&path) {
            Ok(matrices) => return Ok(matrices.into()),
            Err(error)
                if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::NotFound) => {}
            Err(error) => warn!("replacing {}, since {error:#}", path.display()),
        }
        info!("recording the {circuit} matrices");
        let matrices = Arc::new(circuit.matrices()?);
        let stored = matrices.clone();
        let write = move || {
            let complain = |error: &_| warn!("cannot write {}: {error:#}", path.display());
            store(&path, &stored).inspect_err(complain)
        };
        // A large file's write outlasts this wait, and goes on in the background.
        let _ = in_time(CACHE_PATIENCE, write);
        Ok(matrices)
    }
}
