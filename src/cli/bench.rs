//! `proofd bench`

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use bytesize::ByteSize;
use parking_lot::Mutex;
use serde::Serialize;
use uuid::Uuid;

use super::{
    child::ChildService,
    client::{Client, Credentials},
    hardware::Hardware,
    input::Sector,
    output, progress,
    sample::Choice,
};
use crate::{
    pipeline::{ProverStatus, Status},
    store::Timings,
};

const SAMPLE_FLAGS: [&str; 3] = ["kind", "sector_size", "registered_proof"];

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    choice: Choice,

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

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    /// Measure a running service, in place of one started with --dev-params
    #[arg(long, env = "PROOFD_URL")]
    url: Option<String>,

    #[command(flatten)]
    credentials: Credentials,

    /// The started service's keys [default: a temporary folder]
    #[arg(long, env = "PROOFD_PARAMS_DIR", value_name = "DIR")]
    params_dir: Option<PathBuf>,

    #[command(flatten)]
    hardware: Hardware,
}

#[derive(Serialize)]
struct Report {
    provers: Vec<String>,
    /// From its POST to its proof, with the key's load or generation.
    first_proof_seconds: f64,
    runs: Vec<Run>,
}

#[derive(Serialize)]
struct Run {
    concurrency: u32,
    proofs: usize,
    /// From the first POST to the last proof, over the number of proofs.
    seconds_per_proof: f64,
    latency_p50_seconds: f64,
    latency_p95_seconds: f64,
    latency_max_seconds: f64,
    /// Of reading the latest job, every 5 ms meanwhile.
    get_p99_ms: f64,
    /// Both peaks are since the service started.
    peak_host_bytes: Option<u64>,
    peak_prover_bytes: u64,
    /// The share of the run that the provers spent in tasks.
    busy_share: f64,
    uploaded_bytes_per_proof: u64,
    mean_stage_ms: BTreeMap<String, u64>,
}

fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((percent * values.len()).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0.0)
}

