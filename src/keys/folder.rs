//! A folder of keys under upstream's names: the network's, or development keys, never both.

use std::{
    collections::HashMap,
    ffi::OsStr,
    fmt,
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::{FileExt, MetadataExt},
    path::{Path, PathBuf},
    sync::OnceLock,
};

use anyhow::{Context, Result, anyhow, ensure};
use bellperson::groth16::aggregate::setup_fake_srs;
use blstrs::Bls12;
use clap::ValueEnum;
use filecoin_proofs::{SECTOR_SIZE_64_GIB, get_porep_non_interactive_partitions};
use parking_lot::Mutex;
use rand::rngs::OsRng;
use serde::{Deserialize, Serialize};
use storage_proofs_core::parameter_cache::{
    self, PARAMETERS, SRS_PARAMETERS, parameter_cache_srs_key_path, parameter_id, verifying_key_id,
};
use storage_proofs_core::settings::Settings;
use tempfile::TempPath;
use tracing::info;

use super::{
    digests::{Digests, digest},
    health::Stamp,
    recordings::Recordings,
    verifier::VerifierFiles,
};
use crate::{
    backend::Backend,
    filecoin::{Circuit, Statement},
    groth16::{self, KeyFile, Plan, Trapdoor},
};

const FOLDER_VARIABLE: &str = "FIL_PROOFS_PARAMETER_CACHE";
const FOR_TESTING: &str = "or use --dev-params to make forgeable keys for testing";
const NOT_THEIRS: &str =
    "get the network's into another folder with `proofd params fetch`, or use --dev-params";

/// A circuit's key as upstream's file has it, or with the H and L derived from that.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct KeyId {
    pub circuit: Circuit,
    pub derived: bool,
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.circuit, if self.derived { " (derived)" } else { "" })
    }
}

pub struct KeyFolder {
    dir: PathBuf,
    /// Whether keys other than the network's are accepted, and missing ones made.
    dev: bool,
    srs_checked: OnceLock<()>,
    recordings: Recordings,
    digests: Option<Digests>,
    /// The circuits whose derived keys have failed where the public ones did not, as those files then were.
    set_aside: Mutex<HashMap<Circuit, Stamp>>,
    verifier: VerifierFiles,
}

/// Whether upstream's manifest lists these bytes under this file name.
fn is_the_networks(name: &str, bytes: impl io::Read) -> Result<bool> {
    let found = digest(bytes)?;
    let listed = PARAMETERS.get(name).or(SRS_PARAMETERS.get(name));
    Ok(listed.is_some_and(|entry| entry.digest == found))
}

/// The most proofs that one non-interactive PoRep aggregates.
pub(super) fn most_aggregated() -> usize {
    usize::from(get_porep_non_interactive_partitions(SECTOR_SIZE_64_GIB)).next_power_of_two()
}

/// The length of an aggregation key's four counted lists of compressed points. Upstream panics on a
/// short file, on a list that is too short for a PoRep, and on lists that differ as far as it reads them.
pub(super) fn srs_powers(file: &File) -> Result<usize> {
    const MOST_READ: usize = (2 << 14) + 1;
    let (mut end, mut count, mut counts) = (0, [0; 4], Vec::new());
    for point_bytes in [48, 48, 96, 96] {
        file.read_exact_at(&mut count, end).context("it is truncated")?;
        end += 4 + u64::from(u32::from_be_bytes(count)) * point_bytes;
        counts.push(u32::from_be_bytes(count) as usize);
    }
    ensure!(end <= file.metadata()?.len(), "it is truncated");
    let (least, read) = (2 * most_aggregated(), counts[0].min(MOST_READ));
    ensure!(
        read >= least && counts.iter().all(|&count| count.min(MOST_READ) == read),
        "its lists have {counts:?} points, and must be equal and have {least} or more"
    );
    Ok(counts[3])
}

/// The command that downloads a circuit's keys to `dir`.
pub fn fetch_command(Circuit { kind, size }: Circuit, dir: &Path) -> String {
    let kind = kind.to_possible_value().expect("none is hidden");
    let command = format!("proofd params fetch --kind {} --sector-size {size}", kind.get_name());
    let dir = dir.to_string_lossy();
    match dir.trim_end_matches('/') == Settings::default().parameter_cache.trim_end_matches('/') {
        true => command,
        false => format!("{command} --params-dir {}", shlex::try_quote(&dir).unwrap_or_default()),
    }
}

