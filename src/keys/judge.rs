//! Finds the state of each file in a key folder, by its header or by its digest. Nothing here changes a key.

use std::{
    fmt,
    fs::{self, File},
    io::{ErrorKind, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use serde::Serialize;

use super::{
    KeyFolder,
    aggregation::{self, most_aggregated},
    digests::digest,
    pair::{FOR_TESTING, NOT_THEIRS, is_version_1},
};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{DerivedFile, KeyFile, Plan},
};

/// The type of a key file, named after its extension.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileType {
    Params,
    Vk,
    /// The key for aggregation, which the PoReps of every size share.
    Srs,
    Derived,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum FileState {
    /// The file's digest is the manifest's.
    Sound,
    /// The file has no known damage, but no digest vouches for it.
    Present,
    /// The file is whole, but is not the one that the manifest lists.
    Development,
    Damaged,
    Missing,
}

/// A file that a circuit's proofs use.
#[derive(Clone)]
pub struct Item {
    pub circuit: Circuit,
    pub role: FileType,
    pub path: PathBuf,
    pub state: FileState,
    pub bytes: Option<u64>,
    /// Why the file is damaged.
    pub damage: Option<String>,
    /// Whether the file is a derived key of version 1, which needs its `.params` file.
    pub is_version_1: bool,
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.role {
            FileType::Params => write!(f, "{} key", self.circuit),
            FileType::Vk => write!(f, "{} verifying key", self.circuit),
            FileType::Srs => f.write_str("aggregation key"),
            FileType::Derived => write!(f, "{} derived key", self.circuit),
        }
    }
}

impl Item {
    /// Whether the file exists, and has no known damage.
    pub fn is_whole(&self) -> bool {
        matches!(self.state, FileState::Sound | FileState::Present | FileState::Development)
    }

    /// Finds in `items` the same circuit's file of the type `role`.
    pub fn sibling<'a>(&self, role: FileType, items: &'a [Self]) -> Option<&'a Self> {
        items.iter().find(|other| other.circuit == self.circuit && other.role == role)
    }

    /// Whether this is a `.params` or `.vk` file that proving can do without, since `items` have a
    /// derived key that holds all that a prover reads.
    pub fn is_optional(&self, items: &[Self]) -> bool {
        let derived = self.sibling(FileType::Derived, items);
        matches!(self.role, FileType::Params | FileType::Vk)
            && derived.is_some_and(|derived| derived.is_whole() && !derived.is_version_1)
    }

    /// Returns the item with the `state` that a check found. An error marks it as damaged, and gives
    /// the reason.
    fn found(self, state: Result<FileState>) -> Self {
        let damage = state.as_ref().err().map(|error| format!("{error:#}"));
        Self { state: state.unwrap_or(FileState::Damaged), damage, ..self }
    }

    fn unreadable(&self) -> String {
        format!("cannot read {}", self.path.display())
    }
}

impl KeyFolder {
    /// Reads the part of the aggregation key that upstream uses. Fails unless this folder accepts the key.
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

    /// Checks a circuit's `.params` file against the manifest's digest, and describes any damage. The
    /// first call for a file takes about a second a GiB.
    pub fn audit(&self, circuit: Circuit) -> Result<Option<String>> {
        let path = self.params_path(circuit)?;
        let found = self.digests.of(&path);
        let found = found.with_context(|| format!("cannot read {}", path.display()))?;
        Ok(self.by_digest(&path, &found).err().map(|damage| {
            format!("{} is damaged: {damage}; `proofd params fetch` replaces it", path.display())
        }))
    }

    /// Lists these kinds' files, with the states that their headers and remembered digests show. A
    /// derived key is listed only if it exists.
    pub fn survey(&self, kinds: &[Kind], size: SectorSize) -> Result<Vec<Item>> {
        let mut items = Vec::new();
        for &kind in Kind::value_variants().iter().filter(|kind| kinds.contains(kind)) {
            let circuit = Circuit { kind, size };
            let params = self.params_path(circuit)?;
            let paths = [
                (FileType::Params, Some(params.clone())),
                (FileType::Vk, Some(params.with_extension("vk"))),
                (
                    FileType::Derived,
                    Some(params.with_extension("derived")).filter(|path| path.exists()),
                ),
                (FileType::Srs, (kind == Kind::Porep).then(|| self.srs_path())),
            ];
            for (role, path) in paths.into_iter().filter_map(|(role, path)| Some((role, path?))) {
                let (state, bytes, damage) = (FileState::Missing, None, None);
                let is_version_1 = role == FileType::Derived && is_version_1(&path);
                let item = Item { circuit, role, path, state, bytes, damage, is_version_1 };
                items.push(self.glance(item)?);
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
            (FileState::Present, FileType::Params | FileType::Srs) => {
                let remembered = self.digests.remembered(&item.path, &file)?;
                remembered.map_or(Ok(state), |found| self.by_digest(&item.path, &found))
            }
            _ => Ok(state),
        });
        Ok(Item { bytes: Some(file.metadata()?.len()), ..item.found(state) })
    }

