//! The figures of a benchmark, as JSON and as a table.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use serde::Serialize;

use crate::filecoin::Kind;

#[derive(Serialize)]
pub struct Report {
    pub provers: Vec<String>,
    /// The time from the first job's POST to its proof, including the key's load or generation.
    pub first_proof_seconds: f64,
    /// One run for each concurrency, on sectors of data or on the input file.
    pub runs: Vec<Run>,
    /// With `--empty`: the same runs, of empty sectors.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub empty_runs: Option<Vec<Run>>,
}

/// The figures of one run. Its proofs, latencies and stages are the main kind's, except in `kinds`.
#[derive(Serialize)]
pub struct Run {
    pub concurrency: u32,
    pub proofs: usize,
    /// The time from the first POST to the last proof, divided by the number of proofs.
    pub seconds_per_proof: f64,
    /// The mean time between proofs in the steady state, if the run is long enough to have one.
    pub seconds_between_proofs: Option<f64>,
    /// The time from the first POST to each proof, in order.
    pub end_seconds: Vec<f64>,
    pub latency_p50_seconds: f64,
    pub latency_p95_seconds: f64,
    pub latency_max_seconds: f64,
    /// The 99th percentile of a GET of the latest job, which is repeated every 5 ms during the run.
    pub get_p99_ms: f64,
    /// This peak and the next count from the service's start, and not from the run's.
    pub peak_host_bytes: Option<u64>,
    pub peak_prover_bytes: u64,
    /// The share of the run that the provers spent in tasks.
    pub busy_share: f64,
    /// Like `busy_share`, this includes the work of `--also` up to the main kind's last proof.
    pub uploaded_bytes_per_proof: u64,
    pub mean_stage_ms: BTreeMap<String, u64>,
    /// The latencies of the main kind, then of the kinds of `--also` in their order.
    pub kinds: Vec<Latencies>,
}

/// One kind's times from POST to verified proof.
#[derive(Serialize)]
pub struct Latencies {
    kind: Kind,
    proofs: usize,
    latency_p50_seconds: f64,
    latency_max_seconds: f64,
}

impl Latencies {
    pub fn new(kind: Kind, seconds: &mut [f64]) -> Self {
        Self {
            kind,
            proofs: seconds.len(),
            latency_p50_seconds: percentile(seconds, 50),
            latency_max_seconds: percentile(seconds, 100),
        }
    }
}

pub fn percentile(values: &mut [f64], percent: usize) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get((percent * values.len()).div_ceil(100).saturating_sub(1)).copied().unwrap_or(0.0)
}

/// The mean time from one proof to the next, given the proofs' times in order.
///
/// The first `concurrency` jobs are posted at once. They overtake each other, and if they end
/// together, the next job is prepared while the prover idles. So the count starts at that next job's
/// proof. The last proof does not count, since no later job is prepared beside it. The service
/// prepares just one job ahead, so the proofs before the last are still in the steady state.
pub fn steady_interval(ends: &[f64], concurrency: usize) -> Option<f64> {
    let uneven = if concurrency > 1 { concurrency } else { 0 };
    let [first, between @ .., last_but_one, _] = ends.get(uneven..)? else { return None };
    Some((last_but_one - first) / (between.len() + 1) as f64)
}

impl Report {
    /// A row for each measure, and a column for each run.
    pub fn table(&self) -> String {
        let (provers, first) = (self.provers.join(", "), self.first_proof_seconds);
        let mut table = format!("{provers}; first proof after {first:.2} s");
        if let Some(empty_runs) = &self.empty_runs {
            let cells = |sort: &str, runs: &[Run]| format!("{sort:>12}").repeat(runs.len());
            let (data, empty) = (cells("data", &self.runs), cells("empty", empty_runs));
            table += &format!("\n{:<24}{data}{empty}", "sectors");
        }
        let runs = || self.runs.iter().chain(self.empty_runs.iter().flatten());
        let mut row = |name: &str, cell: &dyn Fn(&Run) -> String| {
            table += &format!("\n{name:<24}");
            table.extend(runs().map(|run| format!("{:>12}", cell(run))));
        };
        row("concurrency", &|run| run.concurrency.to_string());
        row("proofs", &|run| run.proofs.to_string());
        row("seconds per proof", &|run| format!("{:.2}", run.seconds_per_proof));
        row("seconds between proofs", &|run| {
            run.seconds_between_proofs.map_or("unknown".into(), |seconds| format!("{seconds:.2}"))
        });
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
        // A main kind that is alone has these figures in the rows above.
        let kinds = &self.runs[0].kinds;
        if kinds.len() > 1 {
            for (index, Latencies { kind, .. }) in kinds.iter().enumerate() {
                row(&format!("{kind} proofs"), &|run| run.kinds[index].proofs.to_string());
                row(&format!("{kind} p50 (s)"), &|run| {
                    format!("{:.3}", run.kinds[index].latency_p50_seconds)
                });
                row(&format!("{kind} max (s)"), &|run| {
                    format!("{:.3}", run.kinds[index].latency_max_seconds)
                });
            }
        }
        table
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steady_interval_leaves_out_the_first_jobs_and_the_last_proof() {
        let overtaking = [8.0, 9.5, 13.0, 17.0, 21.0, 25.0, 28.0];
        let together = [12.8, 12.9, 13.0, 18.0, 22.0, 26.0, 29.0];
        for ends in [overtaking, together] {
            assert_eq!(steady_interval(&ends, 3), Some(4.0));
            assert_eq!(steady_interval(&ends[..6], 3), Some(4.0));
            assert_eq!([3, 9].map(|jobs| steady_interval(&ends[..5], jobs)), [None; 2]);
        }
    }

    #[test]
    fn jobs_that_come_one_at_a_time_are_steady_from_the_first() {
        assert_eq!(steady_interval(&[5.0, 10.0, 15.0], 1), Some(5.0));
        assert_eq!(steady_interval(&[5.0, 10.0], 1), None);
    }
}
