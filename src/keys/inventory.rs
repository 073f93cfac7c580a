//! What a folder holds of each key, held against a manifest.

use std::{
    fmt,
    fs::{self, File},
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::Serialize;
use storage_proofs_core::parameter_cache::{parameter_cache_srs_key_path, parameter_id};

use super::{
    Manifest,
    digests::{Record, digest},
    folder::{most_aggregated, srs_powers},
};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{KeyFile, Plan},
};

/// Named as its extension is.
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

pub struct Inventory {
    pub dir: PathBuf,
    pub manifest: Manifest,
}

impl Inventory {
    /// These kinds' files, as far as their headers and remembered digests tell. A derived key is
    /// among them only if it exists.
    pub fn survey(&self, kinds: &[Kind], size: SectorSize) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for &kind in Kind::value_variants().iter().filter(|kind| kinds.contains(kind)) {
            let circuit = Circuit { kind, size };
            let params = self.dir.join(parameter_id(&circuit.identifier()?));
            let srs = parameter_cache_srs_key_path("", 0);
            let paths = [
                (Role::Params, Some(params.clone())),
                (Role::Vk, Some(params.with_extension("vk"))),
                (
                    Role::Derived,
                    Some(params.with_extension("derived")).filter(|path| path.exists()),
                ),
                (
                    Role::Srs,
                    srs.file_name().filter(|_| kind == Kind::Porep).map(|n| self.dir.join(n)),
                ),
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

    /// The verifying key at the start of a `.params` file, if it is not the manifest's.
    fn foreign(&self, params: &Path) -> Result<Option<Vec<u8>>> {
        let key = KeyFile::open(params)?.verifying_key;
        Ok((!self.manifest.lists(&params.with_extension("vk"), &digest(&key[..])?)).then_some(key))
    }

    fn by_header(&self, Item { role, path, .. }: &Item, file: &File) -> Result<State> {
        Ok(match role {
            Role::Params if self.foreign(path)?.is_some() => State::Development,
            Role::Vk => match self.foreign(&path.with_extension("params")) {
                Ok(Some(key)) => {
                    anyhow::ensure!(key == fs::read(path)?, "it is not its .params file's");
                    State::Development
                }
                _ => self.by_digest(path, &digest(file)?)?,
            },
            // The network's is thousands of times as long.
            Role::Srs if srs_powers(file)? == 2 * most_aggregated() => {
                self.by_digest(path, &digest(file)?).unwrap_or(State::Development)
            }
            _ => State::Present,
        })
    }

    pub fn by_digest(&self, path: &Path, found: &str) -> Result<State> {
        let listed = self.manifest.get(path).context("the manifest does not list it")?;
        anyhow::ensure!(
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
            let plan = Plan::new(key, item.circuit.matrices()?.into());
            let state = plan.and_then(|plan| plan.with_derived(&item.path));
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

    /// Renames a file, whose digest was `found` to be the manifest's, into the item's place.
    pub fn install(&self, item: &Item, from: &Path, found: &str) -> Result<()> {
        let file = File::open(from)?;
        file.sync_all()?;
        fs::rename(from, &item.path)?;
        File::open(&self.dir)?.sync_all()?;
        // A verifying key is hashed whenever it is read.
        if item.role != Role::Vk {
            Record::beside(&item.path, &file)?.write(found);
        }
        Ok(())
    }
}
