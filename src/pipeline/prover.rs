//! One worker at its work: it runs tasks, and holds the keys that they and `--preload` need.

use std::{
    collections::HashMap,
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use tracing::{debug_span, error, info};

use super::{
    errands::Errand,
    health::ProverState,
    preload::Preload,
    supervisor::Post,
    tasks::{Done, Task, Work, batch_limit},
    trace,
};
use crate::{
    filecoin::KeyId,
    groth16::Lap,
    store::{Failure, ms},
    worker::{Answer, Call, Step, Trouble, Worker},
};

/// A load may generate a key, or read tens of GiB from a slow disk.
const LOAD_TIMEOUTS: u32 = 15;
const PRELOAD_RETRY: Duration = Duration::from_secs(10);

struct Resident {
    loaded: Instant,
    used: Instant,
}

pub struct Prover<'a> {
    post: &'a Post,
    pub worker: Worker,
    keys: HashMap<KeyId, Resident>,
    /// Which of the preloads to look at next, and not before when.
    preloading: (usize, Instant),
}

/// A batch of witnesses, and one more.
fn slots(witness_bytes: u64) -> usize {
    batch_limit(witness_bytes) + 1
}

impl<'a> Prover<'a> {
    pub fn new(post: &'a Post, worker: Worker) -> Self {
        let prover = Self { post, worker, keys: HashMap::new(), preloading: (0, Instant::now()) };
        prover.report(0);
        prover
    }

    fn report(&self, uploaded: u64) {
        let (health, state) = (&mut *self.post.health.lock(), &self.worker.state);
        health.keys = state.keys.clone();
        let status = &mut health.status;
        (status.name, status.pid) = (state.name.clone(), Some(self.worker.pid()));
        status.resident_keys = state.keys.iter().map(|(key, _)| key.to_string()).collect();
        status.resident_keys.sort();
        (status.capacity_bytes, status.reserved_bytes) =
            (state.capacity_bytes, state.reserved_bytes);
        status.peak_reserved_bytes = status.peak_reserved_bytes.max(state.reserved_bytes);
        status.device_used_bytes = state.device_used_bytes;
        status.uploaded_bytes += uploaded;
    }

    fn call(
        &mut self,
        call: Call,
        files: &[BorrowedFd],
        limit: Duration,
    ) -> Result<(Answer, Vec<Lap>), Trouble> {
        let uploaded = self.worker.state.uploaded_bytes;
        self.post.health.lock().loading = matches!(call, Call::Load { .. });
        let outcome = self.worker.call(&call, files, limit);
        self.post.health.lock().loading = false;
        self.keys.retain(|key, _| self.worker.state.keys.iter().any(|(held, _)| held == key));
        self.report(self.worker.state.uploaded_bytes - uploaded);
        outcome
    }

    fn load(&mut self, key: KeyId, witness_bytes: u64, limit: Duration) -> Result<(), Trouble> {
        let (loaded, witness_bytes) = (Instant::now(), slots(witness_bytes) as u64 * witness_bytes);
        self.call(Call::Load { key, witness_bytes }, &[], limit.saturating_mul(LOAD_TIMEOUTS))?;
        self.keys.insert(key, Resident { loaded, used: Instant::now() });
        let keys = self.post.shared.keys.clone();
        thread::spawn(move || keys.audit(key.circuit).map_err(|error| error!("{error:#}")));
        Ok(())
    }

