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
use tracing::info;

use super::{
    KeyFolder, KeyId,
    aggregation::most_aggregated,
    digests::Record,
    judge::{Item, Role, State},
};
use crate::{
    backend::Backend,
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{self, Trapdoor},
};

impl KeyFolder {
    /// Makes a development key, if this folder takes those and the circuit has none. Returns its
    /// trapdoor, unless there was a key or another writer has made it first.
    pub fn generate(&self, circuit: Circuit, backend: &impl Backend) -> Result<Option<Trapdoor>> {
        if !self.is_dev || self.open(circuit)?.is_some() {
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

    /// Makes a missing `.vk` file from the start of its `.params` file, for upstream's code to read
    /// in this folder. One that belongs to another key is an error.
    pub fn write_verifying_key(&self, circuit: Circuit) -> Result<()> {
        let key = self.open(circuit)?.with_context(|| self.missing(circuit))?.verifying_key;
        let path = self.params_path(circuit)?.with_extension("vk");
        if !path.exists() {
            self.write_new(&path, |out| Ok(out.write_all(&key)?))?;
        }
        ensure!(
            fs::read(&path).with_context(|| format!("cannot read {}", path.display()))? == key,
            "{} is damaged or belongs to another key: delete it, and it is made again from the .params file",
            path.display()
        );
        Ok(())
    }

    /// True if a key and its derived key are both present, and false if both are missing. One
    /// without the other is an error, since they can only be generated together.
    pub fn has_pair(&self, circuit: Circuit) -> Result<bool> {
        let (public, derived) = (self.open(circuit)?.is_some(), self.derived_path(circuit)?);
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
        let public = KeyId { circuit, derived: false };
        if !self.has_pair(circuit)?
            && let Some(trapdoor) = self.generate(circuit, backend)?
        {
            let (plan, path) = (self.plan(public)?, self.derived_path(circuit)?);
            self.write_new(&path, |out| {
                info!("writing the derived {circuit} key from its trapdoor");
                trapdoor.write_derived(backend, &plan, circuit.hints()?, out)
            })?;
        }
        self.has_pair(circuit)?;
        self.check_derived(circuit)
    }

    /// Writes the derived key unless there is one, calling `done` as [`Plan::derive`] does.
    pub fn derive(
        &self,
        circuit: Circuit,
        backend: &impl Backend,
        done: impl Fn(u8),
    ) -> Result<()> {
        let (plan, path) =
            (self.plan(KeyId { circuit, derived: false })?, self.derived_path(circuit)?);
        self.write_resuming(&path, |out| {
            plan.derive(backend, circuit.hints()?, (out, &path), done)
        })?;
        self.check_derived(circuit)
    }

    fn check_derived(&self, circuit: Circuit) -> Result<()> {
        let checked = self.plan(KeyId { circuit, derived: true }).map(drop);
        checked.map_err(|error| anyhow!("{error:#}: delete it, and derive it again"))
    }

    /// Makes a development key for aggregation, if this folder takes those and has none.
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
        fs::rename(from, &item.path)?;
        File::open(&self.dir)?.sync_all()?;
        // A verifying key is hashed whenever it is read.
        if item.role != Role::Vk {
            Record::beside(&item.path, &file)?.write(found);
        }
        Ok(())
    }

    /// Other programs read this folder too, and would take a forgeable key for the network's.
    fn refuse_mixing(&self) -> Result<()> {
        for &size in SectorSize::value_variants() {
            let items = self.survey(Kind::value_variants(), size)?;
            let is_networks = |Item { role, state, path, .. }: &&Item| match (role, state) {
                (Role::Srs, State::Present) => {
                    self.digests.of(path).is_ok_and(|found| self.manifest.lists(path, &found))
                }
                _ => *role != Role::Derived && matches!(state, State::Sound | State::Present),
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
