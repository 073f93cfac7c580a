//! The scheduler's record of a prover, which outlives its workers: its keys and its unanswered calls.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use tracing::{Span, debug_span, info};
use uuid::Uuid;

use super::{
    health::{ProverState, ProverStatus, Strikes},
    life::Life,
    placement::{Goal, Held, ProverView, RECENT_TASKS, is_winning, share},
    task::{SharedWitness, Task},
};
use crate::{
    backend::Memory,
    filecoin::Circuit,
    groth16::Need,
    health::Fault,
    keys::KeyId,
    queue::ms,
    worker::{Call, Caller, Residency, Sent, State},
};

/// A load's time limit, in task timeouts. A load may generate a key, or read tens of GiB from a slow disk.
const LOAD_TIMEOUTS: u32 = 15;
/// How long jobs wait for a prover's new worker before they count it as absent.
const RESTART_TIME: Duration = Duration::from_secs(10);
/// A call that streams its key reports each piece, so one that is silent this long is waiting for the disk.
const STREAM_SILENCE: Duration = Duration::from_secs(5);

/// A prover, with its keys and their bytes, and the job of its most urgent task.
pub struct Activity {
    pub status: ProverStatus,
    pub keys: Vec<(KeyId, u64)>,
    pub task: Option<(Uuid, KeyId)>,
}

struct Resident {
    key: KeyId,
    bytes: u64,
    residency: Option<Residency>,
    used: Instant,
    leaving: bool,
}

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
pub struct Pending {
    pub kind: CallKind,
    pub key: KeyId,
    pub span: Span,
    pub start: Instant,
    /// Whether the call's task must run alone on its prover.
    pub alone: bool,
    /// The call counts as hung after this much silence, not counting the time that more urgent calls held
    /// it up.
    limit: Duration,
    heard: Instant,
    held_up: Duration,
}

impl Pending {
    fn urgency(&self) -> Option<u8> {
        match self.kind {
            CallKind::Prove { urgency, .. } => Some(urgency),
            CallKind::Load { .. } | CallKind::Evict => None,
        }
    }
}

/// A proving call that has not yet been given witnesses to prefetch.
pub struct Opening {
    pub call: u64,
    pub start: Instant,
    key: KeyId,
    /// If the key has a side lane, the goal of the tasks that run in this call's lane.
    goal: Option<Goal>,
}

impl Opening {
    pub fn may_precede(&self, task: &Task) -> bool {
        task.work().is_some()
            && task.key == self.key
            && self.goal.is_none_or(|goal| goal == task.goal())
    }
}

fn sent(witnesses: &[Arc<SharedWitness>]) -> (Vec<Sent>, Vec<BorrowedFd<'_>>) {
    witnesses.iter().map(|z| (z.sent, z.file.as_fd())).unzip()
}

pub struct Slot {
    index: usize,
    task_timeout: Duration,
    pub status: ProverStatus,
    pub strikes: Strikes,
    /// Wakes the prover's preloader when a key may be missing.
    pub rewarm: Arc<Notify>,
    /// Whether an operator has paused the prover.
    pub pause_is_asked: bool,
    /// The largest device memory that any of the prover's workers has had. `None` until one has started.
    pub largest_capacity: Option<u64>,
    /// The device's memory, as the worker last measured it.
    pub memory: Memory,
    /// Whether the prover's last worker found too little memory to start.
    pub awaits_memory: bool,
    /// The fault of each circuit whose last canary on this prover failed.
    pub canary_faults: HashMap<Circuit, Fault>,
    life: Life,
    /// Since when the prover has been unable to start a worker. See [`Life::trying_since`].
    trying_since: Option<Instant>,
    /// When the keys' disk last had a fault. The time limits of calls that read that disk restart from then.
    excused: Instant,
    has_preloaded: bool,
    /// The connection to the prover's worker, until the worker is lost or told to stop.
    caller: Option<Caller>,
    /// The worker's uploads and busy time, as of its last message.
    counted: (u64, Duration),
    keys: Vec<Resident>,
    recent: VecDeque<KeyId>,
    calls: BTreeMap<u64, Pending>,
    calls_made: u64,
}

impl Slot {
    pub fn new(index: usize, task_timeout: Duration, has_preloaded: bool) -> Self {
        Self {
            index,
            task_timeout,
            status: ProverStatus { name: format!("prover {index}"), ..ProverStatus::default() },
            strikes: Strikes::default(),
            rewarm: Arc::default(),
            pause_is_asked: false,
            largest_capacity: None,
            memory: Memory::default(),
            awaits_memory: false,
            canary_faults: HashMap::new(),
            life: Life::Starting,
            trying_since: Some(Instant::now()),
            excused: Instant::now(),
            has_preloaded,
            caller: None,
            counted: Default::default(),
            keys: Vec::new(),
            recent: VecDeque::new(),
            calls: BTreeMap::new(),
            calls_made: 0,
        }
    }

