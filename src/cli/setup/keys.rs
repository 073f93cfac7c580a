//! The keys that a set-up needs: the room for them, and fetching, generating and deriving them.

use std::path::PathBuf;

use anyhow::Result;

use super::Args;
use crate::{
    backend::Backend,
    cli::{output, params},
    doctor::Needs,
    filecoin::{Circuit, Kind},
    keys::{
        KeyFolder, derived_saving,
        judge::{FileType, Item},
        space::check_room,
    },
    worker::WithBackend,
};

pub struct KeySet<'a> {
    args: &'a Args,
    pub folder: KeyFolder,
}

/// About how large a circuit's public key is, when no gateway can say.
fn public_bytes(circuit: Circuit) -> Result<u64> {
    let bytes_per_row = match circuit.kind {
        Kind::Porep => 360,
        Kind::Snap => 260,
        Kind::WindowPost | Kind::WinningPost => 460,
    };
    Ok(bytes_per_row * Needs::of(circuit)?.of_prover.size as u64)
}

impl<'a> KeySet<'a> {
    pub fn new(args: &'a Args) -> Result<Self> {
        let mut folder = args.source.folder.keys()?;
        folder.is_dev = args.dev_params;
        Ok(Self { args, folder })
    }

    fn are_generated(&self) -> bool {
        self.args.dev_params && self.args.source.folder.manifest.is_empty()
    }

    fn circuits(&self) -> impl Iterator<Item = Circuit> {
        self.args.kind.iter().map(|&kind| Circuit { kind, size: self.args.sector_size })
    }

    fn gets_derived_key(&self, circuit: Circuit) -> bool {
        !self.args.no_derive && derived_saving(circuit.kind).is_some()
    }

    /// The files that proving needs. A `.params` file that was deleted beside its derived key is not needed.
    fn needed(&self) -> Result<Vec<Item>> {
        let all = self.folder.survey(&self.args.kind, self.args.sector_size)?;
        let is_spared = |item: &Item| item.bytes.is_none() && item.is_optional(&all);
        Ok(all
            .iter()
            .filter(|item| item.role != FileType::Derived && !is_spared(item))
            .cloned()
            .collect())
    }

    /// Fails unless there is room for all that is to be fetched and derived. Hashes nothing.
    pub fn check_disk(&self) -> Result<()> {
        let (mut files, mut scratch) = (Vec::<(PathBuf, u64)>::new(), None);
        let mut gateways =
            if self.are_generated() { Vec::new() } else { self.args.source.gateways()? };
        for item in self.needed()? {
            let mut size = item.bytes.unwrap_or(0);
            if !item.is_whole() && !self.are_generated() {
                let estimate =
                    params::estimates(&self.folder, std::slice::from_ref(&item), &mut gateways)?
                        .remove(0);
                size = estimate.size;
                files.push((estimate.target, estimate.room));
            } else if !item.is_whole() && item.role == FileType::Params {
                size = public_bytes(item.circuit)?;
                files.push((item.path.clone(), size));
            }
            let Item { circuit, role, .. } = item;
            if role == FileType::Params
                && self.gets_derived_key(circuit)
                && self.folder.is_to_derive(circuit)?
            {
                let [kept, besides] = self.folder.room_to_derive(circuit, size)?;
                let path = self.folder.derived_path(circuit)?;
                // Keys are derived one at a time, and not at all if they are generated.
                scratch =
                    scratch.max(Some((besides, path.clone())).filter(|_| !self.are_generated()));
                files.push((path, kept));
            }
        }
        let with_derived =
            files.iter().any(|(path, _)| path.extension() == Some("derived".as_ref()));
        files.extend(scratch.map(|(bytes, path)| (path, bytes)));
        check_room(files).map_err(|error| match with_derived {
            true => anyhow::anyhow!(
                "{error:#}. Fewer kinds in --kind need less, and so does --no-derive"
            ),
            false => error,
        })
    }

    pub fn get(&self) -> Result<()> {
        match self.are_generated() {
            true => self.args.hardware.open(true, Generating(self)),
            false => self.args.source.fetch(&self.folder, || self.needed()),
        }
    }

    pub fn derive(&self) -> Result<()> {
        match self.circuits().any(|circuit| self.gets_derived_key(circuit)) {
            true => self.args.hardware.open(self.args.dev_params, Deriving(self)),
            false => Ok(()),
        }
    }
}

struct Generating<'a>(&'a KeySet<'a>);

impl WithBackend for Generating<'_> {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let Self(keys) = self;
        keys.circuits().try_for_each(|circuit| {
            // Only a new key has its trapdoor, which gives the derived key sooner than deriving does.
            let is_new = !keys.folder.params_path(circuit)?.exists();
            let pair = is_new && keys.gets_derived_key(circuit);
            params::generate(&keys.folder, circuit, pair, &backend).map(drop)
        })
    }
}

struct Deriving<'a>(&'a KeySet<'a>);

impl WithBackend for Deriving<'_> {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let Self(keys) = self;
        keys.circuits().filter(|&circuit| keys.gets_derived_key(circuit)).try_for_each(|circuit| {
            params::derive(&keys.folder, circuit, &backend)?;
            output::note(format_args!("The {circuit} has its derived key"));
            Ok(())
        })
    }
}
