//! `proofd params`

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::BoolishValueParser;

use super::{hardware::Hardware, prove::progress_bar};
use crate::{
    backend::Backend,
    filecoin::{Circuit, KeyFolder, Kind, SectorSize},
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

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make development keys, in upstream's format. Their proofs are forgeable
    Generate(Generate),
    /// Compute, from each key, a second file that makes its proofs faster. It takes minutes on a GPU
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

    #[command(flatten)]
    params_dir: ParamsDir,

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

    #[command(flatten)]
    hardware: Hardware,
}

impl Command {
    pub fn run(self) -> Result<()> {
        match self {
            Self::Generate(args) => {
                // The default folder is where a node looks for the network's keys.
                let dir = args.params_dir.params_dir.as_ref();
                dir.context("development keys need a folder of their own: give --params-dir")?;
                args.hardware.open((&args, args.params_dir.select(true)))
            }
            Self::Derive(args) => {
                args.hardware.open((&args, args.params_dir.select(args.dev_params)))
            }
        }
    }
}

impl WithBackend for (&Generate, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        for &kind in &args.kind {
            let circuit = Circuit { kind, size: args.sector_size };
            if keys.inspect(circuit)?.is_none() {
                keys.open(circuit, &backend)?;
            }
            if kind == Kind::Porep {
                keys.ensure_srs()?;
            }
            println!("{}", keys.params_path(circuit)?.display());
        }
        Ok(())
    }
}

impl WithBackend for (&Derive, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        let circuits = args.kind.iter().map(|&kind| Circuit { kind, size: args.sector_size });
        // A missing key is reported before minutes go to another.
        circuits.clone().try_for_each(|circuit| keys.inspect(circuit).map(drop))?;
        for circuit in circuits {
            let bar = progress_bar("transforms");
            bar.set_length(DERIVE_STEPS);
            keys.derive(circuit, &backend, || bar.inc(1))?;
            bar.finish_and_clear();
            println!("{}", keys.derived_path(circuit)?.display());
        }
        Ok(())
    }
}