    pub fn life(&self) -> Life {
        self.life
    }

    /// Moves the prover to a new state. One that comes back from a pause may have been repaired, so its
    /// strikes are cleared.
    pub fn enter(&mut self, life: Life) {
        if mem::replace(&mut self.life, life) == Life::Paused {
            self.strikes = Strikes::default();
        }
        self.trying_since = life.trying_since(self.trying_since, Instant::now());
    }

    /// For how long the prover has been unable to start a worker.
    pub fn trying_for(&self) -> Option<Duration> {
        self.trying_since.map(|since| since.elapsed())
    }

    pub fn is_connected(&self) -> bool {
        self.caller.is_some()
    }

    /// Whether the prover takes tasks.
    pub fn in_service(&self) -> bool {
        self.is_connected() && !self.pause_is_asked
    }

    /// Whether the prover takes tasks, or is about to after a restart.
    pub fn is_available(&self) -> bool {
        let is_restarting = matches!(self.life, Life::Starting | Life::Stopping { rest: None });
        let is_soon = self.trying_for().is_none_or(|time| time < RESTART_TIME);
        self.in_service()
            || (is_restarting && is_soon && !self.pause_is_asked && !self.awaits_memory)
    }

    fn state(&self) -> ProverState {
        match self.life {
            Life::Paused if self.pause_is_asked => ProverState::Paused,
            _ if self.pause_is_asked => ProverState::Pausing,
            Life::Serving if self.has_preloaded => ProverState::Ready,
            Life::Serving => ProverState::Preloading,
            Life::Stuck { .. } | Life::SetAside { .. } => ProverState::SetAside,
            _ if self.awaits_memory => ProverState::AwaitingMemory,
            Life::Starting | Life::AwaitingRoom | Life::Stopping { .. } | Life::Paused => {
                ProverState::Restarting
            }
        }
    }

