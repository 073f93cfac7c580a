//! A thread that runs tasks on one back end, and loads the next task's witnesses meanwhile.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, Weak},
    thread,
    time::Instant,
};

use anyhow::{Result, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{debug_span, error};
use utoipa::ToSchema;

use super::{
    residents::Residents,
    tasks::{Done, Step, Tasks, Work, batch_limit},
};
use crate::{
    backend::{Backend, Demand},
    filecoin::{KeyFolder, KeyId},
    groth16::Key,
    r1cs::Witness,
    store::{Failure, ms},
};

/// A prover, as of its last task.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct ProverStatus {
    pub name: String,
    /// The circuits whose keys it holds.
    pub resident_keys: Vec<String>,
    /// What it may use of its device's memory.
    pub capacity_bytes: u64,
    /// The most that it has set aside for keys and work.
    pub peak_reserved_bytes: u64,
    /// Copied from the host to its device, since the start.
    pub uploaded_bytes: u64,
    /// Spent proving, since the start.
    pub busy_ms: u64,
}

/// A witness on the back end. The weak pointer names it without keeping the host's copy alive.
struct Staged<B: Backend> {
    original: Weak<Witness>,
    loaded: B::Witness,
}

impl<B: Backend> Staged<B> {
    fn load(backend: &B, witness: &Arc<Witness>) -> Result<Self> {
        Ok(Self { original: Arc::downgrade(witness), loaded: backend.load_witness(witness)? })
    }

    fn is(&self, witness: &Arc<Witness>) -> bool {
        self.original.as_ptr() == Arc::as_ptr(witness)
    }
}

struct Prover<B: Backend> {
    /// All of one circuit, and so of one size: a batch and one more at most.
    staged: Vec<Staged<B>>,
    staged_key: Option<KeyId>,
    residents: Residents<B>,
    backend: B,
    keys: Arc<KeyFolder>,
    tasks: Arc<Tasks>,
    status: Arc<Mutex<ProverStatus>>,
}

pub fn spawn<B: Backend>(
    backend: B,
    keys: Arc<KeyFolder>,
    tasks: Arc<Tasks>,
) -> Result<Arc<Mutex<ProverStatus>>> {
    let status = ProverStatus {
        name: backend.describe(),
        capacity_bytes: backend.capacity(),
        ..Default::default()
    };
    let status = Arc::new(Mutex::new(status));
    let mut prover = Prover {
        staged: Vec::new(),
        staged_key: None,
        residents: Residents::default(),
        backend,
        keys,
        tasks,
        status: status.clone(),
    };
    thread::Builder::new().name("prover".into()).spawn(move || {
        loop {
            let (work, step) = prover.tasks.pop();
            // A panic drops the reply, which fails that job alone.
            if catch_unwind(AssertUnwindSafe(|| prover.answer(work, step))).is_err() {
                error!("{} panicked in a task", prover.backend.describe());
            }
        }
    })?;
    Ok(status)
}

impl<B: Backend> Prover<B> {
    fn answer(&mut self, work: Work, step: Step) {
        // A send fails only if the job has already ended.
        match step {
            Step::Sums(reply) => {
                let _span =
                    debug_span!(parent: &work.span, "sums", partitions = work.witnesses.len())
                        .entered();
                let _ = reply.send(
                    self.run(work, |key, backend, z| Ok((key.header, key.sums(backend, z)?))),
                );
            }
            Step::Quotient(reply) => {
                let _span = debug_span!(parent: &work.span, "partition").entered();
                let _ = reply.send(self.run(work, |key, backend, z| key.quotient(backend, z[0])));
            }
        }
    }

    fn run<T>(
        &mut self,
        work: Work,
        step: impl FnOnce(&Key<B>, &B, &[&B::Witness]) -> Result<T>,
    ) -> Result<Done<T>, Failure> {
        let start = Instant::now();
        let witness_bytes = work.witnesses[0].bytes();
        let slots = batch_limit(witness_bytes) + 1;
        let resident = self
            .residents
            .loaded_at(work.key)
            .is_some_and(|loaded| self.tasks.trusts(work.key, loaded));
        if self.staged_key.replace(work.key) != Some(work.key) || !resident {
            self.staged.clear();
        }
        if !resident {
            self.residents.load(
                &mut self.backend,
                &self.keys,
                work.key,
                slots as u64 * witness_bytes,
            )?;
        }
        let loading = start.elapsed();
        let value = self.prove(&work, slots, step).map_err(Failure::prover)?;
        let proving = start.elapsed() - loading;

        let mut status = self.status.lock();
        status.resident_keys = self.residents.ids().map(|id| id.to_string()).collect();
        status.peak_reserved_bytes =
            status.peak_reserved_bytes.max(self.residents.bytes(&self.backend, Demand::default()));
        status.uploaded_bytes = self.backend.uploaded_bytes();
        status.busy_ms += ms(proving);
        Ok(Done { value, loading, proving })
    }

    fn prove<T>(
        &mut self,
        work: &Work,
        slots: usize,
        step: impl FnOnce(&Key<B>, &B, &[&B::Witness]) -> Result<T>,
    ) -> Result<T> {
        let Self { staged, backend, .. } = self;
        let key = self.residents.get(work.key).expect("the key is loaded");
        ensure!(
            work.witnesses.iter().all(|z| z.variables() == key.variables),
            "a witness does not fit its circuit"
        );

        // Makes room for this task's witnesses and as many of the next task's as the slots allow.
        let next = self.tasks.peek().filter(|next| next.key == work.key);
        let mut ahead = next.map(|next| next.witnesses).unwrap_or_default();
        ahead.retain(|z| !work.witnesses.iter().any(|own| Arc::ptr_eq(own, z)));
        ahead.truncate(slots - work.witnesses.len());
        let wanted = || work.witnesses.iter().chain(&ahead);
        let missing = wanted().filter(|z| !staged.iter().any(|s| s.is(z))).count();
        staged.retain(|s| s.original.strong_count() > 0);
        staged.sort_by_key(|s| !wanted().any(|z| s.is(z)));
        staged.truncate(slots - missing);

        let load_missing =
            |witnesses: &[Arc<Witness>], staged: &[Staged<B>]| -> Result<Vec<Staged<B>>> {
                let missing = witnesses.iter().filter(|z| !staged.iter().any(|s| s.is(z)));
                missing.map(|z| Staged::load(backend, z)).collect()
            };
        staged.extend(debug_span!("upload").in_scope(|| load_missing(&work.witnesses, staged))?);
        let find = |z| &staged.iter().find(|s| s.is(z)).expect("it was just loaded").loaded;
        let loaded: Vec<&B::Witness> = work.witnesses.iter().map(find).collect();
        let (value, prefetched) = thread::scope(|scope| {
            let prefetch = scope.spawn(|| load_missing(&ahead, staged));
            (step(key, backend, &loaded), prefetch.join())
        });
        // A load that failed is tried again, and reported, by the task that needs it.
        if let Ok(Ok(prefetched)) = prefetched {
            staged.extend(prefetched);
        }
        value
    }
}
