//! The provers: which of them runs each task and holds each key, and what happens when one fails.

mod calls;
mod health;
mod laps;
mod life;
mod obstacles;
mod placement;
mod preload;
mod priority_lock;
mod scheduler;
mod slot;
mod supervisor;
mod task;

use std::{
    path::PathBuf,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use tokio::{sync::oneshot, time::sleep};
use tracing::{error, info};
use uuid::Uuid;

pub use self::{
    health::{ProverState, ProverStatus},
    placement::{room_alone, share},
    preload::Preload,
    slot::Activity,
    task::{Done, SharedWitness, Work},
};
use self::{
    priority_lock::PriorityLock,
    scheduler::{ActiveJob, Scheduler},
    slot::Slot,
    supervisor::Supervisor,
    task::{Purpose, Task},
};
use crate::{
    failure::{Failure, JobError},
    filecoin::{Circuit, Invalid, Kind, Statement},
    groth16::Need,
    health::{Dependency, Fault},
    keys::{KeyId, WatchedKeys},
    queue::Rank,
    worker::Launch,
};

/// How long the service's start waits for the other provers, once one has a worker.
const STRAGGLER_TIME: Duration = Duration::from_secs(10);

pub struct Settings {
    /// How long a worker may be silent about a task before it counts as hung.
    pub task_timeout: Duration,
    /// The circuits whose keys stay loaded, as WinningPoSt keys do. Any other key is evicted once it has
    /// been unused for `key_idle_timeout`.
    pub preload: Vec<Circuit>,
    pub key_idle_timeout: Duration,
    /// Where bellperson's lock files are, if other programs' PoSts may want the devices.
    pub lock_dir: Option<PathBuf>,
}

pub struct Provers {
    pub keys: Arc<WatchedKeys>,
    /// The back end's name, from [`crate::worker::Device::backend`]. All provers have the same one.
    pub backend: &'static str,
    scheduler: Mutex<Scheduler>,
    preloads: Vec<Arc<Preload>>,
    key_idle_timeout: Duration,
}

/// A guard that keeps a job's key from being evicted for a job of a lower rank.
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
    /// Starts a prover for each launch. Returns once they have tried to start a worker, and fails if none
    /// could.
    pub async fn start(
        launches: Vec<Launch>,
        keys: Arc<WatchedKeys>,
        settings: Settings,
    ) -> Result<Arc<Self>> {
        let Settings { task_timeout, mut preload, key_idle_timeout, lock_dir } = settings;
        let lock = lock_dir.as_deref().map(PriorityLock::watch).transpose()?.unwrap_or_default();
        preload.sort_by_key(|circuit| circuit.kind != Kind::WinningPost);
        let slot = |index: usize| Slot::new(index, task_timeout, preload.is_empty());
        let provers = Arc::new(Self {
            keys,
            backend: launches[0].setup.device.backend(),
            scheduler: Scheduler::new((0..launches.len()).map(slot).collect(), lock).into(),
            preloads: preload.into_iter().map(|circuit| Arc::new(circuit.into())).collect(),
            key_idle_timeout,
        });
        for (index, launch) in launches.into_iter().enumerate() {
            let supervisor = Supervisor::new(provers.clone(), index, launch);
            thread::Builder::new().name(format!("prover-{index}")).spawn(|| supervisor.run())?;
        }
        provers.first_starts().await?;
        for index in 0..provers.count() {
            tokio::spawn(provers.clone().keep_warm(index));
        }
        Ok(provers)
    }

    async fn first_starts(&self) -> Result<()> {
        let has_started = |slot: &Slot| slot.largest_capacity.is_some() || slot.awaits_memory;
        let has_tried = |slot: &Slot| has_started(slot) || slot.status.last_fault.is_some();
        let mut first_start: Option<Instant> = None;
        loop {
            sleep(Duration::from_millis(2)).await;
            let slots = &self.scheduler.lock().slots;
            let all_have_tried = slots.iter().all(has_tried);
            if slots.iter().any(has_started) {
                if all_have_tried
                    || first_start.get_or_insert_with(Instant::now).elapsed() > STRAGGLER_TIME
                {
                    return Ok(());
                }
            } else if all_have_tried {
                bail!(
                    "no prover can start: {}",
                    slots[0].status.last_fault.as_deref().unwrap_or_default()
                );
            }
        }
    }

    /// Returns, with the cause, once no prover has been able to start a worker for `limit`.
    pub async fn unable_to_start(&self, limit: Duration) -> String {
        loop {
            sleep(limit.min(Duration::from_secs(1))).await;
            let slots = &self.scheduler.lock().slots;
            if slots.iter().all(|slot| slot.trying_for() >= Some(limit) && !slot.pause_is_asked) {
                return slots[0].status.last_fault.clone().unwrap_or_default();
            }
        }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Scheduler) -> T) -> T {
        let unloadable = Circuit::all().filter(|&circuit| !self.keys.can_load(circuit)).collect();
        let scheduler = &mut *self.scheduler.lock();
        scheduler.unloadable = unloadable;
        let value = change(scheduler);
        scheduler.dispatch();
        value
    }

    /// Asks a prover to pause or resume, which its supervisor carries out. Returns its status, or `None`
    /// if there is no such prover.
    pub fn set_paused(&self, prover: usize, paused: bool) -> Option<ProverStatus> {
        self.change(|scheduler| {
            scheduler.slots.get_mut(prover)?.pause_is_asked = paused;
            if paused {
                scheduler.skip_loads(prover);
            }
            Some(scheduler.slots[prover].activity().status)
        })
    }

    /// Records whether a PoSt waits for a prover. While one does, provers that are set aside are retried
    /// sooner.
    pub fn set_post_waits(&self, waits: bool) {
        self.scheduler.lock().post_waits = waits;
    }

    /// Forgets how many workers were lost under a job, once the job has ended.
    pub fn forget(&self, job: Uuid) {
        self.scheduler.lock().forget(job);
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

    pub fn hold_key(&self, job: Uuid, rank: &Rank, key: KeyId) -> KeyHold<'_> {
        self.scheduler.lock().active_jobs.push(ActiveJob { job, rank: rank.clone(), key });
        KeyHold { provers: self, job }
    }

    /// Whether a task of this key would be next on a prover, and would need no load.
    pub fn lack_work_for(&self, key: KeyId) -> bool {
        self.scheduler.lock().lacks_work_for(key)
    }

    /// Queues the tasks together, so that each prover knows what follows its first.
    pub fn push(
        &self,
        (key, need): (KeyId, Need),
        works: Vec<Work>,
    ) -> Vec<impl Future<Output = Result<Done, JobError>> + use<>> {
        let may_generate = self.keys.states.may_generate(key.circuit);
        let put = |scheduler: &mut Scheduler, work: Work| {
            let (reply, result) = oneshot::channel();
            scheduler.put(Task::new(key, need, may_generate, Purpose::Prove(work, reply)));
            async {
                result
                    .await
                    .unwrap_or_else(|_| Err(Dependency::Prover.fault("its task was lost").into()))
            }
        };
        self.change(|scheduler| works.into_iter().map(|work| put(scheduler, work)).collect())
    }

    /// Drops the tasks that no job waits for, and with them their witnesses.
    pub fn sweep(&self) {
        self.change(|_| ());
    }

    /// The provers that can hold a key: those in service first, and among them those that have it loaded.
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

    /// The process id of a prover's worker, if the prover is in service.
    pub fn serving_worker(&self, prover: usize) -> Option<u32> {
        let slot = &self.scheduler.lock().slots[prover];
        slot.status.pid.filter(|_| slot.in_service())
    }

    /// Whether a prover has one of the circuit's keys loaded.
    pub fn holds(&self, prover: usize, circuit: Circuit) -> bool {
        let slot = &self.scheduler.lock().slots[prover];
        [true, false].iter().any(|&derived| slot.residency(KeyId { circuit, derived }).is_some())
    }

    /// Takes the outcome of a prover's canary, and logs the start and the end of a fault.
    pub fn note_canary(&self, prover: usize, circuit: Circuit, fault: Option<Fault>) {
        let slot = &mut self.scheduler.lock().slots[prover];
        let name = &slot.status.name;
        match (slot.canary_faults.remove(&circuit), fault) {
            (before, Some(Fault { dependency, detail })) => {
                let detail = format!("a sample {circuit} has failed on {name}: {detail}");
                before.is_none().then(|| error!("{detail}"));
                slot.canary_faults.insert(circuit, Fault { dependency, detail });
            }
            (Some(past), None) => info!("this fault has passed: {past}"),
            (None, None) => {}
        }
    }

    /// Gives a prover a strike for its part in a job.
    pub fn blame(&self, prover: usize, job: Uuid, fault: &str) {
        self.scheduler.lock().slots[prover].blame(Some(job), fault.into());
    }
}
