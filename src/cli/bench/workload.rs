//! Posts a run's jobs to a service, and times them.

use std::{
    collections::BTreeMap,
    sync::{
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    thread::{self, ScopedJoinHandle},
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use uuid::Uuid;

use super::{
    also::Stream,
    prove,
    report::{Latencies, Run, percentile, steady_interval},
};
use crate::{
    client::Client, filecoin::Kind, pipeline::Status, progress, provers::ProverStatus,
    queue::Timings,
};

pub struct Workload<'a> {
    pub client: &'a Client,
    /// The main jobs' kind, how many of them a run has, and the requests that they take in turn.
    pub kind: Kind,
    pub proofs: usize,
    pub requests: &'a [Vec<u8>],
    pub streams: &'a [Stream],
}

/// A main job that has its proof.
struct Proved {
    posted: Instant,
    ended: Instant,
    timings: Timings,
}

fn joined<T>(poster: ScopedJoinHandle<T>) -> T {
    poster.join().expect("a poster panicked")
}

/// The most memory that the host, and any one prover, have held.
fn peaks(status: &Status) -> (Option<u64>, u64) {
    let provers = status.provers.iter().map(|prover| prover.peak_reserved_bytes);
    (status.peak_host_bytes, provers.max().unwrap_or(0))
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
        client.job(id)?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    Ok(seconds)
}

impl Workload<'_> {
    /// Proves the main jobs, `concurrency` at a time, with the streams' jobs beside them.
    pub fn measure(&self, concurrency: u32) -> Result<Run> {
        let taken = &AtomicUsize::new(0);
        let (run, further) = thread::scope(|scope| {
            let start = |stream| {
                let (running, stop) = mpsc::channel();
                let post = move || {
                    // A failure spoils the run, so no more main jobs are posted.
                    Stream::post_until(stream, self.client, stop)
                        .inspect_err(|_| taken.store(self.proofs, Ordering::Relaxed))
                };
                (running, scope.spawn(post))
            };
            let (running, posters): (Vec<_>, Vec<_>) = self.streams.iter().map(start).unzip();
            let run = self.measure_main(concurrency, taken);
            drop(running);
            (run, posters.into_iter().map(joined).collect::<Result<Vec<_>>>())
        });
        let (further, mut run) = (further?, run?);
        for (stream, mut latencies) in self.streams.iter().zip(further) {
            run.kinds.push(Latencies::new(stream.kind, &mut latencies));
        }
        // A stream's last job may have raised the peaks after the main jobs ended.
        (run.peak_host_bytes, run.peak_prover_bytes) = peaks(&self.client.status()?);
        Ok(run)
    }

    /// Proves the main jobs, and returns the figures up to their last proof. `taken` counts the turns
    /// to post one.
    fn measure_main(&self, concurrency: u32, taken: &AtomicUsize) -> Result<Run> {
        let Self { client, kind, proofs, requests, .. } = *self;
        let bar = progress::bar("proofs");
        bar.set_length(proofs as u64);
        let latest = Mutex::new(None);
        let keep_posting = || -> Result<Vec<Proved>> {
            let turns = std::iter::repeat_with(|| taken.fetch_add(1, Ordering::Relaxed) + 1);
            let take_turn = |turn: usize| {
                let posted = Instant::now();
                let job = prove(client, &requests[turn % requests.len()], |job| {
                    *latest.lock() = Some(job.id)
                })?;
                let ended = Instant::now();
                bar.inc(1);
                Ok(Proved { posted, ended, timings: job.timings })
            };
            turns.take_while(|&turn| turn <= proofs).map(take_turn).collect()
        };
        let (before, start) = (client.status()?, Instant::now());
        let (results, reads) = thread::scope(|scope| {
            let posters: Vec<_> = (0..concurrency).map(|_| scope.spawn(keep_posting)).collect();
            let reads =
                time_reads(client, &latest, || posters.iter().all(|poster| poster.is_finished()));
            (posters.into_iter().map(joined).collect::<Result<Vec<_>>>(), reads)
        });
        let (watched_seconds, after) = (start.elapsed().as_secs_f64(), client.status()?);
        bar.finish_and_clear();

        let proved: Vec<Proved> = results?.into_iter().flatten().collect();
        let mut ends: Vec<f64> =
            proved.iter().map(|job| (job.ended - start).as_secs_f64()).collect();
        ends.sort_by(f64::total_cmp);
        let mut latencies: Vec<f64> =
            proved.iter().map(|job| (job.ended - job.posted).as_secs_f64()).collect();
        let mut stage_ms = BTreeMap::<String, u64>::new();
        for (stage, ms) in proved.into_iter().flat_map(|job| job.timings.by_stage()) {
            *stage_ms.entry(stage.into()).or_default() += ms;
        }
        let total = |status: &Status, of: fn(&ProverStatus) -> u64| {
            status.provers.iter().map(of).sum::<u64>()
        };
        let growth = |of: fn(&ProverStatus) -> u64| total(&after, of) - total(&before, of);
        let (peak_host_bytes, peak_prover_bytes) = peaks(&after);
        Ok(Run {
            concurrency,
            proofs,
            seconds_per_proof: percentile(&mut ends, 100) / proofs as f64,
            seconds_between_proofs: steady_interval(&ends, concurrency as usize),
            end_seconds: ends,
            latency_p50_seconds: percentile(&mut latencies, 50),
            latency_p95_seconds: percentile(&mut latencies, 95),
            latency_max_seconds: percentile(&mut latencies, 100),
            get_p99_ms: 1e3 * percentile(&mut reads?, 99),
            peak_host_bytes,
            peak_prover_bytes,
            busy_share: growth(|prover| prover.busy_ms) as f64
                / (1e3 * watched_seconds * after.provers.len() as f64),
            uploaded_bytes_per_proof: growth(|prover| prover.uploaded_bytes) / proofs as u64,
            mean_stage_ms: stage_ms
                .into_iter()
                .map(|(stage, ms)| (stage, ms / proofs as u64))
                .collect(),
            kinds: vec![Latencies::new(kind, &mut latencies)],
        })
    }
}
