//! The hand-off from jobs to provers: one queue, in order of rank, that every prover takes from.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use blstrs::G1Projective;
use parking_lot::{Condvar, Mutex};
use tokio::sync::oneshot;
use tracing::Span;

use super::rank::Rank;
use crate::{
    backend::MAX_BATCH,
    filecoin::KeyId,
    groth16::{Header, Sums},
    r1cs::Witness,
    store::Failure,
};

/// How many witnesses of this size share a pass over the key. All are on the prover at once.
pub fn batch_limit(witness_bytes: u64) -> usize {
    const BATCH_BYTES: u64 = 1280 << 20;
    ((BATCH_BYTES / witness_bytes) as usize).clamp(1, MAX_BATCH)
}

/// A step's result, and the time that it took.
pub struct Done<T> {
    pub value: T,
    pub loading: Duration,
    pub proving: Duration,
}

pub type Reply<T> = oneshot::Sender<Result<Done<T>, Failure>>;

pub enum Step {
    /// For a batch of partitions.
    Sums(Reply<(Header, Vec<Sums>)>),
    /// For one partition.
    Quotient(Reply<G1Projective>),
}

#[derive(Clone)]
pub struct Work {
    pub key: KeyId,
    pub witnesses: Vec<Arc<Witness>>,
    pub span: Span,
}

#[derive(Default)]
struct Waiting {
    tasks: BTreeMap<(Rank, u64), (Work, Step)>,
    pushed: u64,
}

#[derive(Default)]
pub struct Tasks {
    waiting: Mutex<Waiting>,
    arrived: Condvar,
    /// When a proof with each key last failed verification.
    rejections: Mutex<HashMap<KeyId, Instant>>,
}

impl Tasks {
    pub fn push<T>(
        &self,
        rank: Rank,
        work: Work,
        step: fn(Reply<T>) -> Step,
    ) -> impl Future<Output = Result<Done<T>, Failure>> + use<T> {
        let (reply, result) = oneshot::channel();
        let mut waiting = self.waiting.lock();
        waiting.pushed += 1;
        let order = (rank, waiting.pushed);
        waiting.tasks.insert(order, (work, step(reply)));
        self.arrived.notify_one();
        async {
            result.await.unwrap_or_else(|_| Err(Failure::Prover("the prover panicked".into())))
        }
    }

    /// Waits for the first task.
    pub fn pop(&self) -> (Work, Step) {
        let mut waiting = self.waiting.lock();
        loop {
            match waiting.tasks.pop_first() {
                Some((_, task)) => return task,
                None => self.arrived.wait(&mut waiting),
            }
        }
    }

    pub fn peek(&self) -> Option<Work> {
        self.waiting.lock().tasks.values().next().map(|(work, _)| work.clone())
    }

    /// Has every prover read this key again before its next use, in case its copy is what is wrong.
    pub fn distrust(&self, key: KeyId) {
        self.rejections.lock().insert(key, Instant::now());
    }

    pub fn trusts(&self, key: KeyId, loaded: Instant) -> bool {
        self.rejections.lock().get(&key).is_none_or(|&rejected| rejected < loaded)
    }

    /// Drops a job's tasks, and with them its witnesses.
    pub fn withdraw(&self, rank: Rank) {
        self.waiting.lock().tasks.retain(|(owner, _), _| *owner != rank);
    }
}
