//! The provers: which of them runs each task and holds each key, and what happens when one fails.

mod health;
mod laps;
mod pause;
mod placement;
mod preload;
mod scheduler;
mod slot;
mod supervisor;
mod task;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

pub use self::{
    health::{ProverState, ProverStatus},
    placement::share,
    slot::Activity,
    task::{Done, SharedWitness, Work},
};
use self::{
    preload::Preload,
    scheduler::{ActiveJob, Scheduler},
    slot::Slot,
    supervisor::Supervisor,
    task::{Purpose, Task},
};
use crate::{
    failure::Failure,
    filecoin::{Circuit, Invalid, Kind, Statement},
    groth16::Need,
    keys::{KeyFolder, KeyId},
    queue::Rank,
    worker::Launch,
};

pub struct Settings {
    /// How long a worker may be silent about a task before it counts as hung.
    pub task_timeout: Duration,
    /// The circuits whose keys stay loaded, as a WinningPoSt's does. Any other's goes after
    /// `key_idle_timeout`.
    pub preload: Vec<Circuit>,
    pub key_idle_timeout: Duration,
}

pub struct Provers {
    pub keys: Arc<KeyFolder>,
    scheduler: Mutex<Scheduler>,
    preloads: Vec<Arc<Preload>>,
    key_idle_timeout: Duration,
}

/// While it lasts, a job's key is not evicted for a job of a lower rank.
pub struct KeyHold<'a> {
    provers: &'a Provers,
    job: Uuid,
}

impl Drop for KeyHold<'_> {
    fn drop(&mut self) {
        self.provers.change(|scheduler| {
            let place = scheduler.active_jobs.iter().position(|active| active.job == self.job);
            scheduler.active_jobs.remove(place.expect("each has an entry"));
        });
    }
}

impl Provers {
    /// Returns once each prover has tried to start, and fails if none could. It needs a runtime.
    pub fn start(
        launches: Vec<Launch>,
        keys: Arc<KeyFolder>,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let Settings { task_timeout, mut preload, key_idle_timeout } = settings;
        preload.sort_by_key(|circuit| circuit.kind != Kind::WinningPost);
        let slot = |index: usize| Slot::new(index, task_timeout, preload.is_empty());
        let provers = Arc::new(Self {
            keys,
            scheduler: Scheduler::new((0..launches.len()).map(slot).collect()).into(),
            preloads: preload.into_iter().map(|circuit| Arc::new(circuit.into())).collect(),
            key_idle_timeout,
        });
        let (report, reports) = mpsc::channel();
        for (index, launch) in launches.into_iter().enumerate() {
            let first_start = Some(report.clone());
            let supervisor = Supervisor { provers: provers.clone(), index, launch, first_start };
            thread::Builder::new().name(format!("prover-{index}")).spawn(|| supervisor.run())?;
        }
        let starts: Vec<_> = reports.iter().take(provers.count()).collect();
        let any = starts.into_iter().reduce(|first, next| next.or(first)).context("no device")?;
        any.map_err(|fault| anyhow!(fault)).context("no prover can start")?;
        for index in 0..provers.count() {
            tokio::spawn(provers.clone().keep_warm(index));
        }
        Ok(provers)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let scheduler = &mut *self.scheduler.lock();
        let value = change(scheduler);
        scheduler.dispatch();
        value
    }

    pub fn count(&self) -> usize {
        self.scheduler.lock().slots.len()
    }

    pub fn activities(&self) -> Vec<Activity> {
        self.scheduler.lock().slots.iter().map(Slot::activity).collect()
    }

    /// The memory that a statement's proofs take. The first call for a circuit computes part of a witness.
    pub fn need(&self, statement: &dyn Statement) -> Result<Need, Invalid> {
        let known = self.scheduler.lock().needs.get(&statement.circuit()).copied();
        let need = known.map_or_else(|| statement.need(), Ok)?;
        self.scheduler.lock().needs.insert(statement.circuit(), need);
        Ok(need)
    }

    /// Refuses a circuit that no prover can hold.
    pub fn check(&self, circuit: Circuit, need: Need) -> Result<(), Failure> {
        self.scheduler.lock().check(circuit, need)
    }

    /// Whether a job has shown that no prover can hold this circuit.
    pub fn are_too_small_for(&self, circuit: Circuit) -> bool {
        let scheduler = self.scheduler.lock();
        scheduler.needs.get(&circuit).is_some_and(|&need| scheduler.check(circuit, need).is_err())
    }

    pub fn hold_key(&self, job: Uuid, rank: &Rank, key: KeyId) -> KeyHold<'_> {
        self.scheduler.lock().active_jobs.push(ActiveJob { job, rank: rank.clone(), key });
        KeyHold { provers: self, job }
    }

    /// Queues the tasks together, so that each prover knows what follows its first.
    pub fn push(
        &self,
        (key, need): (KeyId, Need),
        works: Vec<Work>,
    ) -> Vec<impl Future<Output = Result<Done, Failure>> + use<>> {
        let put = |scheduler: &mut Scheduler, work: Work| {
            let (reply, result) = oneshot::channel();
            scheduler.put(Task::new(key, need, Purpose::Prove(work, reply)));
            async {
                result.await.unwrap_or_else(|_| Err(Failure::Prover("its task was lost".into())))
            }
        };
        self.change(|scheduler| works.into_iter().map(|work| put(scheduler, work)).collect())
    }

    /// Drops the tasks that no job waits for, and with them their witnesses.
    pub fn sweep(&self) {
        self.change(|_| ());
    }

    /// The provers that can hold a key: first those in service, and of those the ones that have it.
    pub fn capable(&self, key: KeyId, need: Need) -> Vec<usize> {
        let scheduler = self.scheduler.lock();
        let mut capable: Vec<usize> = (0..scheduler.slots.len()).collect();
        capable.retain(|&prover| scheduler.slots[prover].can_hold(key.circuit, need));
        capable.sort_by_key(|&prover| {
            let slot = &scheduler.slots[prover];
            (!slot.in_service(), slot.residency(key).is_none(), slot.strikes.count())
        });
        capable
    }

    /// Notes that a prover had a part in a verified proof, and gave no wrong answer for it.
    pub fn credit(&self, prover: usize) {
        self.scheduler.lock().slots[prover].strikes.credit();
    }

    /// Has one prover read a key again before its next use, in case its copy is what is wrong.
    pub fn reload_key(&self, prover: usize, key: KeyId) {
        self.change(|scheduler| {
            scheduler.slots[prover].mark_for_eviction(|_, held, _| held == key);
            scheduler.slots[prover].rewarm.notify_one();
        });
    }

    pub fn blame(&self, prover: usize, job: Uuid) {
        self.scheduler.lock().slots[prover].blame(Some(job), "it gave a wrong point".into());
    }
}
