//! `proofd prove`

use std::path::PathBuf;

use anyhow::{Context, Result};

use super::{
    client::{self, Client, Remote},
    input::Sector,
    output,
};
use crate::{api::http::Job, progress, queue::JobStatus};

#[derive(clap::Args)]
pub struct Args {
    /// A request, the c1.json of lotus-bench, or a bare C1 output; - for standard input
    #[arg(default_value = "-")]
    file: PathBuf,

    #[command(flatten)]
    sector: Sector,

    /// Print the job as the API shows it, even if it fails, in place of the proof alone
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (client, request) = (self.remote.client()?, self.sector.read_request(&self.file)?);
        if !self.json {
            return print_proof(&client, &request);
        }
        let job = follow(&client, &request)?;
        output::json(&job)?;
        client::succeeded(job).map(drop)
    }
}

fn follow(client: &Client, request: &[u8]) -> Result<Job> {
    let bar = progress::bar("partitions");
    client.follow(request, |job| {
        bar.set_message(if job.status == JobStatus::Queued {
            "partitions, queued"
        } else {
            "partitions"
        });
        bar.set_length(job.progress.partitions as u64);
        bar.set_position(job.progress.partitions_done as u64);
    })
}

pub fn print_proof(client: &Client, request: &[u8]) -> Result<()> {
    let job = client::succeeded(follow(client, request)?)?;
    output::note(format_args!(
        "Upstream's verifier accepted the proof of job {} after {:.1} s:",
        job.id,
        job.timings.total_ms as f64 / 1e3
    ));
    output::line(job.proof.context("the job has no proof")?)
}