/// The folder that upstream's settings name. Unlike upstream's own function, it leaves those
/// settings unread, so that [`upstream_variables`] can still change them.
pub fn upstream_folder() -> PathBuf {
    let file = fs::read_to_string("rust-fil-proofs.config.toml").unwrap_or_default();
    let settings: Settings = toml::from_str(&file).unwrap_or_default();
    std::env::var_os(FOLDER_VARIABLE).unwrap_or(settings.parameter_cache.into()).into()
}

/// The environment in which upstream's verifier reads its keys from `dir` and, with `dev`, accepts
/// development keys. Upstream has no other setting for either, and reads each variable once.
pub fn upstream_variables(
    dir: Option<&Path>,
    dev: bool,
) -> impl Iterator<Item = (&'static str, &OsStr)> {
    let dir = dir.map(|dir| (FOLDER_VARIABLE, dir.as_os_str()));
    let unchecked = dev.then(|| ("FIL_PROOFS_VERIFY_PRODUCTION_PARAMS", OsStr::new("false")));
    dir.into_iter().chain(unchecked)
}

impl KeyFolder {
    /// The folder that upstream's verifier reads, which [`upstream_variables`] choose.
    pub fn new(dev: bool) -> Self {
        Self::at(parameter_cache::parameter_cache_dir(), dev)
    }

    /// Any folder. If upstream's verifier reads another, it gets copies there.
    pub fn at(dir: PathBuf, dev: bool) -> Self {
        Self {
            verifier: VerifierFiles::new(&dir),
            dir,
            dev,
            srs_checked: OnceLock::new(),
            recordings: Recordings::new(None),
            digests: None,
            set_aside: Mutex::default(),
        }
    }

    /// Keeps recorded matrices and the keys' digests under a service's data folder.
    pub fn caching_in(self, dir: &Path) -> Self {
        let digests = Some(Digests::new(dir.join("digests")));
        Self { recordings: Recordings::new(Some(dir.join("matrices"))), digests, ..self }
    }

