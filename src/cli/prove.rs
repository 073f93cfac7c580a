//! `proofd prove`

use std::{
    fs,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use super::client::Client;

#[derive(clap::Args)]
pub struct Args {
    /// The body of a POST /proofs, or - for standard input
    file: PathBuf,

    /// The service
    #[arg(long, env = "PROOFD_URL", default_value = "http://127.0.0.1:9830")]
    url: String,
}

impl Args {
    pub fn run(self) -> Result<()> {
        print_proof(&self.url, &read_request(&self.file)?)
    }
}

pub fn read_request(file: &Path) -> Result<Vec<u8>> {
    if file != Path::new("-") {
        return fs::read(file).with_context(|| format!("cannot read {}", file.display()));
    }
    let mut request = Vec::new();
    io::stdin().read_to_end(&mut request)?;
    Ok(request)
}

/// A bar on standard error, if that is a terminal.
pub fn progress_bar(unit: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg} {elapsed}")
        .expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(unit)
}

pub fn print_proof(url: &str, request: &[u8]) -> Result<()> {
    let bar = progress_bar("partitions");
    let job = Client::new(url).prove(request, |job| {
        bar.set_length(job.progress.partitions as u64);
        bar.set_position(job.progress.partitions_done as u64);
    });
    bar.finish_and_clear();
    let job = job?;
    eprintln!(
        "Upstream's verifier accepted the proof of job {} after {:.1} s:",
        job.id,
        job.timings.total_ms as f64 / 1e3
    );
    println!("{}", job.proof.context("the job has no proof")?);
    Ok(())
}
