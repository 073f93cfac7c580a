//! The one judge of a key's files, for the service, the library and the commands. It changes no key.

use std::{
    fmt,
    fs::{self, File},
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::{
    KeyFolder,
    aggregation::{self, most_aggregated},
    digests::{Record, digest},
    fetch_command,
};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{KeyFile, Plan},
};

const FOR_TESTING: &str = "or use --dev-params to make forgeable keys for testing";
const NOT_THEIRS: &str =
    "get the network's into another folder with `proofd params fetch`, or use --dev-params";

/// Which of a circuit's files one is, named as its extension is.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Params,
    Vk,
    /// The key for aggregation, which the PoReps of every size share.
    Srs,
    Derived,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    /// Its digest is the manifest's.
    Sound,
    /// Nothing is known against it, but no digest vouches for it.
    Present,
    /// Whole, and not the manifest's.
    Development,
    Damaged,
    Missing,
}

/// A file that a circuit's proofs use.
#[derive(Clone)]
pub struct Item {
    pub circuit: Circuit,
    pub role: Role,
    pub path: PathBuf,
    pub state: State,
    pub bytes: Option<u64>,
    /// Why it is damaged.
    pub damage: Option<String>,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.role {
            Role::Params => write!(f, "{} key", self.circuit),
            Role::Vk => write!(f, "{} verifying key", self.circuit),
            Role::Srs => f.write_str("aggregation key"),
            Role::Derived => write!(f, "{} derived key", self.circuit),
        }
    }
}

impl Item {
    /// An error is what is wrong with it.
    fn found(self, state: Result<State>) -> Self {
        let damage = state.as_ref().err().map(|error| format!("{error:#}"));
        Self { state: state.unwrap_or(State::Damaged), damage, ..self }
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.path.display())
    }
}

impl KeyFolder {
    /// A circuit's key, if it is whole and this folder accepts it. `None` if it is missing.
    pub fn open(&self, circuit: Circuit) -> Result<Option<KeyFile>> {
        let path = self.params_path(circuit)?;
        let unusable = || format!("the {circuit} key {} is unusable", path.display());
        if !path.try_exists().with_context(unusable)? {
            return Ok(None);
        }
        let (file, state) = self.read_header(&path).with_context(unusable)?;
        ensure!(
            self.is_dev || state != State::Development,
            "{} is not the network's {circuit} key: {NOT_THEIRS}",
            path.display()
        );
        Ok(Some(file))
    }

    /// What to say of a circuit that has no key.
    pub fn missing(&self, circuit: Circuit) -> String {
        let path = self.params_path(circuit).unwrap_or_default();
        let missing = format!("the {circuit} key {} is missing", path.display());
        match self.is_dev {
            true => missing,
            false => format!(
                "{missing}: get it with `{}`, {FOR_TESTING}",
                fetch_command(circuit, &self.dir)
            ),
        }
    }

    /// What upstream reads of the key for aggregation, if this folder accepts that.
    pub fn read_srs(&self) -> Result<Vec<u8>> {
        let path = self.srs_path();
        ensure!(
            path.try_exists()?,
            "the aggregation key {} is missing: get it with `proofd params fetch` for the kind porep, {FOR_TESTING}",
            path.display()
        );
        let read = || {
            let bytes = aggregation::abridged(&File::open(&path)?)?;
            let is_accepted = self.is_dev || self.manifest.lists(&path, &self.digests.of(&path)?);
            ensure!(is_accepted, "it is not the network's: {NOT_THEIRS}");
            Ok(bytes)
        };
        read().with_context(|| format!("the aggregation key {} is unusable", path.display()))
    }

    /// What is wrong with a network's key, going by its whole digest. The first call for a file takes
    /// about a second a GiB.
    pub fn audit(&self, circuit: Circuit) -> Result<Option<String>> {
        let path = self.params_path(circuit)?;
        let found = self.digests.of(&path);
        let found = found.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(self.by_digest(&path, &found).err().map(|damage| {
            format!("{} is damaged: {damage}; `proofd params fetch` replaces it", path.display())
        }))
    }

