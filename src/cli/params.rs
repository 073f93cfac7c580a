//! `proofd params`

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::hardware::{Hardware, WithBackends};
use crate::{
    backend::Backend,
    filecoin::{Circuit, KeyFolder, Kind, SectorSize},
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

impl Command {
    pub fn run(self) -> Result<()> {
        let Self::Generate(args) = self;
        // The default folder is where a node looks for the network's keys.
        args.params_dir
            .params_dir
            .as_ref()
            .context("development keys need a folder of their own: give --params-dir")?;
        args.hardware.open((&args, args.params_dir.select(true)))
    }
}

impl WithBackends for (&Generate, KeyFolder) {
    fn run<B: Backend>(self, backends: Vec<B>, _: u64) -> Result<()> {
        let (args, keys) = self;
        for &kind in &args.kind {
            let circuit = Circuit { kind, size: args.sector_size };
            if keys.inspect(circuit)?.is_none() {
                keys.open(circuit, &backends[0])?;
            }
            if kind == Kind::Porep {
                keys.ensure_srs()?;
            }
            println!("{}", keys.params_path(circuit)?.display());
        }
        Ok(())
    }
}