/// The seconds that each read of the `latest` job takes, until the run is `done`.
fn time_reads(
    client: &Client,
    latest: &Mutex<Option<Uuid>>,
    done: impl Fn() -> bool,
) -> Result<Vec<f64>> {
    let mut seconds = Vec::new();
    while !done() {
        thread::sleep(Duration::from_millis(5));
        let (Some(id), start) = (*latest.lock(), Instant::now()) else { continue };
        client.job(id, 0.0)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok(seconds)
}

impl Args {
    pub fn run(self) -> Result<()> {
        let requests = match self.file.as_ref().or(self.input.as_ref()) {
            Some(file) => vec![self.sector.read_request(file)?],
            None => (0..=self.count.into())
                .map(|seed| self.choice.sample(seed)?.request())
                .collect::<Result<_>>()?,
        };
        let (client, _service) = match &self.url {
            Some(url) => (self.credentials.client(url)?, None),
            None => {
                let service = ChildService::start(&self.hardware, self.params_dir.as_deref())?;
                (service.client(), Some(service))
            }
        };
        let start = Instant::now();
        client.prove(&requests[0], |_| ())?;
        let report = Report {
            first_proof_seconds: start.elapsed().as_secs_f64(),
            provers: client.status()?.provers.into_iter().map(|prover| prover.name).collect(),
            runs: self
                .concurrency
                .iter()
                .map(|&jobs| self.measure(&client, &requests, jobs))
                .collect::<Result<_>>()?,
        };
        match self.json {
            true => output::json(&report),
            false => output::line(report.table()),
        }
    }

    fn measure(&self, client: &Client, requests: &[Vec<u8>], concurrency: u32) -> Result<Run> {
        let (proofs, taken, bar) =
            (self.count as usize, AtomicUsize::new(0), progress::bar("proofs"));
        bar.set_length(proofs as u64);
        let latest = Mutex::new(None);
        let keep_posting = || -> Result<Vec<(f64, Timings)>> {
            let turns = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed) + 1);
            let prove = |turn: usize| {
                let start = Instant::now();
                let job = client
                    .prove(&requests[turn % requests.len()], |job| *latest.lock() = Some(job.id))?;
                bar.inc(1);
                Ok((start.elapsed().as_secs_f64(), job.timings))
            };
            turns.take_while(|&turn| turn <= proofs).map(prove).collect()
        };
        let (before, start) = (client.status()?, Instant::now());
        let (results, reads) = thread::scope(|scope| {
            let posters: Vec<_> = (0..concurrency).map(|_| scope.spawn(keep_posting)).collect();
            let reads =
                time_reads(client, &latest, || posters.iter().all(|poster| poster.is_finished()));
            let results =
                posters.into_iter().map(|poster| poster.join().expect("a poster panicked"));
            (results.collect::<Result<Vec<_>>>(), reads)
        });
        let (seconds, after) = (start.elapsed().as_secs_f64(), client.status()?);
        bar.finish_and_clear();

        let (mut latencies, timings): (Vec<f64>, Vec<Timings>) =
            results?.into_iter().flatten().unzip();
        let mut stage_ms = BTreeMap::<String, u64>::new();
        for (stage, ms) in timings.into_iter().flat_map(Timings::by_stage) {
            *stage_ms.entry(stage.into()).or_default() += ms;
        }
        let total = |status: &Status, of: fn(&ProverStatus) -> u64| {
            status.provers.iter().map(of).sum::<u64>()
        };
        let growth = |of: fn(&ProverStatus) -> u64| total(&after, of) - total(&before, of);
        Ok(Run {
            concurrency,
            proofs,
            seconds_per_proof: seconds / proofs as f64,
            latency_p50_seconds: percentile(&mut latencies, 50),
            latency_p95_seconds: percentile(&mut latencies, 95),
            latency_max_seconds: percentile(&mut latencies, 100),
            get_p99_ms: 1e3 * percentile(&mut reads?, 99),
            peak_host_bytes: after.peak_host_bytes,
            peak_prover_bytes: after
                .provers
                .iter()
                .map(|prover| prover.peak_reserved_bytes)
                .max()
                .unwrap_or(0),
            busy_share: growth(|prover| prover.busy_ms) as f64
                / (1e3 * seconds * after.provers.len() as f64),
            uploaded_bytes_per_proof: growth(|prover| prover.uploaded_bytes) / proofs as u64,
            mean_stage_ms: stage_ms
                .into_iter()
                .map(|(stage, ms)| (stage, ms / proofs as u64))
                .collect(),
        })
    }
}

impl Report {
    /// A row for each measure, and a column for each concurrency.
    fn table(&self) -> String {
        let (provers, first) = (self.provers.join(", "), self.first_proof_seconds);
        let mut table = format!("{provers}; first proof after {first:.2} s");
        let mut row = |name: &str, cell: &dyn Fn(&Run) -> String| {
            table += &format!("\n{name:<24}");
            table.extend(self.runs.iter().map(|run| format!("{:>12}", cell(run))));
        };
        row("concurrency", &|run| run.concurrency.to_string());
        row("proofs", &|run| run.proofs.to_string());
        row("seconds per proof", &|run| format!("{:.2}", run.seconds_per_proof));
        row("latency p50 (s)", &|run| format!("{:.2}", run.latency_p50_seconds));
        row("latency p95 (s)", &|run| format!("{:.2}", run.latency_p95_seconds));
        row("latency max (s)", &|run| format!("{:.2}", run.latency_max_seconds));
        row("GET p99 (ms)", &|run| format!("{:.1}", run.get_p99_ms));
        row("peak host memory", &|run| {
            run.peak_host_bytes.map_or("unknown".into(), |bytes| ByteSize(bytes).to_string())
        });
        row("peak prover memory", &|run| ByteSize(run.peak_prover_bytes).to_string());
        row("provers busy", &|run| format!("{:.1}%", 100.0 * run.busy_share));
        row("uploaded per proof", &|run| ByteSize(run.uploaded_bytes_per_proof).to_string());
        for stage in self.runs[0].mean_stage_ms.keys() {
            row(&format!("mean {stage} (ms)"), &|run| run.mean_stage_ms[stage].to_string());
        }
        table
    }
}
