//! `proofd params`

mod download;
mod fetch;
mod gateway;
mod list;

use std::{iter, path::PathBuf};

use anyhow::{Result, anyhow};
use clap::builder::BoolishValueParser;

use super::{examples, exit::Exit, hardware::Hardware, output, progress};
use crate::{
    backend::Backend,
    filecoin::{Circuit, KeyFolder, Kind, Manifest, SectorSize, inventory::Inventory},
    groth16::DERIVE_STEPS,
    worker::WithBackend,
};

#[derive(clap::Args)]
pub struct ParamsDir {
    /// The folder of keys [default: FIL_PROOFS_PARAMETER_CACHE, else /var/tmp/filecoin-proof-parameters]
    #[arg(long, env = "PROOFD_PARAMS_DIR", value_name = "DIR")]
    pub params_dir: Option<PathBuf>,
}

impl ParamsDir {
    /// A command calls this first.
    #[allow(unsafe_code)]
    pub fn select(&self, dev: bool) -> KeyFolder {
        // SAFETY: nothing before a command's first step starts a thread.
        unsafe { KeyFolder::select(self.params_dir.as_deref(), dev) }
    }
}

/// A folder, and what it should hold.
#[derive(clap::Args)]
struct Folder {
    #[command(flatten)]
    params_dir: ParamsDir,

    /// Files in the form of upstream's parameters.json, for keys other than the network's
    #[arg(long, value_delimiter = ',', value_name = "FILE,...")]
    manifest: Vec<PathBuf>,
}

impl Folder {
    /// A command calls this first.
    fn inventory(&self) -> Result<Inventory> {
        let dir = self.params_dir.select(false).dir().into();
        let manifest = Manifest::read(&self.manifest).map_err(|error| Exit::Usage.with(error))?;
        Ok(Inventory { dir, manifest })
    }
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Download the network's keys. It resumes, and skips those that are sound
    #[command(after_help = examples::FETCH)]
    Fetch(fetch::Args),
    /// Say which keys are present, sound and missing, without reading them through
    #[command(after_help = examples::LIST)]
    List(list::List),
    /// Read the keys through, and hold them against upstream's manifest
    #[command(after_help = examples::VERIFY)]
    Verify(list::Verify),
    /// Make development keys, in upstream's format. Their proofs are forgeable
    #[command(after_help = examples::GENERATE)]
    Generate(Generate),
    /// Compute, from each key, a second file that makes its proofs faster. It takes minutes on a GPU
    #[command(after_help = examples::DERIVE)]
    Derive(Derive),
}

#[derive(clap::Args)]
pub struct Generate {
    /// The kinds to make keys for; `porep` also gets the key for aggregation
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = "porep,snap,window_post,winning_post"
    )]
    kind: Vec<Kind>,

    #[arg(long, value_enum, ignore_case = true, default_value = "2KiB")]
    sector_size: SectorSize,

    /// Also write each new key's derived key, from its trapdoor: much faster than `params derive`
    #[arg(long)]
    derived: bool,

    #[command(flatten)]
    params_dir: ParamsDir,

    /// Print the files' paths as a JSON array
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hardware: Hardware,
}

#[derive(clap::Args)]
pub struct Derive {
    /// The kinds to derive keys for; PoSt gains little
    #[arg(long, value_enum, value_delimiter = ',', default_value = "porep,snap")]
    kind: Vec<Kind>,

    #[arg(long, value_enum, ignore_case = true)]
    sector_size: SectorSize,

    #[command(flatten)]
    params_dir: ParamsDir,

    /// Accept keys that are not the network's, and generate missing ones
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    dev_params: bool,

    /// Print the files' paths as a JSON array
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hardware: Hardware,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Fetch(args) => args.run(),
            Self::List(args) => args.run(),
            Self::Verify(args) => args.run(),
            Self::Generate(args) => {
                // The default folder is where a node looks for the network's keys.
                if args.params_dir.params_dir.is_none() {
                    let why =
                        anyhow!("development keys need a folder of their own: give --params-dir");
                    return Err(Exit::Usage.with(why));
                }
                args.hardware.open((&args, args.params_dir.select(true)))
            }
            Self::Derive(args) => {
                args.hardware.open((&args, args.params_dir.select(args.dev_params)))
            }
        }
    }
}

/// Prints each path as soon as its file is made, or all together as JSON.
fn print_made(mut paths: impl Iterator<Item = Result<PathBuf>>, json: bool) -> Result<()> {
    match json {
        true => output::json(&paths.collect::<Result<Vec<_>>>()?),
        false => paths.try_for_each(|path| output::line(path?.display())),
    }
}

impl WithBackend for (&Generate, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        let circuits = args.kind.iter().map(|&kind| Circuit { kind, size: args.sector_size });
        if args.derived {
            // A key whose trapdoor is gone is reported before minutes go to another.
            for circuit in circuits.clone() {
                keys.inspect_pair(circuit).map_err(|error| Exit::Keys.with(error))?;
            }
        }
        let generate = |circuit: Circuit| {
            if args.derived {
                keys.generate_pair(circuit, &backend)?;
            } else if keys.inspect(circuit).map_err(|error| Exit::Keys.with(error))?.is_none() {
                keys.open(circuit, &backend)?;
            }
            if circuit.kind == Kind::Porep {
                keys.ensure_srs()?;
            }
            keys.params_path(circuit)
        };
        let paths = circuits.flat_map(|circuit| {
            iter::once(generate(circuit)).chain(args.derived.then(|| keys.derived_path(circuit)))
        });
        print_made(paths, args.json)
    }
}

impl WithBackend for (&Derive, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        let circuits = args.kind.iter().map(|&kind| Circuit { kind, size: args.sector_size });
        // A missing key is reported before minutes go to another.
        for circuit in circuits.clone() {
            keys.inspect(circuit).map_err(|error| Exit::Keys.with(error))?;
        }
        let derive = |circuit: Circuit| {
            let bar = progress::bar("transforms");
            bar.set_length(DERIVE_STEPS);
            keys.derive(circuit, &backend, || bar.inc(1))?;
            keys.derived_path(circuit)
        };
        print_made(circuits.map(derive), args.json)
    }
}
