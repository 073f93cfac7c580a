//! Making the files of a key folder: development keys, derived keys, and what has been fetched.

use std::{
    fs::{self, File},
    io::Write,
    os::unix::fs::MetadataExt,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use bellperson::groth16::aggregate::setup_fake_srs;
use blstrs::Bls12;
use clap::ValueEnum;
use rand::rngs::OsRng;
use tempfile::TempPath;
use tracing::{info, warn};

use super::{
    KeyFolder, KeyId,
    aggregation::most_aggregated,
    digests::Record,
    judge::{FileState, FileType, Item},
    pair::is_version_1,
    space::{check_room, derived_bytes, link_target, scratch_bytes},
};
use crate::{
    backend::Backend,
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{self, Plan, Trapdoor},
};

impl KeyFolder {
    /// Generates a development key, if this folder accepts those and the circuit has neither a public
    /// nor a derived key. Returns the new key's trapdoor, or `None` if no key was made.
    pub fn generate(&self, circuit: Circuit, backend: &impl Backend) -> Result<Option<Trapdoor>> {
        if !self.is_dev || self.derived_path(circuit)?.exists() || self.open(circuit)?.is_some() {
            return Ok(None);
        }
        self.refuse_mixing()?;
        let (matrices, mut trapdoor) = (self.recordings.get(circuit)?, None);
        self.write_new(&self.params_path(circuit)?, |out| {
            info!("generating a forgeable {circuit} key on {}", backend.describe());
            trapdoor = Some(groth16::generate(backend, &matrices, OsRng, out)?);
            Ok(())
        })?;
        Ok(trapdoor)
    }

    /// Writes a missing `.vk` file from the start of a key's file, for upstream's code to read in this
    /// folder. Fails if an existing `.vk` file belongs to another key.
    pub fn write_verifying_key(&self, id: KeyId) -> Result<()> {
        let key = self.require(id)?.verifying_key;
        let path = self.params_path(id.circuit)?.with_extension("vk");
        if !path.exists() {
            self.write_new(&path, |out| Ok(out.write_all(&key)?))?;
        }
        ensure!(
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))? == key,
            "{} is damaged or belongs to another key: delete it, and it is made again from the key",
            path.display()
        );
        Ok(())
    }

    /// Fails if the circuit has a file that [`Self::generate`], or [`Self::generate_pair`] for a
    /// `pair`, could neither keep nor complete. It reads only headers.
    pub fn check_before_generating(&self, circuit: Circuit, pair: bool) -> Result<()> {
        let has_public = self.open(circuit)?.is_some();
        if has_public && !pair {
            return Ok(());
        }
        let derived = self.open_derived(circuit).map_err(|error| self.advise(circuit, error))?;
        ensure!(
            !has_public || derived.is_some(),
            "the {circuit} key {} exists already, and its trapdoor is gone: get its derived key with `proofd params derive --dev-params`, or generate both in another --params-dir",
            self.params_path(circuit)?.display()
        );
        Ok(())
    }

    /// Makes a development key and then, from its trapdoor, its derived key, unless the circuit has
    /// either. The public key's file is put in place first, since the other can be derived from it.
    ///
    /// The derived key has the bytes that [`Self::derive`] would write, but each point costs only one
    /// multiplication of the generator. The host holds five field elements for each variable, where a
    /// key alone takes four.
    pub fn generate_pair(&self, circuit: Circuit, backend: &impl Backend) -> Result<()> {
        let path = self.derived_path(circuit)?;
        if let Some(trapdoor) = self.generate(circuit, backend)? {
            let plan = self.plan(KeyId { circuit, derived: false })?;
            self.write_new(&path, |out| {
                info!("writing the derived {circuit} key from its trapdoor");
                trapdoor.write_derived(backend, &plan, circuit.hints()?, out)
            })?;
        }
        self.check_before_generating(circuit, true)?;
        if is_version_1(&path) {
            let path = path.display();
            warn!("{path} is of version 1: `proofd params derive --dev-params` makes a faster one");
        }
        Ok(())
    }

    /// Whether [`Self::derive`] has work to do: the derived key is missing, or is of version 1.
    pub fn is_to_derive(&self, circuit: Circuit) -> Result<bool> {
        let path = self.derived_path(circuit)?;
        Ok(!path.exists() || is_version_1(&path))
    }

    /// Fails if the circuit's derived key can be neither kept nor made. It reads only headers.
    pub fn check_before_deriving(&self, circuit: Circuit) -> Result<()> {
        if self.is_to_derive(circuit)? && self.open(circuit)?.is_some() {
            return Ok(());
        }
        let derived = self.open_derived(circuit).map_err(|error| self.advise(circuit, error))?;
        ensure!(derived.is_some() || self.is_dev, self.missing(circuit));
        Ok(())
    }

    /// The disk space that deriving a circuit's key still needs: for the key itself, and for scratch
    /// until it is whole.
    pub fn room_to_derive(&self, circuit: Circuit, public_bytes: u64) -> Result<[u64; 2]> {
        let partial = link_target(&self.derived_path(circuit)?).with_added_extension("partial");
        let taken = fs::metadata(partial).map_or(0, |meta| 512 * meta.blocks());
        let (kept, scratch) = (derived_bytes(public_bytes), scratch_bytes(public_bytes));
        Ok([kept.saturating_sub(taken), scratch.saturating_sub(taken.saturating_sub(kept))])
    }

    /// Writes the derived key, calling `done` as [`Plan::derive`] does. A file of version 1 is
    /// replaced once the new one is whole, and any other is left alone.
    ///
    /// A card that is short of memory leaves the points on the host. Limited to 9.5 GiB, a 64 GiB
    /// WindowPoSt's key took 3.6 GiB of the GPU.
    pub fn derive(
        &self,
        circuit: Circuit,
        backend: &impl Backend,
        done: impl Fn(u8),
    ) -> Result<()> {
        let (plan, path) =
            (self.plan(KeyId { circuit, derived: false })?, self.derived_path(circuit)?);
        let room = self.room_to_derive(circuit, self.params_path(circuit)?.metadata()?.len())?;
        check_room(room.map(|bytes| (path.clone(), bytes)))?;
        self.write_resuming(&path, is_version_1, |out| {
            plan.derive(backend, circuit.hints()?, (out, &path), done)
        })
    }

    /// Checks all of the derived key but its points, and compares it with the circuit and any public key.
    pub fn check_derived(&self, circuit: Circuit) -> Result<()> {
        let (path, matrices) = (self.derived_path(circuit)?, self.recordings.get(circuit)?);
        let plan = Plan::derived(&path, self.source_of(&path), matrices);
        plan.map(drop).map_err(|error| self.advise(circuit, error))
    }

    /// Adds the remedy to an error about a derived key.
    fn advise(&self, circuit: Circuit, error: anyhow::Error) -> anyhow::Error {
        match self.open(circuit) {
            Ok(Some(_)) => anyhow!("{error:#}; delete it, and derive it again"),
            Ok(None) => anyhow!("{error:#}; {}", self.lone_remedy(circuit)),
            Err(public) => anyhow!("{public:#}; {error:#}"),
        }
    }

    /// Generates a development aggregation key, if this folder accepts development keys and has no
    /// aggregation key.
    pub fn generate_srs(&self) -> Result<()> {
        let path = self.srs_path();
        if !self.is_dev || path.exists() {
            return Ok(());
        }
        self.refuse_mixing()?;
        self.write_new(&path, |out| {
            Ok(setup_fake_srs::<Bls12, _>(&mut OsRng, most_aggregated()).write(out)?)
        })
    }

    /// Renames a file, whose digest was `found` to be the manifest's, into the item's place.
    pub fn install(&self, item: &Item, from: &Path, found: &str) -> Result<()> {
        let file = File::open(from)?;
        file.sync_all()?;
        let target = link_target(&item.path);
        fs::rename(from, &target)?;
        File::open(target.with_file_name("."))?.sync_all()?;
        // A verifying key is hashed whenever it is read.
        if item.role != FileType::Vk {
            Record::beside(&item.path, &file)?.write(found);
        }
        Ok(())
    }

    /// Fails if the folder holds any of the network's keys. Other programs read this folder too, and
    /// would take a forgeable key for the network's.
    fn refuse_mixing(&self) -> Result<()> {
        for &size in SectorSize::value_variants() {
            let items = self.survey(Kind::value_variants(), size)?;
            let is_networks =
                |Item { role, state, path, is_version_1, .. }: &&Item| match (role, state) {
                    (FileType::Srs, FileState::Present) => {
                        self.digests.of(path).is_ok_and(|found| self.manifest.lists(path, &found))
                    }
                    _ => !is_version_1 && matches!(state, FileState::Sound | FileState::Present),
                };
            if let Some(item) = items.iter().find(is_networks) {
                return Err(anyhow!(
                    "{} is the network's, so no development key goes in its folder: choose another --params-dir",
                    item.path.display()
                ));
            }
        }
        Ok(())
    }

    /// Writes a file that appears only when it is whole, unless another writer has made it first.
    /// Writers of one file take turns, and each starts over what an interrupted one left.
    fn write_new(&self, path: &Path, write: impl FnOnce(&mut File) -> Result<()>) -> Result<()> {
        let afresh = |file: &mut File| {
            file.set_len(0)?;
            write(file)
        };
        self.write_resuming(path, |_| false, afresh)
    }

    /// As [`Self::write_new`], but `write` gets the partial file as an interrupted writer left it. An
    /// error removes the partial file. A file that `is_outdated` counts as missing, and keeps its name
    /// until the new one takes it.
    fn write_resuming(
        &self,
        path: &Path,
        is_outdated: fn(&Path) -> bool,
        write: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<()> {
        let path = &link_target(path);
        let is_wanted = || !path.exists() || is_outdated(path);
        let attempt = || -> Result<()> {
            fs::create_dir_all(&self.dir)?;
            let partial = path.with_added_extension("partial");
            while is_wanted() {
                let mut file = File::options()
                    .read(true)
                    .write(true)
                    .create(true)
                    .truncate(false)
                    .open(&partial)?;
                file.lock()?;
                // The previous writer may have renamed or removed the file whose lock this one waited for.
                if fs::metadata(&partial).ok().map(|named| named.ino())
                    != Some(file.metadata()?.ino())
                {
                    continue;
                }
                let partial = TempPath::try_from_path(&partial)?;
                if is_wanted() {
                    write(&mut file)?;
                    file.sync_all()?;
                    match is_outdated(path) {
                        true => partial.persist(path)?,
                        false => partial.persist_noclobber(path)?,
                    }
                }
                break;
            }
            Ok(())
        };
        attempt().with_context(|| format!("cannot write {}", path.display()))
    }
}
