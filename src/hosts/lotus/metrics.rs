//! The worker's Prometheus metrics. Each has the label `miner`.

use std::{sync::Arc, time::Duration};

use prometheus_client::{
    encoding::text::encode,
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use super::{Scheduler, Worker};
use crate::{filecoin::Kind, queue::name};

type Labels = Vec<(&'static str, String)>;
type Histograms = Family<Labels, Histogram, fn() -> Histogram>;

/// How a call for a proof has ended.
#[derive(Clone, Copy, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Ending {
    Proved,
    Skipped,
    Failed,
}

/// The metric families, which all the miners share.
#[derive(Clone)]
pub struct Families {
    serving: Family<Labels, Gauge>,
    open_calls: Family<Labels, Gauge>,
    ended_calls: Family<Labels, Counter>,
    skipped_sectors: Family<Labels, Counter>,
    call_seconds: Histograms,
    read_seconds: Histograms,
}

/// Records one miner's metrics in the shared families.
pub struct Metrics {
    families: Families,
    miner: String,
}

impl Default for Families {
    fn default() -> Self {
        // From 4 ms to over an hour.
        let histogram: fn() -> Histogram =
            || Histogram::new(exponential_buckets(1.0 / 256.0, 4.0, 11));
        Self {
            serving: Family::default(),
            open_calls: Family::default(),
            ended_calls: Family::default(),
            skipped_sectors: Family::default(),
            call_seconds: Family::new_with_constructor(histogram),
            read_seconds: Family::new_with_constructor(histogram),
        }
    }
}

impl Families {
    /// Renders the metrics of all `workers` in the OpenMetrics format.
    pub(super) fn text(&self, workers: &[Arc<Worker>]) -> String {
        workers.iter().for_each(|worker| worker.set_gauges());
        let (own, mut all) = (self.clone(), Registry::with_prefix("proofd_lotus"));
        all.register("serving", "Whether a session has joined, and asks for tasks", own.serving);
        all.register("calls_open", "Calls whose results the miner awaits", own.open_calls);
        all.register("calls_ended", "Calls whose results the miner has", own.ended_calls);
        all.register(
            "sectors_skipped",
            "Sectors that were returned as skipped",
            own.skipped_sectors,
        );
        all.register("call_seconds", "From a call to its result", own.call_seconds);
        all.register("sector_read_seconds", "Finding and reading one sector", own.read_seconds);
        let mut text = String::new();
        encode(&mut text, &all).expect("a string takes any text");
        text
    }
}

impl Metrics {
    /// Creates a miner's counters at zero, so that an alert on a counter's increase sees the first one.
    pub fn new(families: &Families, miner: &str, schedulers: &[Scheduler]) -> Self {
        let metrics = Self { families: families.clone(), miner: miner.into() };
        for &kind in schedulers.iter().flat_map(|scheduler| scheduler.kinds()) {
            let skipped = (kind == Kind::WindowPost).then_some(Ending::Skipped);
            for ending in [Ending::Proved, Ending::Failed].into_iter().chain(skipped) {
                metrics.ended_calls(kind, ending);
            }
        }
        metrics.count_skips(0);
        metrics
    }

    fn labels<const N: usize>(&self, others: [(&'static str, String); N]) -> Labels {
        [("miner", self.miner.clone())].into_iter().chain(others).collect()
    }

    fn ended_calls(&self, kind: Kind, ending: Ending) -> Counter {
        let labels = self.labels([("kind", name(kind)), ("result", name(ending))]);
        self.families.ended_calls.get_or_create(&labels).clone()
    }

    pub fn count_call(&self, kind: Kind, ending: Ending, time: Duration) {
        self.ended_calls(kind, ending).inc();
        let labels = self.labels([("kind", name(kind))]);
        self.families.call_seconds.get_or_create(&labels).observe(time.as_secs_f64());
    }

    pub fn count_skips(&self, sectors: usize) {
        self.families.skipped_sectors.get_or_create(&self.labels([])).inc_by(sectors as u64);
    }

    pub fn time_read(&self, kind: Kind, time: Duration) {
        let labels = self.labels([("kind", name(kind))]);
        self.families.read_seconds.get_or_create(&labels).observe(time.as_secs_f64());
    }
}

impl Worker {
    fn set_gauges(&self) {
        let Families { serving, open_calls, .. } = &self.metrics.families;
        for &scheduler in &self.settings.schedulers {
            let session = self.session(scheduler);
            let labels = self.metrics.labels([("scheduler", scheduler.name().into())]);
            let open =
                if scheduler.is_post() { session.open_posts.len() } else { self.calls.count() };
            serving.get_or_create(&labels).set(session.is_serving().into());
            open_calls.get_or_create(&labels).set(open as i64);
        }
    }
}
