//! `proofd prove`

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};
use indicatif::ProgressBar;

use super::{client::Remote, input::Sector, output};
use crate::{
    api::http::Job,
    client::{News, succeeded},
    progress,
    queue::JobStatus,
    values::duration,
};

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

    /// How long to wait for a service that has answered once, and is then down, full or unable to prove [default: no limit]
    #[arg(long, env = "PROOFD_RETRY_TIMEOUT", value_name = "TIME", value_parser = duration)]
    retry_timeout: Option<Duration>,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (client, request) = (self.remote.client()?, self.sector.read_request(&self.file)?);
        let (bar, retry_timeout) = (Bar::new(), self.retry_timeout.unwrap_or(Duration::MAX));
        let job = client.follow(&request, retry_timeout, |news| match news {
            News::Submitted(job) | News::Progress(job) => bar.show(job),
            News::Trouble(trouble) => bar.0.suspend(|| output::note(format!("Waiting: {trouble}"))),
        })?;
        drop(bar);
        if !self.json {
            return print_proof(job);
        }
        output::json(&job)?;
        succeeded(job).map(drop)
    }
}

/// A job's progress, on a terminal.
pub struct Bar(ProgressBar);

impl Bar {
    pub fn new() -> Self {
        Self(progress::bar("partitions"))
    }

    pub fn show(&self, job: &Job) {
        let is_queued = job.status == JobStatus::Queued;
        self.0.set_message(if is_queued { "partitions, queued" } else { "partitions" });
        self.0.set_length(job.progress.partitions as u64);
        self.0.set_position(job.progress.partitions_done as u64);
    }
}

/// Prints an ended job's proof, or fails with the reason that it has none.
pub fn print_proof(job: Job) -> Result<()> {
    let job = succeeded(job)?;
    output::note(format_args!(
        "Upstream's verifier accepted the proof of job {} after {:.1} s:",
        job.id,
        job.timings.total_ms as f64 / 1e3
    ));
    output::line(job.proof.context("the job has no proof")?)
}
