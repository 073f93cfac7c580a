//! The scheduler's record of a prover, which outlives its workers: its keys and its unanswered calls.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use tracing::{Span, debug_span, info};
use uuid::Uuid;

use super::{
    calls::{CallKind, Clock, WorkerCall, WorkerCalls},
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

/// How long jobs wait for a prover's new worker before they count it as absent.
const RESTART_TIME: Duration = Duration::from_secs(10);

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
    has_preloaded: bool,
    /// The connection to the prover's worker, until the worker is lost or told to stop.
    caller: Option<Caller>,
    /// The worker's uploads and busy time, as of its last message.
    counted: (u64, Duration),
    keys: Vec<Resident>,
    recent: VecDeque<KeyId>,
    pub calls: WorkerCalls,
}

impl Slot {
    pub fn new(index: usize, task_timeout: Duration, has_preloaded: bool) -> Self {
        Self {
            index,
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
            has_preloaded,
            caller: None,
            counted: Default::default(),
            keys: Vec::new(),
            recent: VecDeque::new(),
            calls: WorkerCalls::new(task_timeout),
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
        !self.calls.open.is_empty()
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
        self.calls.open.values().any(|call| is_winning(call.key) && call.urgency().is_some())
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
    pub fn disconnect(&mut self) -> Vec<WorkerCall> {
        (self.caller, self.status.pid) = (None, None);
        self.keys.clear();
        mem::take(&mut self.calls.open).into_values().collect()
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
        let task = match self.calls.open.values().rev().max_by_key(|call| call.urgency()) {
            Some(WorkerCall { kind: CallKind::Prove { task, .. }, .. }) => {
                task.work().map(|work| (work.job, task.key))
            }
            Some(&WorkerCall { kind: CallKind::Load { job, .. }, key, .. }) => job.zip(Some(key)),
            _ => None,
        };
        Activity { status, keys: self.loaded().collect(), task }
    }

    pub fn view(&self) -> ProverView {
        let held = |&Resident { key, bytes, residency, leaving, .. }: &Resident| {
            let calls = self.calls.open.values().filter(|call| call.key == key);
            let running = calls.filter_map(|call| Some(call.task()?.work()?.step));
            Held { key, bytes, residency, running: running.collect(), leaving }
        };
        ProverView {
            in_service: self.in_service(),
            memory: self.memory,
            keys: self.keys.iter().map(held).collect(),
            recent: self.recent.iter().copied().collect(),
            is_exclusive: self.calls.open.values().any(|call| call.alone),
        }
    }

    pub fn residency(&self, key: KeyId) -> Option<Residency> {
        self.keys.iter().find(|held| held.key == key && !held.leaving)?.residency
    }

    fn call(&mut self, call: &Call, files: &[BorrowedFd], record: WorkerCall) {
        let number = self.calls.add(record);
        self.caller.as_ref().expect("it is in service").call(number, call, files);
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
        let record = WorkerCall {
            kind: CallKind::Load { task: id, job: task.work().map(|work| work.job) },
            key,
            span,
            alone: task.runs_alone(),
            faults: task.faults,
            clock: Clock::start(),
        };
        self.call(&Call::Load { key, need, room, generate }, &[], record);
    }

    pub fn prove(&mut self, task: Task) {
        let (key, work) = (task.key, task.work().expect("it is a job's"));
        let (step, own, urgency) = (work.step, work.witnesses.clone(), work.rank.urgency().0);
        let (witnesses, files) = sent(&own);
        if !is_winning(key) {
            self.recent.push_front(key);
            self.recent.truncate(RECENT_TASKS);
        }
        let record = WorkerCall {
            key,
            span: work.run_span(self.index),
            alone: task.runs_alone(),
            faults: task.faults,
            clock: Clock::start(),
            kind: CallKind::Prove { task: task.into(), urgency, ahead: None },
        };
        self.call(&Call::Prove { step, key, witnesses, urgency }, &files, record);
    }

    /// The ids of the tasks whose witnesses this prover's calls are prefetching.
    pub fn expected_tasks(&self) -> impl Iterator<Item = u64> {
        self.calls.open.values().filter_map(|call| match call.kind {
            CallKind::Prove { ahead, .. } => ahead,
            CallKind::Load { .. } | CallKind::Evict => None,
        })
    }

    /// The calls that could prefetch a task's witnesses. A paused prover and a key being evicted have
    /// none, since no task follows then.
    pub fn openings(&self) -> impl Iterator<Item = Opening> {
        self.calls.open.iter().filter(|_| self.in_service()).filter_map(|(&call, open)| {
            let CallKind::Prove { task, ahead: None, .. } = &open.kind else { return None };
            let (key, start) = (open.key, open.clock.start);
            let goal = self.residency(key)?.has_side_lane.then(|| task.goal());
            Some(Opening { call, start, key, goal })
        })
    }

    /// Has a running call prefetch the witnesses of a waiting task.
    pub fn give_ahead(&mut self, call: u64, next: &Task) {
        if let Some(WorkerCall { kind: CallKind::Prove { ahead, .. }, .. }) =
            self.calls.open.get_mut(&call)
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
            let is_used = self.calls.use_key(held.key);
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
        let is_free = |key: &KeyId| !self.calls.use_key(*key);
        let leaving = self.keys.iter().filter(|held| held.leaving).map(|held| held.key);
        for key in leaving.filter(is_free).collect::<Vec<_>>() {
            let (kind, span, clock) = (CallKind::Evict, Span::none(), Clock::start());
            let record = WorkerCall { kind, key, span, alone: false, faults: 0, clock };
            self.call(&Call::Evict(key), &[], record);
        }
    }

    /// Whether a loaded key is read from its file in every proof.
    fn streams(&self, key: KeyId) -> bool {
        let streams = |held: &Resident| held.residency.is_some_and(|residency| residency.streams);
        self.keys.iter().any(|held| held.key == key && streams(held))
    }

    /// The tasks that stream their keys, and have not been heard of for a while.
    pub fn silent_streams(&self) -> impl Iterator<Item = &Task> {
        self.calls.silent_streams(|key| self.streams(key))
    }

    /// The time limit that a hung call has exceeded, if any call has hung.
    pub fn overdue(&self) -> Option<Duration> {
        self.calls.overdue(|key| self.streams(key))
    }

    /// Removes and returns a call that has been answered. If it has loaded a key, `residency` describes
    /// that key.
    pub fn close(&mut self, number: u64, residency: Option<Residency>) -> Option<WorkerCall> {
        let call = self.calls.open.remove(&number)?;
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