    pub fn is_dev(&self) -> bool {
        self.dev
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn params_path(&self, circuit: Circuit) -> Result<PathBuf> {
        Ok(self.dir.join(parameter_id(&circuit.identifier()?)))
    }

    /// The circuit's key, checked without reading its points. `None` if `open` would generate it.
    pub fn inspect(&self, circuit: Circuit) -> Result<Option<KeyFile>> {
        let path = self.params_path(circuit)?;
        if !path.exists() {
            ensure!(
                self.dev,
                "the {circuit} key {} is missing: get it with `{}`, {FOR_TESTING}",
                path.display(),
                fetch_command(circuit, &self.dir)
            );
            return self.refuse_mixing().map(|()| None);
        }
        let file = KeyFile::open(&path)
            .with_context(|| format!("the {circuit} key {} is unusable", path.display()))?;

        // The verifying key decides which proofs are accepted, so its digest is what tells the
        // network's keys from others. A damaged point elsewhere can only fail a job.
        let name = verifying_key_id(&circuit.identifier()?);
        ensure!(
            self.dev || is_the_networks(&name, &file.verifying_key[..])?,
            "{} is not the network's {circuit} key: {NOT_THEIRS}",
            path.display()
        );
        let verifying_key = self.dir.join(name);
        if !verifying_key.exists() {
            self.write_new(&verifying_key, |out| Ok(out.write_all(&file.verifying_key)?))?;
        }
        let stored = fs::read(&verifying_key)
            .with_context(|| format!("cannot read {}", verifying_key.display()))?;
        ensure!(
            stored == file.verifying_key,
            "{} is damaged or belongs to another key: delete it, and it is made again from the .params file",
            verifying_key.display()
        );
        Ok(Some(file))
    }

    /// Checks a circuit's key as [`Self::inspect`] does and, unless it is yet to be generated, gives
    /// upstream's verifier its part.
    pub fn check(&self, circuit: Circuit) -> Result<()> {
        let Some(file) = self.inspect(circuit)? else { return Ok(()) };
        self.verifier.ensure_current(circuit, &file.verifying_key)?;
        self.verifier.provide(&self.dir.join(verifying_key_id(&circuit.identifier()?)))
    }

    /// The same for every key that proving `statement` takes.
    pub fn check_for(&self, statement: &dyn Statement) -> Result<()> {
        self.check(statement.circuit())?;
        if statement.aggregates() {
            self.ensure_srs()?;
            self.verifier.provide(&self.srs_path())?;
        }
        Ok(())
    }

    /// Holds the whole of a network's key against upstream's manifest. The first call for a file
    /// takes about a second a GiB.
    pub fn audit(&self, circuit: Circuit) -> Result<()> {
        let listed = PARAMETERS.get(&parameter_id(&circuit.identifier()?));
        match (listed, &self.digests) {
            (Some(listed), Some(digests)) if !self.dev => {
                digests.check(&self.params_path(circuit)?, &listed.digest)
            }
            _ => Ok(()),
        }
    }

    /// The circuit's key and matrices. A missing development key is made on `backend`.
    pub fn open(&self, circuit: Circuit, backend: &impl Backend) -> Result<Plan> {
        let found = self.inspect(circuit)?;
        let matrices = self.recordings.get(circuit)?;
        if found.is_none() {
            self.generate(circuit, backend)?;
        }
        let file =
            found.map_or_else(|| self.inspect(circuit)?.context("the new key has vanished"), Ok)?;
        Plan::new(file, matrices)
    }

    /// Makes a key that `inspect` has found missing. `None` if another writer has made it first.
    fn generate(&self, circuit: Circuit, backend: &impl Backend) -> Result<Option<Trapdoor>> {
        let (matrices, mut trapdoor) = (self.recordings.get(circuit)?, None);
        self.write_new(&self.params_path(circuit)?, |out| {
            info!("generating a forgeable {circuit} key on {}", backend.describe());
            trapdoor = Some(groth16::generate(backend, &matrices, OsRng, out)?);
            Ok(())
        })?;
        Ok(trapdoor)
    }

    /// True if a key and its derived key are both present, and false if both are missing. One
    /// without the other is an error, since they can only be generated together.
    pub fn inspect_pair(&self, circuit: Circuit) -> Result<bool> {
        let (public, derived) = (self.inspect(circuit)?.is_some(), self.derived_path(circuit)?);
        ensure!(
            !public || derived.exists(),
            "the {circuit} key {} exists already, and its trapdoor is gone: get its derived key with `proofd params derive --dev-params`, or generate both in another --params-dir",
            self.params_path(circuit)?.display()
        );
        ensure!(
            public || !derived.exists(),
            "{} was derived from a key that is gone: delete it",
            derived.display()
        );
        Ok(public)
    }

    /// Makes a missing development key and then, from its trapdoor, its derived key. The public key
    /// takes its name first, so an interruption leaves no derived key without it.
    pub fn generate_pair(&self, circuit: Circuit, backend: &impl Backend) -> Result<()> {
        if !self.inspect_pair(circuit)?
            && let Some(trapdoor) = self.generate(circuit, backend)?
        {
            // Not through `inspect`, where a stale .vk file would cost the trapdoor.
            let file = KeyFile::open(&self.params_path(circuit)?)?;
            let plan = Plan::new(file, self.recordings.get(circuit)?)?;
            let path = self.derived_path(circuit)?;
            self.write_new(&path, |out| {
                info!("writing the derived {circuit} key from its trapdoor");
                trapdoor.write_derived(backend, &plan, out, &path)
            })?;
        }
        self.inspect_pair(circuit)?;
        self.check_derived(circuit, self.open(circuit, backend)?)
    }

    pub fn derived_path(&self, circuit: Circuit) -> Result<PathBuf> {
        Ok(self.params_path(circuit)?.with_extension("derived"))
    }

    /// Whether there is a derived key to try.
    pub fn has_derived(&self, circuit: Circuit) -> bool {
        self.derived_path(circuit).is_ok_and(|path| {
            let failed = self.set_aside.lock().get(&circuit).copied();
            path.exists() && failed != Some(Stamp::of(&path))
        })
    }

    /// Until its file changes.
    pub fn set_derived_aside(&self, circuit: Circuit) {
        if let Ok(path) = self.derived_path(circuit) {
            self.set_aside.lock().insert(circuit, Stamp::of(&path));
        }
    }

    pub fn plan(&self, key: KeyId, backend: &impl Backend) -> Result<Plan> {
        let plan = self.open(key.circuit, backend)?;
        if key.derived { plan.with_derived(&self.derived_path(key.circuit)?) } else { Ok(plan) }
    }

    /// Writes the derived key unless there is one, calling `done` as [`Plan::derive`] does.
    pub fn derive(
        &self,
        circuit: Circuit,
        backend: &impl Backend,
        done: impl Fn(u8),
    ) -> Result<()> {
        let (plan, path) = (self.open(circuit, backend)?, self.derived_path(circuit)?);
        self.write_resuming(&path, |out| plan.derive(backend, out, &path, done))?;
        self.check_derived(circuit, plan)
    }

    fn check_derived(&self, circuit: Circuit, plan: Plan) -> Result<()> {
        let checked = plan.with_derived(&self.derived_path(circuit)?).map(drop);
        checked.map_err(|error| anyhow!("{error:#}: delete it, and derive it again"))
    }

    /// Checks the inner-product key that aggregates a non-interactive PoRep, or makes a missing
    /// development one.
    pub fn ensure_srs(&self) -> Result<()> {
        let path = self.srs_path();
        if !path.exists() {
            ensure!(
                self.dev,
                "the aggregation key {} is missing: get it with `proofd params fetch` for the kind porep, {FOR_TESTING}",
                path.display()
            );
            self.refuse_mixing()?;
            self.write_new(&path, |out| {
                Ok(setup_fake_srs::<Bls12, _>(&mut OsRng, most_aggregated()).write(out)?)
            })?;
        }
        if self.srs_checked.get().is_none() {
            self.check_srs(&path)
                .with_context(|| format!("the aggregation key {} is unusable", path.display()))?;
        }
        self.srs_checked.get_or_init(|| ());
        Ok(())
    }

    fn srs_path(&self) -> PathBuf {
        self.dir.join(parameter_cache_srs_key_path("", 0).file_name().unwrap_or_default())
    }

    fn check_srs(&self, path: &Path) -> Result<()> {
        let file = File::open(path)?;
        srs_powers(&file)?;
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        ensure!(self.dev || is_the_networks(&name, file)?, "it is not the network's: {NOT_THEIRS}");
        Ok(())
    }

    /// Other programs read this folder too, and would take a forgeable key for the network's.
    fn refuse_mixing(&self) -> Result<()> {
        for name in PARAMETERS.keys().chain(SRS_PARAMETERS.keys()) {
            let path = self.dir.join(name);
            let networks = match name.strip_suffix(".params") {
                Some(stem) => KeyFile::open(&path)
                    .and_then(|key| is_the_networks(&format!("{stem}.vk"), &key.verifying_key[..])),
                None => File::open(&path)
                    .map_err(Into::into)
                    .and_then(|file| is_the_networks(name, file)),
            };
            ensure!(
                !networks.unwrap_or(false),
                "{} is the network's, so no development key goes in its folder: choose another --params-dir",
                path.display()
            );
        }
        Ok(())
    }

    /// Writes a file that appears only when it is whole, unless another writer has made it first.
    /// Writers of one file take turns, and each starts over what an interrupted one left.
    fn write_new(&self, path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        self.write_resuming(path, |file| {
            file.set_len(0)?;
            write(file)
        })
    }

    /// The same, but `write` gets the file as an interrupted writer left it. An error removes that.
    fn write_resuming(
        &self,
        path: &Path,
        write: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let attempt = || -> Result<()> {
            fs::create_dir_all(&self.dir)?;
            let partial = path.with_added_extension("partial");
            while !path.exists() {
                let mut file = File::options()
                    .read(true)
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(&partial)?;
                file.lock()?;
                // The writer before may have renamed or removed what this one waited on.
                if fs::metadata(&partial).ok().map(|named| named.ino())
                    != Some(file.metadata()?.ino())
                {
                    continue;
                }
                let partial = TempPath::try_from_path(&partial)?;
                if !path.exists() {
                    write(&mut file)?;
                    file.sync_all()?;
                    partial.persist_noclobber(path)?;
                }
                break;
            }
            Ok(())
        };
        attempt().with_context(|| format!("cannot write {}", path.display()))
    }
}
