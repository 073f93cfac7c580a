//! `proofd prove`

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressStyle};

use super::client::{Client, Remote};
use crate::filecoin::c1;

#[derive(clap::Args)]
pub struct Args {
    /// The body of a POST /proofs or the c1.json of lotus-bench; - for standard input
    file: PathBuf,

    #[command(flatten)]
    miner: Miner,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        print_proof(&self.remote.client()?, &self.miner.read_request(&self.file)?)
    }
}

#[derive(clap::Args)]
pub struct Miner {
    /// For a c1.json: the miner that sealed the sector. The default is lotus-bench's
    #[arg(long, default_value = "t01000", value_name = "ID")]
    miner_id: String,
}

impl Miner {
    pub fn read_request(&self, path: &Path) -> Result<Vec<u8>> {
        let mut file = Vec::new();
        let read = open_input(path).and_then(|mut input| input.read_to_end(&mut file));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        c1::as_request(file, &self.miner_id)
    }
}

/// A file, or standard input for `-`.
pub fn open_input(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// A bar on standard error, if that is a terminal.
pub fn progress_bar(unit: &'static str) -> ProgressBar {
    let style = ProgressStyle::with_template("{bar:40} {pos}/{len} {msg} {elapsed}")
        .expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_message(unit)
}

pub fn print_proof(client: &Client, request: &[u8]) -> Result<()> {
    let bar = progress_bar("partitions");
    let job = client.prove(request, |job| {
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