    fn by_verifying_key(&self, key: &KeyFile) -> FileState {
        if self.is_networks(key) { FileState::Present } else { FileState::Development }
    }

    fn by_derived_header(&self, path: &Path) -> Result<FileState> {
        let Some(DerivedFile { key, .. }) = DerivedFile::open(path)? else {
            return Ok(FileState::Present);
        };
        let source = self.source_of(path);
        let is_its_own = source.is_none_or(|public| public.verifying_key == key.verifying_key);
        ensure!(is_its_own, "it is derived from another key");
        Ok(self.by_verifying_key(&key))
    }

    /// The key whose verifying key a `.vk` file must repeat.
    fn owner_of(&self, vk: &Path) -> Option<KeyFile> {
        let derived = vk.with_extension("derived");
        self.source_of(&derived).or_else(|| Some(DerivedFile::open(&derived).ok()??.key))
    }

    fn by_header(&self, Item { role, path, .. }: &Item, file: &File) -> Result<FileState> {
        Ok(match role {
            FileType::Params => self.by_verifying_key(&KeyFile::open(path)?),
            FileType::Derived => self.by_derived_header(path)?,
            FileType::Vk => match self.owner_of(path).filter(|key| !self.is_networks(key)) {
                Some(key) => {
                    let owner = key.h.path.extension().unwrap_or_default().display();
                    ensure!(key.verifying_key == fs::read(path)?, "it is not its .{owner} file's");
                    FileState::Development
                }
                None => self.by_digest(path, &digest(file)?)?,
            },
            // The network's aggregation key is thousands of times as long as this, the length of a
            // development one.
            FileType::Srs if aggregation::lists(file)?[3].1 == 2 * most_aggregated() => {
                self.by_digest(path, &digest(file)?).unwrap_or(FileState::Development)
            }
            FileType::Srs => FileState::Present,
        })
    }

    pub fn by_digest(&self, path: &Path, found: &str) -> Result<FileState> {
        let listed = self.manifest.get(path).context("the manifest does not list it")?;
        ensure!(
            self.manifest.lists(path, found),
            "its digest is {found}, and the manifest has {}",
            listed.digest
        );
        Ok(FileState::Sound)
    }

    /// Whether [`Self::read_through`] would hash the item's file.
    pub fn is_hashed(&self, item: &Item) -> bool {
        let header = |file: File| self.by_header(item, &file).ok();
        item.role != FileType::Derived
            && File::open(&item.path).ok().and_then(header) == Some(FileState::Present)
    }

    /// Hashes a large file afresh, through the reader that `watch` makes of it, and remembers the
    /// digest. A derived key, which no manifest lists, instead has its tables checked, and is compared
    /// with its circuit and any public key.
    pub fn read_through<R: Read>(&self, item: Item, watch: impl Fn(File) -> R) -> Result<Item> {
        if item.role == FileType::Derived {
            let source = self.source_of(&item.path);
            if !item.is_whole() || item.is_version_1 && source.is_none() {
                return Ok(item);
            }
            let plan = Plan::derived(&item.path, source, item.circuit.matrices()?.into());
            let state = plan.map(|_| item.state).map_err(|error| anyhow!("{}", error.root_cause()));
            return Ok(item.found(state));
        }
        if !self.is_hashed(&item) {
            return Ok(item);
        }
        let file = File::open(&item.path)?;
        let record = self.digests.record(&item.path, &file)?;
        let found = digest(watch(file)).with_context(|| item.unreadable())?;
        record.write(&found);
        let state = self.by_digest(&item.path, &found);
        Ok(item.found(state))
    }
}
