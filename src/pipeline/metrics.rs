//! The service's figures, for Prometheus.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use clap::ValueEnum;
use parking_lot::Mutex;
use prometheus_client::{
    encoding::text::{encode_eof, encode_registry},
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::{ConstGauge, Gauge},
        histogram::{Histogram, exponential_buckets},
        info::Info,
    },
    registry::Registry,
};

use super::{
    denials::Denial, identity::Identity, miners::MinerCounts, refusals::Refusal, status::Status,
};
use crate::{
    filecoin::Kind,
    health::{Dependency, Fault},
    log,
    provers::ProverState,
    queue::{Job, JobStatus, name},
};

type Labels = Vec<(&'static str, String)>;

pub struct Metrics {
    registry: Registry,
    ended: Family<Labels, Counter>,
    stages: Family<Labels, Histogram, fn() -> Histogram>,
    refused: Family<Labels, Counter>,
    denied: Family<Labels, Counter>,
    setbacks: Family<Labels, Counter>,
    miners: MinerCounts,
    /// When each recent job succeeded, oldest first.
    successes: Mutex<VecDeque<Instant>>,
}

impl Default for Metrics {
    fn default() -> Self {
        let (mut registry, ended) = (Registry::with_prefix("proofd"), Family::default());
        // From 4 ms to over an hour.
        let histogram: fn() -> Histogram =
            || Histogram::new(exponential_buckets(1.0 / 256.0, 2.0, 21));
        let stages = Family::new_with_constructor(histogram);
        registry.register("jobs_ended", "Jobs that have ended", ended.clone());
        registry.register(
            "stage_seconds",
            "The timings of the jobs that succeeded",
            stages.clone(),
        );
        let refused = Family::default();
        registry.register("submissions_refused", "Submissions that got no job", refused.clone());
        let denied = Family::default();
        registry.register("calls_denied", "Calls that were not let in", denied.clone());
        let setbacks = Family::default();
        registry.register(
            "job_setbacks",
            "Jobs that met a fault, and were queued again",
            setbacks.clone(),
        );
        let (miners, successes) = Default::default();
        Self { registry, ended, stages, refused, denied, setbacks, miners, successes }
    }
}

impl Metrics {
    pub fn count(&self, job: &Job) {
        let labels =
            |label: &'static str, value: String| vec![("kind", name(job.kind)), (label, value)];
        self.ended.get_or_create(&labels("status", name(job.status()))).inc();
        self.miners.count(job);
        if job.status() != JobStatus::Succeeded {
            return;
        }
        self.successes.lock().push_back(Instant::now());
        self.proofs_last_hour();
        for (stage, ms) in job.timings.by_stage() {
            self.stages.get_or_create(&labels("stage", stage.into())).observe(ms as f64 / 1e3);
        }
    }

    /// How many jobs have succeeded in the last hour. Also forgets older successes.
    pub fn proofs_last_hour(&self) -> usize {
        let successes = &mut *self.successes.lock();
        let old = successes.partition_point(|time| time.elapsed() > Duration::from_hours(1));
        successes.drain(..old);
        successes.len()
    }

    pub(super) fn count_refusal(&self, refusal: &Refusal) {
        let labels = vec![("kind", refusal.kind_name()), ("code", refusal.code.clone())];
        self.refused.get_or_create(&labels).inc();
    }

    pub(super) fn count_setback(&self, kind: Kind, fault: &Fault) {
        self.setbacks
            .get_or_create(&vec![("kind", name(kind)), ("dependency", name(fault.dependency))])
            .inc();
    }

    pub(super) fn count_denial(&self, denial: &Denial) {
        let labels = vec![("protocol", name(denial.protocol)), ("reason", name(denial.reason))];
        self.denied.get_or_create(&labels).inc();
    }

    /// How many jobs have ended with `status` since this process started.
    pub fn ended(&self, status: JobStatus) -> u64 {
        let labels = |kind: &Kind| vec![("kind", name(kind)), ("status", name(status))];
        let counters =
            Kind::value_variants().iter().filter_map(|kind| self.ended.get(&labels(kind)));
        counters.map(|counter| counter.get()).sum()
    }

    /// Encodes all the metrics in the OpenMetrics text format.
    pub fn encode(&self, status: &Status, identity: &Identity) -> Result<String, std::fmt::Error> {
        let mut now = Registry::with_prefix("proofd");
        let gauges = [
            ("jobs_queued", "Jobs that wait for admission", status.queued as u64),
            (
                "jobs_stranded",
                "Waiting jobs that no prover can take",
                status.stranded.values().sum::<usize>() as u64,
            ),
            ("jobs_running", "Jobs that run in this process", status.running as u64),
            (
                "sealing_paused",
                "Whether this process starts only PoSts",
                status.sealing_paused.into(),
            ),
            (
                "posts_volatile",
                "PoSts that are only in this process's memory",
                status.volatile_posts as u64,
            ),
            ("job_budget_bytes", "The host memory that jobs share", status.job_budget_bytes),
            ("job_used_bytes", "The host memory that jobs have taken", status.job_used_bytes),
            (
                "host_bytes",
                "The host memory in use, workers included",
                status.host_bytes.unwrap_or(0),
            ),
        ];
        for (name, help, value) in gauges {
            now.register(name, help, ConstGauge::new(value));
        }
        let (busy, uploaded, restarts) = (
            Family::<Labels, Counter<f64>>::default(),
            Family::<Labels, Counter>::default(),
            Family::<Labels, Counter>::default(),
        );
        let [ready, canary, others] = [(); 3].map(|()| Family::<Labels, Gauge>::default());
        for (index, prover) in status.provers.iter().enumerate() {
            let labels = vec![("prover", index.to_string())];
            busy.get_or_create(&labels).inc_by(prover.busy_ms as f64 / 1e3);
            uploaded.get_or_create(&labels).inc_by(prover.uploaded_bytes);
            restarts.get_or_create(&labels).inc_by(prover.restarts);
            ready.get_or_create(&labels).set((prover.state == ProverState::Ready).into());
            canary.get_or_create(&labels).set(prover.canary_fault.is_some().into());
            if let Some(bytes) = prover.others_bytes {
                others.get_or_create(&labels).set(bytes as i64);
            }
        }
        now.register("prover_busy_seconds", "A prover's time in tasks", busy);
        now.register(
            "prover_uploaded_bytes",
            "Bytes copied from the host to a prover's device",
            uploaded,
        );
        now.register("prover_restarts", "Workers that a prover has lost", restarts);
        now.register(
            "prover_ready",
            "Whether a prover is in service, with its keys preloaded",
            ready,
        );
        now.register(
            "prover_canary_failing",
            "Whether a prover's last sample WinningPoSt failed",
            canary,
        );
        now.register("prover_others_bytes", "What other programs hold of a prover's GPU", others);
        now.register(
            "backend",
            "What the service proves on",
            Info::new(vec![("backend", status.backend.clone())]),
        );

        let (proofs, seconds) =
            (Family::<Labels, Counter>::default(), Family::<Labels, Counter<f64>>::default());
        for (miner, kind, tally) in self.miners.seen_by(identity) {
            let labels = vec![("miner", miner), ("kind", name(kind))];
            proofs.get_or_create(&labels).inc_by(tally.proofs);
            seconds.get_or_create(&labels).inc_by(tally.prove_ms as f64 / 1e3);
        }
        now.register("miner_proofs", "Each miner's jobs that have succeeded", proofs);
        now.register("miner_prover_seconds", "The provers' time on each miner's jobs", seconds);

        let usable = Family::<Labels, Gauge>::default();
        for key in &status.keys {
            let labels = vec![("kind", name(key.kind)), ("sector_size", key.sector_size.clone())];
            usable.get_or_create(&labels).set(key.fault.is_none().into());
        }
        now.register("key_usable", "Whether the jobs of a key that is here can be proved", usable);
        let faulty = Family::<Labels, Gauge>::default();
        for dependency in [Dependency::DataDisk, Dependency::KeyDisk, Dependency::Database] {
            let has_fault = status.faults.iter().any(|fault| fault.dependency == dependency);
            faulty.get_or_create(&vec![("dependency", name(dependency))]).set(has_fault.into());
        }
        now.register("dependency_faulty", "Whether a disk or the database has a fault", faulty);
        let dropped = ConstCounter::new(log::dropped_lines());
        now.register("log_lines_dropped", "Lines that the log's reader was too slow for", dropped);

        let mut text = String::new();
        encode_registry(&mut text, &self.registry)?;
        encode_registry(&mut text, &now)?;
        encode_eof(&mut text)?;
        Ok(text)
    }
}