    /// These kinds' files, as far as their headers and remembered digests tell. A derived key is
    /// among them only if it exists.
    pub fn survey(&self, kinds: &[Kind], size: SectorSize) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for &kind in Kind::value_variants().iter().filter(|kind| kinds.contains(kind)) {
            let circuit = Circuit { kind, size };
            let params = self.params_path(circuit)?;
            let paths = [
                (Role::Params, Some(params.clone())),
                (Role::Vk, Some(params.with_extension("vk"))),
                (
                    Role::Derived,
                    Some(params.with_extension("derived")).filter(|path| path.exists()),
                ),
                (Role::Srs, (kind == Kind::Porep).then(|| self.srs_path())),
            ];
            for (role, path) in paths.into_iter().filter_map(|(role, path)| Some((role, path?))) {
                let (state, bytes, damage) = (State::Missing, None, None);
                items.push(self.glance(Item { circuit, role, path, state, bytes, damage })?);
            }
        }
        Ok(items)
    }

    fn glance(&self, item: Item) -> Result<Item> {
        let file = match File::open(&item.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(item),
            opened => opened.with_context(|| item.unreadable())?,
        };
        let state = self.by_header(&item, &file).and_then(|state| match (state, item.role) {
            (State::Present, Role::Params | Role::Srs) => {
                let remembered = Record::beside(&item.path, &file)?.read();
                remembered.map_or(Ok(state), |found| self.by_digest(&item.path, &found))
            }
            _ => Ok(state),
        });
        Ok(Item { bytes: Some(file.metadata()?.len()), ..item.found(state) })
    }

    /// The verifying key decides which proofs are accepted, so its digest is what tells the
    /// manifest's keys from others. A damaged point elsewhere can only have a proof rejected.
    fn read_header(&self, params: &Path) -> Result<(KeyFile, State)> {
        let file = KeyFile::open(params)?;
        let found = digest(&file.verifying_key[..])?;
        let is_listed = self.manifest.lists(&params.with_extension("vk"), &found);
        Ok((file, if is_listed { State::Present } else { State::Development }))
    }

    fn by_header(&self, Item { role, path, .. }: &Item, file: &File) -> Result<State> {
        Ok(match role {
            Role::Params => self.read_header(path)?.1,
            Role::Vk => match self.read_header(&path.with_extension("params")) {
                Ok((key, State::Development)) => {
                    ensure!(key.verifying_key == fs::read(path)?, "it is not its .params file's");
                    State::Development
                }
                _ => self.by_digest(path, &digest(file)?)?,
            },
            // The network's is thousands of times as long.
            Role::Srs if aggregation::lists(file)?[3].1 == 2 * most_aggregated() => {
                self.by_digest(path, &digest(file)?).unwrap_or(State::Development)
            }
            _ => State::Present,
        })
    }

    pub fn by_digest(&self, path: &Path, found: &str) -> Result<State> {
        let listed = self.manifest.get(path).context("the manifest does not list it")?;
        ensure!(
            self.manifest.lists(path, found),
            "its digest is {found}, and the manifest has {}",
            listed.digest
        );
        Ok(State::Sound)
    }

    /// Whether [`Self::read_through`] would hash it.
    pub fn is_hashed(&self, item: &Item) -> bool {
        let header = |file: File| self.by_header(item, &file).ok();
        item.role != Role::Derived
            && File::open(&item.path).ok().and_then(header) == Some(State::Present)
    }

    /// Hashes a large file afresh, through the reader that `watch` makes of it, and remembers the
    /// digest. A derived key, which no manifest lists, is held against its key and circuit.
    pub fn read_through<R: Read>(&self, item: Item, watch: impl Fn(File) -> R) -> Result<Item> {
        if item.role == Role::Derived {
            let Ok(key) = KeyFile::open(&item.path.with_extension("params")) else {
                return Ok(item);
            };
            let state = Plan::derived(&item.path, Some(key), item.circuit.matrices()?.into());
            return Ok(item.found(state.map(|_| State::Present)));
        }
        if !self.is_hashed(&item) {
            return Ok(item);
        }
        let file = File::open(&item.path)?;
        let record = Record::beside(&item.path, &file)?;
        let found = digest(watch(file)).with_context(|| item.unreadable())?;
        record.write(&found);
        let state = self.by_digest(&item.path, &found);
        Ok(item.found(state))
    }
}
