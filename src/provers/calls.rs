//! The calls that a prover's worker has not answered, and when one of them counts as hung.

use std::{
    collections::BTreeMap,
    mem,
    time::{Duration, Instant},
};

use tracing::Span;
use uuid::Uuid;

use super::task::Task;
use crate::keys::KeyId;

/// A load's time limit, in task timeouts. A load may generate a key, or read tens of GiB from a slow disk.
const LOAD_TIMEOUTS: u32 = 15;
/// A call that streams its key reports each piece, so one that is silent this long is waiting for the disk.
const STREAM_SILENCE: Duration = Duration::from_secs(5);

pub enum CallKind {
    /// Loading a key for the task with this id, which still waits.
    Load {
        task: u64,
        job: Option<Uuid>,
    },
    Evict,
    Prove {
        task: Box<Task>,
        urgency: u8,
        /// The id of the waiting task whose witnesses this call has been told to prefetch.
        ahead: Option<u64>,
    },
}

/// A call that has not been answered.
pub struct WorkerCall {
    pub kind: CallKind,
    pub key: KeyId,
    pub span: Span,
    /// Whether the call's task must run alone on its prover.
    pub alone: bool,
    /// How many workers have been lost under the call's task. Its time limit doubles with each, in case the
    /// task was only slow.
    pub faults: u32,
    pub clock: Clock,
}

/// When a call was made, and for how long it has been silent.
pub struct Clock {
    pub start: Instant,
    heard: Instant,
    /// The time since `heard` for which more urgent calls have held this one up.
    held_up: Duration,
}

impl Clock {
    pub fn start() -> Self {
        let start = Instant::now();
        Self { start, heard: start, held_up: Duration::ZERO }
    }
}

impl WorkerCall {
    /// `None` unless the call proves.
    pub fn urgency(&self) -> Option<u8> {
        match self.kind {
            CallKind::Prove { urgency, .. } => Some(urgency),
            CallKind::Load { .. } | CallKind::Evict => None,
        }
    }

    /// The task that the call proves.
    pub fn task(&self) -> Option<&Task> {
        match &self.kind {
            CallKind::Prove { task, .. } => Some(task),
            CallKind::Load { .. } | CallKind::Evict => None,
        }
    }

    /// `streams` says whether a key is read from its file in every proof.
    fn reads_disk(&self, streams: impl Fn(KeyId) -> bool) -> bool {
        match self.kind {
            CallKind::Load { .. } => true,
            CallKind::Prove { .. } => streams(self.key),
            CallKind::Evict => false,
        }
    }
}

pub struct WorkerCalls {
    /// By the numbers that the worker's messages repeat.
    pub open: BTreeMap<u64, WorkerCall>,
    last_number: u64,
    task_timeout: Duration,
    /// When the keys' disk last had a fault. The time limits of calls that read that disk restart from then.
    excused: Instant,
}

impl WorkerCalls {
    pub fn new(task_timeout: Duration) -> Self {
        Self { open: BTreeMap::new(), last_number: 0, task_timeout, excused: Instant::now() }
    }

    /// Records a call, and returns its number.
    pub fn add(&mut self, call: WorkerCall) -> u64 {
        self.last_number += 1;
        self.open.insert(self.last_number, call);
        self.last_number
    }

    pub fn use_key(&self, key: KeyId) -> bool {
        self.open.values().any(|call| call.key == key)
    }

    /// Notes a sign of life from a call. Less urgent calls may have been held up by it, so that time is
    /// not counted against them.
    pub fn hear(&mut self, number: u64) {
        let Some(call) = self.open.get_mut(&number) else { return };
        let (now, urgency) = (Instant::now(), call.urgency());
        let since = mem::replace(&mut call.clock.heard, now);
        call.clock.held_up = Duration::ZERO;
        for other in self.open.values_mut() {
            if other.urgency().is_some() && other.urgency() < urgency {
                other.clock.held_up += now - since.max(other.clock.heard);
            }
        }
    }

    pub fn excuse_disk_calls(&mut self) {
        self.excused = Instant::now();
    }

    /// The tasks whose keys `streams`, and which have not been heard of for a while.
    pub fn silent_streams(&self, streams: impl Fn(KeyId) -> bool) -> impl Iterator<Item = &Task> {
        let is_silent = move |call: &&WorkerCall| {
            streams(call.key) && call.clock.heard.elapsed() > STREAM_SILENCE
        };
        self.open.values().filter(is_silent).filter_map(WorkerCall::task)
    }

    /// How long a call may be silent, not counting the time that more urgent calls hold it up.
    fn time_limit(&self, call: &WorkerCall) -> Duration {
        let timeouts = if matches!(call.kind, CallKind::Load { .. }) { LOAD_TIMEOUTS } else { 1 };
        self.task_timeout.saturating_mul(timeouts << call.faults)
    }

    /// The time limit that a hung call has exceeded, if any call has hung.
    pub fn overdue(&self, streams: impl Fn(KeyId) -> bool) -> Option<Duration> {
        let most_urgent = self.open.values().filter_map(WorkerCall::urgency).max();
        let runs = |call: &&WorkerCall| call.urgency().is_none() || call.urgency() == most_urgent;
        let is_late = |call: &&WorkerCall| {
            let Clock { heard, held_up, .. } = call.clock;
            let since = if call.reads_disk(&streams) { heard.max(self.excused) } else { heard };
            since.elapsed().saturating_sub(held_up) > self.time_limit(call)
        };
        self.open.values().filter(runs).find(is_late).map(|call| self.time_limit(call))
    }
}
