//! How busy each GPU was, and what it waited for when it was not.

use std::{cmp::Reverse, collections::BTreeMap, fmt, ops::Range};

use serde::Serialize;

use super::{Interval, Timeline};

/// The shortest gap that is reported. A shorter one is within the rounding of the lines' times.
const LEAST_GAP_MS: u64 = 2;
const GAPS_SHOWN: usize = 5;

#[derive(Serialize)]
pub struct Gap {
    pub start_ms: u64,
    pub ms: u64,
    /// The stage in which the next task's job spent most of the gap, or `request` if that job had
    /// not arrived.
    pub waited_for: String,
    pub job: String,
}

#[derive(Serialize)]
pub struct Usage {
    pub worker: String,
    pub busy_ms: u64,
    /// The GPU's busy share of the time from the first job's arrival to the last task's end, on any GPU.
    pub busy_share: f64,
    /// The GPU's idle gaps, the longest first.
    pub gaps: Vec<Gap>,
}

#[derive(Serialize)]
pub struct Report {
    pub ms: u64,
    pub gpus: Vec<Usage>,
}

fn gap(time: Range<u64>, job: &[&Interval]) -> Gap {
    let mut causes =
        BTreeMap::from([("request", job[0].time.start.clamp(time.start, time.end) - time.start)]);
    // Tasks wait while their key loads too, and a task's own stages are parts of `gpu`.
    let parts = ["gpu_wait", "upload", "evaluate", "ntt", "msm"];
    for stage in job.iter().filter(|stage| !parts.contains(&&*stage.stage)) {
        *causes.entry(&stage.stage).or_default() += stage.overlap(&time);
    }
    let cause = causes.into_iter().filter(|&(_, ms)| ms > 0).max_by_key(|&(_, ms)| ms);
    let waited_for = cause.map_or("gpu_wait", |(stage, _)| stage).into();
    Gap { start_ms: time.start, ms: time.end - time.start, waited_for, job: job[0].job.clone() }
}

impl From<&Timeline> for Report {
    fn from(timeline: &Timeline) -> Self {
        let mut jobs = BTreeMap::<&str, Vec<&Interval>>::new();
        timeline.intervals.iter().for_each(|stage| jobs.entry(&stage.job).or_default().push(stage));
        let tasks = || timeline.intervals.iter().filter(|stage| stage.stage == "gpu");
        let start = tasks().map(|task| jobs[&*task.job][0].time.start).min().unwrap_or(0);
        let ms = tasks().map(|task| task.time.end - start).max().unwrap_or(0);
        let usage = |worker: &str| {
            let (mut reached, mut busy_ms, mut gaps) = (start, 0, Vec::new());
            for task in tasks().filter(|task| task.field("worker") == Some(worker)) {
                if task.time.start >= reached + LEAST_GAP_MS {
                    gaps.push(gap(reached..task.time.start, &jobs[&*task.job]));
                }
                busy_ms += task.overlap(&(reached..u64::MAX));
                reached = reached.max(task.time.end);
            }
            gaps.sort_by_key(|gap| Reverse(gap.ms));
            Usage {
                worker: worker.into(),
                busy_ms,
                busy_share: busy_ms as f64 / ms.max(1) as f64,
                gaps,
            }
        };
        Self { ms, gpus: timeline.workers().into_iter().map(usage).collect() }
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let seconds = |ms: u64| format!("{:.3} s", ms as f64 / 1e3);
        for Usage { worker, busy_share, gaps, .. } in &self.gpus {
            write!(f, "GPU {worker}: busy {:.1}% of {}", 100.0 * busy_share, seconds(self.ms))?;
            let mut causes = BTreeMap::<&str, u64>::new();
            gaps.iter().for_each(|gap| *causes.entry(&gap.waited_for).or_default() += gap.ms);
            causes
                .iter()
                .try_for_each(|(cause, &ms)| write!(f, "; {} waiting for {cause}", seconds(ms)))?;
            writeln!(f)?;
            for Gap { start_ms, ms, waited_for, job } in gaps.iter().take(GAPS_SHOWN) {
                writeln!(
                    f,
                    "  idle {} at {}, for the {waited_for} of job {job:.8}",
                    seconds(*ms),
                    seconds(*start_ms)
                )?;
            }
        }
        Ok(())
    }
}