    pub fn has_calls(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Whether the prover could hold a circuit's key if no other program used its device.
    pub fn is_large_enough(&self, circuit: Circuit, need: Need) -> bool {
        share(self.memory.capacity, circuit.kind) >= need.least_bytes()
    }

    /// Whether the prover has a circuit's key, or could load it now.
    pub fn can_hold(&self, circuit: Circuit, need: Need) -> bool {
        self.keys().any(|key| key.circuit == circuit)
            || share(self.memory.available(), circuit.kind) >= need.least_bytes()
    }

    /// Every key that occupies the prover's memory, including those being loaded or evicted.
    pub fn keys(&self) -> impl Iterator<Item = KeyId> {
        self.keys.iter().map(|held| held.key)
    }

    pub fn proves_winning_post(&self) -> bool {
        self.calls.values().any(|call| is_winning(call.key) && call.urgency().is_some())
    }

    pub fn connect(&mut self, pid: u32, caller: Caller, state: State) {
        (self.caller, self.status.pid, self.counted) =
            (Some(caller), Some(pid), Default::default());
        self.largest_capacity = self.largest_capacity.max(Some(state.memory.capacity));
        self.awaits_memory = false;
        self.note(state);
        self.rewarm.notify_one();
    }

    pub fn finish_preloading(&mut self) {
        self.has_preloaded = true;
    }

    /// Forgets the worker and its keys, and returns the calls that it leaves unanswered.
    pub fn disconnect(&mut self) -> Vec<Pending> {
        (self.caller, self.status.pid) = (None, None);
        self.keys.clear();
        mem::take(&mut self.calls).into_values().collect()
    }

    pub fn blame(&mut self, job: Option<Uuid>, fault: String) {
        self.strikes.add(job);
        self.status.last_fault = Some(fault);
    }

    pub fn note(&mut self, state: State) {
        let (uploaded, busy) = mem::replace(&mut self.counted, (state.uploaded_bytes, state.busy));
        let status = &mut self.status;
        (status.name, status.capacity_bytes) = (state.name, state.memory.capacity);
        (status.device_used_bytes, status.others_bytes) = (state.memory.used, state.memory.others);
        self.memory = state.memory;
        status.uploaded_bytes += state.uploaded_bytes - uploaded;
        status.busy_ms += ms(state.busy) - ms(busy);
    }

    fn loaded(&self) -> impl Iterator<Item = (KeyId, u64)> {
        self.keys.iter().filter(|held| held.residency.is_some()).map(|held| (held.key, held.bytes))
    }

    pub fn activity(&self) -> Activity {
        let mut status = ProverStatus { state: self.state(), ..self.status.clone() };
        status.reserved_bytes = self.loaded().map(|(_, bytes)| bytes).sum();
        status.resident_keys = self.loaded().map(|(key, _)| key.to_string()).collect();
        status.resident_keys.sort();
        status.canary_fault = self.canary_faults.values().map(Fault::to_string).min();
        let task = match self.calls.values().rev().max_by_key(|call| call.urgency()) {
            Some(Pending { kind: CallKind::Prove { task, .. }, .. }) => {
                task.work().map(|work| (work.job, task.key))
            }
            Some(&Pending { kind: CallKind::Load { job, .. }, key, .. }) => job.zip(Some(key)),
            _ => None,
        };
        Activity { status, keys: self.loaded().collect(), task }
    }

    pub fn view(&self) -> ProverView {
        let held = |&Resident { key, bytes, residency, leaving, .. }: &Resident| {
            let calls = self.calls.values().filter(|call| call.key == key);
            let running = calls.filter_map(|call| match &call.kind {
                CallKind::Prove { task, .. } => task.work().map(|work| work.step),
                CallKind::Load { .. } | CallKind::Evict => None,
            });
            Held { key, bytes, residency, running: running.collect(), leaving }
        };
        ProverView {
            in_service: self.in_service(),
            memory: self.memory,
            keys: self.keys.iter().map(held).collect(),
            recent: self.recent.iter().copied().collect(),
            is_exclusive: self.calls.values().any(|call| call.alone),
        }
    }

    pub fn residency(&self, key: KeyId) -> Option<Residency> {
        self.keys.iter().find(|held| held.key == key && !held.leaving)?.residency
    }

    fn call(&mut self, call: &Call, files: &[BorrowedFd], pending: Pending) {
        self.calls_made += 1;
        self.caller.as_ref().expect("it is in service").call(self.calls_made, call, files);
        self.calls.insert(self.calls_made, pending);
    }

    /// Makes the record of a new call. Its time limit doubles with each of the task's faults, in case the
    /// task was only slow.
    fn pending(
        &self,
        kind: CallKind,
        key: KeyId,
        span: Span,
        (faults, alone): (u32, bool),
    ) -> Pending {
        let timeouts = if matches!(kind, CallKind::Load { .. }) { LOAD_TIMEOUTS } else { 1 };
        let (start, limit) = (Instant::now(), self.task_timeout.saturating_mul(timeouts << faults));
        Pending { kind, key, span, start, alone, limit, heard: start, held_up: Duration::ZERO }
    }

    pub fn load(&mut self, task: &Task, room: u64) {
        let (&Task { id, key, need, may_generate: generate, .. }, worker) = (task, self.index);
        let span = task.work().map_or_else(
            Span::none,
            |work| debug_span!(parent: &work.span, "key_load", worker, circuit = %key),
        );
        let used = Instant::now();
        self.keys.push(Resident { key, bytes: room, residency: None, used, leaving: false });
        self.recent.retain(|_| is_winning(key));
        let tries = (task.faults, task.runs_alone());
        let pending = self.pending(
            CallKind::Load { task: id, job: task.work().map(|work| work.job) },
            key,
            span,
            tries,
        );
        self.call(&Call::Load { key, need, room, generate }, &[], pending);
    }

    pub fn prove(&mut self, task: Task) {
        let (key, work) = (task.key, task.work().expect("it is a job's"));
        let (step, own, urgency) = (work.step, work.witnesses.clone(), work.rank.level().urgency());
        let (witnesses, files) = sent(&own);
        if !is_winning(key) {
            self.recent.push_front(key);
            self.recent.truncate(RECENT_TASKS);
        }
        let (span, tries) = (work.run_span(self.index), (task.faults, task.runs_alone()));
        let pending = self.pending(
            CallKind::Prove { task: task.into(), urgency, ahead: None },
            key,
            span,
            tries,
        );
        self.call(&Call::Prove { step, key, witnesses, urgency }, &files, pending);
    }

    /// The ids of the tasks whose witnesses this prover's calls are prefetching.
    pub fn expected_tasks(&self) -> impl Iterator<Item = u64> {
        self.calls.values().filter_map(|call| match call.kind {
            CallKind::Prove { ahead, .. } => ahead,
            CallKind::Load { .. } | CallKind::Evict => None,
        })
    }

    /// The calls that could prefetch a task's witnesses. A paused prover and a key being evicted have
    /// none, since no task follows then.
    pub fn openings(&self) -> impl Iterator<Item = Opening> {
        self.calls.iter().filter(|_| self.in_service()).filter_map(|(&call, pending)| {
            let &Pending {
                kind: CallKind::Prove { ref task, ahead: None, .. }, key, start, ..
            } = pending
            else {
                return None;
            };
            let goal = self.residency(key)?.has_side_lane.then(|| task.goal());
            Some(Opening { call, start, key, goal })
        })
    }

    /// Has a running call prefetch the witnesses of a waiting task.
    pub fn give_ahead(&mut self, call: u64, next: &Task) {
        if let Some(Pending { kind: CallKind::Prove { ahead, .. }, .. }) = self.calls.get_mut(&call)
        {
            *ahead = Some(next.id);
            let (witnesses, files) = sent(&next.work().expect("it is a job's").witnesses);
            let caller = self.caller.as_ref().expect("it is in service");
            caller.call(call, &Call::Ahead(witnesses), &files);
        }
    }

    /// Marks keys for eviction once their tasks have ended, and returns whether it marked any. `chosen`
    /// gets each key's index, its id and the time since its last use.
    pub fn mark_for_eviction(&mut self, chosen: impl Fn(usize, KeyId, Duration) -> bool) -> bool {
        let mut any = false;
        for (place, held) in self.keys.iter_mut().enumerate().filter(|(_, held)| !held.leaving) {
            let is_used = self.calls.values().any(|call| call.key == held.key);
            if chosen(place, held.key, if is_used { Duration::ZERO } else { held.used.elapsed() }) {
                info!("evicting the {} key from {}", held.key, self.status.name);
                (held.leaving, any) = (true, true);
            }
        }
        any
    }

    pub fn is_evicting(&self) -> bool {
        self.keys.iter().any(|held| held.leaving)
    }

    pub fn evict_marked(&mut self) {
        let is_free = |key: &KeyId| self.calls.values().all(|call| call.key != *key);
        let leaving = self.keys.iter().filter(|held| held.leaving).map(|held| held.key);
        for key in leaving.filter(is_free).collect::<Vec<_>>() {
            let pending = self.pending(CallKind::Evict, key, Span::none(), (0, false));
            self.call(&Call::Evict(key), &[], pending);
        }
    }

    /// Notes a sign of life from a call. Less urgent calls may have been held up by it, so that time is
    /// not counted against them.
    pub fn hear(&mut self, number: u64) {
        let Some(call) = self.calls.get_mut(&number) else { return };
        let (now, urgency) = (Instant::now(), call.urgency());
        let since = mem::replace(&mut call.heard, now);
        call.held_up = Duration::ZERO;
        for other in self.calls.values_mut() {
            if other.urgency().is_some() && other.urgency() < urgency {
                other.held_up += now - since.max(other.heard);
            }
        }
    }

    fn reads_disk(&self, call: &Pending) -> bool {
        match call.kind {
            CallKind::Load { .. } => true,
            CallKind::Prove { .. } => self.keys.iter().any(|held| {
                held.key == call.key && held.residency.is_some_and(|residency| residency.streams)
            }),
            CallKind::Evict => false,
        }
    }

    pub fn excuse_disk_calls(&mut self) {
        self.excused = Instant::now();
    }

    /// The tasks that stream their keys, and have not been heard of for a while.
    pub fn silent_streams(&self) -> impl Iterator<Item = &Task> {
        let is_silent =
            |call: &&Pending| self.reads_disk(call) && call.heard.elapsed() > STREAM_SILENCE;
        self.calls.values().filter(is_silent).filter_map(|call| match &call.kind {
            CallKind::Prove { task, .. } => Some(&**task),
            CallKind::Load { .. } | CallKind::Evict => None,
        })
    }

    /// The time limit that a hung call has exceeded, if any call has hung.
    pub fn overdue(&self) -> Option<Duration> {
        let most_urgent = self.calls.values().filter_map(Pending::urgency).max();
        let runs = |call: &&Pending| call.urgency().is_none() || call.urgency() == most_urgent;
        let is_late = |call: &&Pending| {
            let since =
                if self.reads_disk(call) { call.heard.max(self.excused) } else { call.heard };
            since.elapsed().saturating_sub(call.held_up) > call.limit
        };
        self.calls.values().filter(runs).find(is_late).map(|call| call.limit)
    }

    /// Removes and returns a call that has been answered. If it has loaded a key, `residency` describes
    /// that key.
    pub fn close(&mut self, number: u64, residency: Option<Residency>) -> Option<Pending> {
        let call = self.calls.remove(&number)?;
        let place = self.keys.iter().position(|held| held.key == call.key)?;
        let mut held = Resident { used: Instant::now(), ..self.keys.remove(place) };
        match (&call.kind, residency) {
            (CallKind::Evict, _) | (CallKind::Load { .. }, None) => return Some(call),
            (CallKind::Load { .. }, Some(Residency { bytes, .. })) => {
                (held.bytes, held.residency) = (bytes, residency)
            }
            (CallKind::Prove { .. }, _) => {}
        }
        self.keys.push(held);
        let reserved = self.loaded().map(|(_, bytes)| bytes).sum();
        self.status.peak_reserved_bytes = self.status.peak_reserved_bytes.max(reserved);
        Some(call)
    }
}