    pub fn run(&mut self, Task { work, faults, .. }: &Task) -> Result<Done, Trouble> {
        let Post { index: worker, shared, .. } = self.post;
        let Work { span, key, partitions, .. } = work;
        // A task that was only slow gets longer at each try.
        let (limit, start) = (shared.task_timeout.saturating_mul(1 << faults), Instant::now());
        if !self.keys.get(key).is_some_and(|held| shared.tasks.trusts(*key, held.loaded)) {
            let _span = debug_span!(parent: span, "key_load", worker, circuit = %key).entered();
            self.load(*key, work.witness_bytes, limit)?;
        }
        let loading = start.elapsed();
        let _span = match work.step {
            Step::Sums => debug_span!(parent: span, "sums", worker, ?partitions),
            Step::Quotient => {
                debug_span!(parent: span, "partition", worker, partition = partitions.start)
            }
        }
        .entered();

        let (own, slots) = (&work.witnesses, slots(work.witness_bytes));
        let mut ahead = shared.tasks.ahead(*worker, *key);
        ahead.retain(|z| !own.iter().any(|other| Arc::ptr_eq(other, z)));
        let (witnesses, files): (Vec<_>, Vec<_>) =
            own.iter().chain(&ahead).take(slots).map(|z| (z.sent, z.file.as_fd())).unzip();
        let call = Call::Prove { step: work.step, key: *key, witnesses, own: own.len(), slots };
        let (answer, laps) = self.call(call, &files, limit)?;
        laps.iter().for_each(|lap| trace::record_lap(work.job, *worker, lap));

        let proving = start.elapsed() - loading;
        self.keys.entry(*key).and_modify(|held| held.used = Instant::now());
        self.post.health.lock().status.busy_ms += ms(proving);
        Ok(Done { answer, prover: *worker, loading, proving })
    }

    /// The next circuit to preload, if it is time to.
    pub fn preload_due(&self) -> Option<&'a Preload> {
        let (next, due) = self.preloading;
        self.post.shared.preloads.get(next).filter(|_| due <= Instant::now())
    }

    /// One step of what a prover with no task does. The error is its worker's fault.
    pub fn tidy(&mut self) -> Result<(), String> {
        let shared = &self.post.shared;
        let outcome = if let Some(preload) = self.preload_due() {
            self.warm(preload).map(|()| self.preloading.0 += 1)
        } else {
            let idle = self.keys.iter().find(|(key, held)| {
                held.used.elapsed() >= shared.key_idle_timeout
                    && shared.preloads.iter().all(|preload| preload.circuit != key.circuit)
            });
            let Some((&key, _)) = idle else { return Ok(()) };
            info!("evicting the idle {key} key from {}", self.worker.state.name);
            // It may have pushed a preloaded key out.
            self.preloading.0 = 0;
            self.call(Call::Evict(key), &[], shared.task_timeout).map(drop)
        };
        match outcome {
            Err(Trouble::Fault(fault)) => return Err(fault),
            Err(Trouble::Failed(failure)) => {
                error!("cannot preload: {failure}");
                self.post.health.lock().status.last_fault = Some(failure.to_string());
                self.preloading.1 = Instant::now() + PRELOAD_RETRY;
            }
            Ok(()) if self.preloading.0 == shared.preloads.len() => {
                self.post.health.lock().status.state = ProverState::Ready
            }
            Ok(()) => {}
        }
        Ok(())
    }

    pub fn run_errand(&mut self, errand: Errand) -> Result<(), Trouble> {
        match errand {
            Errand::Load(circuit) => self.warm(&circuit.into()),
            Errand::Evict(circuit) => {
                let keys: Vec<KeyId> = self.keys.keys().copied().collect();
                let limit = self.post.shared.task_timeout;
                let mut keys = keys.into_iter().filter(|key| key.circuit == circuit);
                keys.try_for_each(|key| self.call(Call::Evict(key), &[], limit).map(drop))
            }
        }
    }

    fn warm(&mut self, preload: &Preload) -> Result<(), Trouble> {
        let (circuit, shared) = (preload.circuit, &self.post.shared);
        if self.keys.keys().all(|key| key.circuit != circuit) {
            let derived = shared.keys.has_derived(circuit);
            let mut load = |derived: bool| {
                self.load(KeyId { circuit, derived }, preload.witness_bytes(), shared.task_timeout)
            };
            match load(derived) {
                // The first job sets the derived key aside, and says why.
                Err(Trouble::Failed(Failure::Key(_))) if derived => load(false)?,
                outcome => outcome?,
            }
        }
        preload.warm_verifier();
        Ok(())
    }
}
