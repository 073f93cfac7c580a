//! The hand-off from jobs to provers: one queue, in order of rank, that every prover takes from.

use std::{
    collections::HashMap,
    fs::File,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tracing::{Span, debug_span};
use uuid::Uuid;

use super::rank::Rank;
use crate::{
    backend::MAX_BATCH,
    filecoin::KeyId,
    r1cs::Witness,
    store::Failure,
    worker::{Answer, Sent, Step},
};

/// How many witnesses of this size share a pass over the key. All are on the prover at once.
pub fn batch_limit(witness_bytes: u64) -> usize {
    const BATCH_BYTES: u64 = 1280 << 20;
    ((BATCH_BYTES / witness_bytes) as usize).clamp(1, MAX_BATCH)
}

/// A witness, with the id that workers know it by.
pub struct Numbered {
    pub sent: Sent,
    pub file: File,
}

impl From<Witness> for Numbered {
    fn from(Witness { file, shape }: Witness) -> Self {
        static IDS: AtomicU64 = AtomicU64::new(0);
        Self { sent: Sent { id: IDS.fetch_add(1, Relaxed), shape }, file }
    }
}

/// A step's result, and the time that it took.
pub struct Done {
    pub answer: Answer,
    pub prover: usize,
    pub loading: Duration,
    pub proving: Duration,
}

pub struct Work {
    pub job: Uuid,
    pub rank: Rank,
    pub span: Span,
    pub key: KeyId,
    pub witness_bytes: u64,
    pub step: Step,
    pub partitions: Range<usize>,
    pub witnesses: Vec<Arc<Numbered>>,
    /// The provers that may take it only if no other is in service.
    pub avoid: Vec<usize>,
}

pub struct Task {
    pub work: Work,
    pub reply: oneshot::Sender<Result<Done, Failure>>,
    /// How many workers have been lost to it.
    pub faults: u32,
}

impl Task {
    pub fn end(self, outcome: Result<Done, Failure>) {
        discard(self.work.witnesses);
        // This fails only if the job has already ended.
        let _ = self.reply.send(outcome);
    }
}

struct State {
    /// Each with the span of its wait.
    waiting: Vec<(Task, Span)>,
    in_service: Vec<bool>,
}

impl State {
    fn first_for(&self, prover: usize) -> Option<usize> {
        let may_take = |Work { avoid, .. }: &Work| {
            !avoid.contains(&prover)
                || (0..)
                    .zip(&self.in_service)
                    .all(|(other, &serves)| !serves || avoid.contains(&other))
        };
        let works = self.waiting.iter().map(|(task, _)| &task.work).enumerate();
        let first = works.filter(|(_, work)| may_take(work));
        first
            .min_by_key(|(_, work)| (work.rank.order(), work.partitions.start, work.step))
            .map(|(index, _)| index)
    }
}

pub struct Tasks {
    state: Mutex<State>,
    changed: Condvar,
    /// When a proof with each key last failed verification.
    rejections: Mutex<HashMap<KeyId, Instant>>,
}

/// Freeing gigabytes takes long enough to hold up a prover or the runtime.
fn discard(witnesses: Vec<Arc<Numbered>>) {
    rayon::spawn(move || drop(witnesses));
}

impl Tasks {
    pub fn new(provers: usize) -> Self {
        let state = State { waiting: Vec::new(), in_service: vec![true; provers] };
        Self { state: state.into(), changed: Condvar::new(), rejections: Mutex::default() }
    }

    pub fn push(&self, work: Work) -> impl Future<Output = Result<Done, Failure>> + use<> {
        let (reply, result) = oneshot::channel();
        self.put(Task { work, reply, faults: 0 });
        async { result.await.unwrap_or_else(|_| Err(Failure::Prover("its task was lost".into()))) }
    }

    pub fn put(&self, task: Task) {
        let Work { span, step, partitions, .. } = &task.work;
        let wait = match step {
            Step::Sums => debug_span!(parent: span, "gpu_wait", ?partitions),
            Step::Quotient => debug_span!(parent: span, "gpu_wait", partition = partitions.start),
        };
        let waiting = &mut self.state.lock().waiting;
        // One that comes back from a lost worker may have outlived its job.
        if task.reply.is_closed() {
            return discard(task.work.witnesses);
        }
        waiting.push((task, wait));
        self.changed.notify_all();
    }

    /// This prover's first task, if one comes in time.
    pub fn pop(&self, prover: usize, patience: Duration) -> Option<Task> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(
            &mut state,
            |state| state.first_for(prover).is_none(),
            patience,
        );
        let index = state.first_for(prover)?;
        Some(state.waiting.remove(index).0)
    }

    /// The witnesses of its next task, if that has this key.
    pub fn ahead(&self, prover: usize, key: KeyId) -> Vec<Arc<Numbered>> {
        let state = self.state.lock();
        let next = state.first_for(prover).map(|index| &state.waiting[index].0.work);
        next.filter(|next| next.key == key).map(|next| next.witnesses.clone()).unwrap_or_default()
    }

    /// Drops the tasks that no job waits for, and with them their witnesses.
    pub fn sweep(&self) {
        let mut state = self.state.lock();
        for (task, _) in state.waiting.extract_if(.., |(task, _)| task.reply.is_closed()) {
            discard(task.work.witnesses);
        }
    }

    pub fn set_in_service(&self, prover: usize, in_service: bool) {
        self.state.lock().in_service[prover] = in_service;
        self.changed.notify_all();
    }

    /// Has every prover read this key again before its next use, in case its copy is what is wrong.
    pub fn distrust(&self, key: KeyId) {
        self.rejections.lock().insert(key, Instant::now());
    }

    pub fn trusts(&self, key: KeyId, loaded: Instant) -> bool {
        self.rejections.lock().get(&key).is_none_or(|&rejected| rejected < loaded)
    }
}
