//! `proofd sample`

use anyhow::{Result, ensure};

use super::output;
use crate::{
    exit::Exit,
    filecoin::{Circuit, Kind, ProofType, SectorSize, sample::Sample},
};

/// Which requests to make.
#[derive(clap::Args)]
pub struct SampleFlags {
    #[arg(long, value_enum, default_value = "porep")]
    kind: Kind,

    #[arg(long, value_enum, ignore_case = true, default_value = "2KiB")]
    sector_size: SectorSize,

    /// A type's name or number, in place of --sector-size and the network's current version
    #[arg(long, conflicts_with = "sector_size", value_name = "TYPE")]
    registered_proof: Option<String>,

    /// For window_post: the number of sectors [default: one full partition]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    sectors: Option<u32>,

    /// For window_post: prove this partition alone
    #[arg(long, value_name = "K")]
    partition_index: Option<u32>,

    /// For porep and snap: a sector whose data is all zeros, as a committed-capacity sector's is
    #[arg(long)]
    pub empty: bool,
}

impl SampleFlags {
    pub fn sample(&self, seed: u64) -> Result<Sample> {
        self.chosen(seed).map_err(|error| Exit::Usage.with(error))
    }

    fn chosen(&self, seed: u64) -> Result<Sample> {
        let proof_type = match &self.registered_proof {
            Some(text) => ProofType::find(self.kind, text)?,
            None => ProofType::current(Circuit { kind: self.kind, size: self.sector_size }),
        };
        ensure!(
            self.kind == Kind::WindowPost || self.sectors.or(self.partition_index).is_none(),
            "--sectors and --partition-index are for --kind window_post"
        );
        ensure!(!self.kind.is_post() || !self.empty, "--empty is for --kind porep or snap");
        let sectors = self.sectors.map(|sectors| sectors as usize);
        Ok(Sample {
            sectors,
            partition_index: self.partition_index,
            empty: self.empty,
            ..Sample::new(proof_type, seed)
        })
    }
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: SampleFlags,

    /// The same seed gives the same request
    #[arg(long, default_value_t = 0)]
    seed: u64,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut request = self.choice.sample(self.seed)?.request()?;
        request.push(b'\n');
        output::bytes(&request)
    }
}
