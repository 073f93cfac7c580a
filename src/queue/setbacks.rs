//! The jobs that have met a fault here, and when this replica tries each again.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::{filecoin::Kind, health::pause_after_fault};

/// How long a setback is remembered after its pause. A job that is not retried by then has ended elsewhere.
const MEMORY: Duration = Duration::from_hours(1);

struct Setback {
    count: u32,
    retry: Instant,
}

#[derive(Default)]
pub struct Setbacks(Mutex<HashMap<Uuid, Setback>>);

impl Setbacks {
    /// Pauses a job for at least `least`, and returns for how long.
    pub(super) fn add(&self, job: Uuid, kind: Kind, least: Duration) -> Duration {
        let (mut all, now) = (self.0.lock(), Instant::now());
        let setback = all.entry(job).or_insert(Setback { count: 0, retry: now });
        let pause = least.max(pause_after_fault(kind, setback.count));
        (setback.count, setback.retry) = (setback.count + 1, now + pause);
        pause
    }

    pub(super) fn has(&self, job: Uuid) -> bool {
        self.0.lock().contains_key(&job)
    }

    pub(super) fn forget(&self, job: Uuid) {
        self.0.lock().remove(&job);
    }

    /// The jobs whose pauses have not ended.
    pub(super) fn paused(&self) -> Vec<Uuid> {
        let (mut all, now) = (self.0.lock(), Instant::now());
        all.retain(|_, setback| now < setback.retry + MEMORY);
        all.iter().filter(|(_, setback)| now < setback.retry).map(|(&job, _)| job).collect()
    }

    /// Ends every pause, since something has been mended.
    pub(super) fn end_pauses(&self) {
        self.0
            .lock()
            .values_mut()
            .for_each(|setback| setback.retry = setback.retry.min(Instant::now()));
    }
}
