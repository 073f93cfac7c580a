//! `proofd params`

mod fetch;
mod folder;
mod list;

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use clap::builder::BoolishValueParser;
use tracing::info;

pub use self::{
    fetch::{Source, estimates},
    folder::ParamsDir,
};
use super::{examples, output};
use crate::{
    backend::Backend,
    exit::Exit,
    filecoin::{Circuit, Kind, SectorSize},
    groth16::DERIVE_STEPS,
    hardware::Hardware,
    keys::{KeyFolder, KeyId},
    progress,
    worker::WithBackend,
};

/// The default of a `--kind` that takes a list.
pub const EVERY_KIND: &str = "porep,snap,window_post,winning_post";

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
    /// Compute from each key a derived one, which proves faster and needs no other file. It takes minutes on a GPU, and resumes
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
        default_value = EVERY_KIND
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
    /// The kinds to derive keys for; `window_post` gains a tenth too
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
    pub fn params_dir(&self) -> &ParamsDir {
        match self {
            Self::Fetch(args) => &args.source.folder.params_dir,
            Self::List(list) | Self::Verify(list::Verify { list, .. }) => &list.folder.params_dir,
            Self::Generate(args) => &args.params_dir,
            Self::Derive(args) => &args.params_dir,
        }
    }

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
                args.hardware.open(true, (&args, KeyFolder::new(true)))
            }
            Self::Derive(args) => {
                args.hardware.open(args.dev_params, (&args, KeyFolder::new(args.dev_params)))
            }
        }
    }
}

/// Prints each circuit's paths as soon as its files are made, or all together as JSON.
fn print_made(mut made: impl Iterator<Item = Result<Vec<PathBuf>>>, json: bool) -> Result<()> {
    match json {
        true => output::json(&made.collect::<Result<Vec<_>>>()?.concat()),
        false => made
            .try_for_each(|paths| paths?.iter().try_for_each(|path| output::line(path.display()))),
    }
}

fn bad_keys(error: anyhow::Error) -> anyhow::Error {
    Exit::Keys.with(error)
}

/// Makes a circuit's development keys, with the derived one for a `pair`, and returns their paths.
pub fn generate(
    keys: &KeyFolder,
    circuit: Circuit,
    pair: bool,
    backend: &impl Backend,
) -> Result<Vec<PathBuf>> {
    match pair {
        true => keys.generate_pair(circuit, backend)?,
        false => drop(keys.generate(circuit, backend)?),
    }
    let public = Some(keys.params_path(circuit)?).filter(|path| path.exists());
    let is_alone = public.is_none();
    let derived = (pair || is_alone).then_some(keys.derived_path(circuit)?);
    if derived.is_some() {
        keys.check_derived(circuit).map_err(bad_keys)?;
    }
    keys.write_verifying_key(KeyId { circuit, derived: is_alone }).map_err(bad_keys)?;
    if circuit.kind == Kind::Porep {
        keys.generate_srs()?;
        keys.read_srs()?;
    }
    Ok(public.into_iter().chain(derived).collect())
}

/// Derives a circuit's key unless it is derived already, shows the progress, and checks the file.
pub fn derive(keys: &KeyFolder, circuit: Circuit, backend: &impl Backend) -> Result<PathBuf> {
    if keys.is_to_derive(circuit)? {
        keys.generate(circuit, backend)?;
        let bar = progress::bar("steps").with_message(format!("steps of the {circuit} key"));
        bar.set_length(DERIVE_STEPS.into());
        keys.derive(circuit, backend, |steps| {
            bar.set_position(steps.into());
            if bar.is_hidden() {
                info!("deriving the {circuit} key: {steps} of {DERIVE_STEPS} steps are done");
            }
        })?;
    }
    keys.check_derived(circuit).map_err(bad_keys)?;
    keys.derived_path(circuit)
}

impl WithBackend for (&Generate, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        let circuits = args.kind.iter().map(|&kind| Circuit { kind, size: args.sector_size });
        // A file that is in the way is reported before minutes go to another key.
        for circuit in circuits.clone() {
            keys.check_before_generating(circuit, args.derived).map_err(bad_keys)?;
        }
        let made = circuits.map(|circuit| generate(&keys, circuit, args.derived, &backend));
        print_made(made, args.json)
    }
}

impl WithBackend for (&Derive, KeyFolder) {
    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (args, keys) = self;
        let circuits = args.kind.iter().map(|&kind| Circuit { kind, size: args.sector_size });
        // A missing key is reported before minutes go to another.
        for circuit in circuits.clone() {
            keys.check_before_deriving(circuit).map_err(bad_keys)?;
        }
        print_made(circuits.map(|circuit| Ok(vec![derive(&keys, circuit, &backend)?])), args.json)
    }
}
