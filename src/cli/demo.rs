//! `proofd demo`

use std::time::Duration;

use anyhow::Result;

use super::{output, prove};
use crate::{
    child_service::ChildService,
    filecoin::{Circuit, Kind, ProofType, SectorSize, sample::Sample},
    hardware::Hardware,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    hardware: Hardware,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let service = ChildService::start(&self.hardware, None)?;
        let circuit = Circuit { kind: Kind::WinningPost, size: SectorSize::KiB2 };
        let request = Sample::new(ProofType::current(circuit), rand::random()).request()?;
        let client = service.client()?;
        output::note(format_args!(
            "Posting a {circuit} to {}/proofs; the service first makes a development key for it.",
            client.shown_url()
        ));
        let bar = prove::Bar::new();
        let job = client.follow_once(&request, Duration::MAX, |job| bar.show(job))?;
        drop(bar);
        prove::print_proof(job)
    }
}
