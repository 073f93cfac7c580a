//! `proofd bench`

mod also;
mod report;
mod workload;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::Result;
use rayon::prelude::*;

use self::{
    also::{Also, Stream},
    report::{Report, Run},
    workload::Workload,
};
use super::{client::Credentials, input::Sector, output, sample::SampleFlags};
use crate::{
    api::http::Job,
    child_service::ChildService,
    client::{Client, succeeded},
    exit::Exit,
    filecoin::{Request, sample::Sample},
    hardware::Hardware,
};

const SAMPLE_FLAGS: [&str; 4] = ["kind", "sector_size", "registered_proof", "empty"];
const EMPTY_HELP: &str =
    "For porep and snap: after the sectors of data, time empty ones too, and report both";

#[derive(clap::Args)]
#[command(mut_arg("empty", |flag| flag.help(EMPTY_HELP)))]
pub struct Args {
    #[command(flatten)]
    choice: SampleFlags,

    /// Post this request, c1.json or bare C1 output every time, in place of a different sample each time; - for standard input
    #[arg(conflicts_with_all = SAMPLE_FLAGS)]
    file: Option<PathBuf>,

    /// The same as FILE
    #[arg(long, value_name = "FILE", conflicts_with = "file", conflicts_with_all = SAMPLE_FLAGS)]
    input: Option<PathBuf>,

    #[command(flatten)]
    sector: Sector,

    /// How many proofs to time at each concurrency, after one that loads the key
    #[arg(long, default_value_t = 10, value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,

    /// How many jobs to keep in flight; a list sweeps
    #[arg(long, value_delimiter = ',', default_value = "3", value_name = "N,...", value_parser = clap::value_parser!(u32).range(1..))]
    concurrency: Vec<u32>,

    /// Meanwhile post a job of each of these kinds at an interval, such as winning_post:1s, with no proof to load its key first [default interval: 30s]
    #[arg(long, value_delimiter = ',', value_name = "KIND[:EVERY],...", value_parser = Also::parse)]
    also: Vec<Also>,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    /// Measure a running service, in place of one started with --dev-params
    #[arg(long, env = "PROOFD_URL", hide_env_values = true)]
    url: Option<String>,

    #[command(flatten)]
    credentials: Credentials,

    /// The started service's keys [default: a temporary folder]
    #[arg(long, env = "PROOFD_PARAMS_DIR", value_name = "DIR")]
    params_dir: Option<PathBuf>,

    #[command(flatten)]
    hardware: Hardware,
}

/// Proves one request, with no retry. Any trouble ends a run, since a second try would spoil its times.
fn prove(client: &Client, request: &[u8], watch: impl FnMut(&Job)) -> Result<Job> {
    succeeded(client.follow_once(request, Duration::MAX, watch)?)
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (requests, streams) = self.requests()?;
        let empty_requests = self.choice.empty.then(|| self.samples(true)).transpose()?;
        let (client, _service) = match &self.url {
            Some(url) => (self.credentials.client(url)?, None),
            None => {
                let service = ChildService::start(&self.hardware, self.params_dir.as_deref())?;
                (service.client()?, Some(service))
            }
        };
        let start = Instant::now();
        let kind = prove(&client, &requests[0], |_| ())?.kind;
        let first_proof_seconds = start.elapsed().as_secs_f64();
        let sweep = |requests: &[Vec<u8>]| -> Result<Vec<Run>> {
            let proofs = self.count as usize;
            let workload = Workload { client: &client, kind, proofs, requests, streams: &streams };
            self.concurrency.iter().map(|&jobs| workload.measure(jobs)).collect()
        };
        let report = Report {
            first_proof_seconds,
            provers: client.status()?.provers.into_iter().map(|prover| prover.name).collect(),
            runs: sweep(&requests)?,
            empty_runs: empty_requests.as_deref().map(sweep).transpose()?,
        };
        match self.json {
            true => output::json(&report),
            false => output::line(report.table()),
        }
    }

    /// A different request for each main job of a run, and one more to load the key.
    fn samples(&self, empty: bool) -> Result<Vec<Vec<u8>>> {
        let seeds = (0..=u64::from(self.count)).into_par_iter();
        seeds.map(|seed| Sample { empty, ..self.choice.sample(seed)? }.request()).collect()
    }

    /// The main jobs' requests, and those of `--also`.
    fn requests(&self) -> Result<(Vec<Vec<u8>>, Vec<Stream>)> {
        let Some(file) = self.file.as_ref().or(self.input.as_ref()) else {
            let streams = Stream::all(&self.also, self.choice.sample(0)?.proof_type.circuit)?;
            return Ok((self.samples(false)?, streams));
        };
        let request = self.sector.read_request(file)?;
        let mut streams = Vec::new();
        if !self.also.is_empty() {
            let parsed = Request::parse(&request).map_err(|error| Exit::Input.with(error))?;
            streams = Stream::all(&self.also, parsed.statement.circuit())?;
        }
        Ok((vec![request], streams))
    }
}
