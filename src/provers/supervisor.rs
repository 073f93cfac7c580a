//! A thread for each prover, which listens to its worker and replaces one that dies or hangs.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use tracing::{error, info, warn};

use super::{
    Provers,
    health::{ProverState, Strikes},
    placement::is_winning,
    scheduler::Scheduler,
};
use crate::worker::{Launch, Message, Worker};

/// How often a prover that hears nothing looks at its calls and its keys.
const TICK: Duration = Duration::from_millis(250);
/// A driver frees even the largest card's memory well within this.
const STOP_LIMIT: Duration = Duration::from_secs(10);

pub struct Supervisor {
    pub provers: Arc<Provers>,
    pub index: usize,
    pub launch: Launch,
    /// Learns how the first start went.
    pub first_start: Option<mpsc::Sender<Result<(), String>>>,
}

impl Supervisor {
    pub fn run(mut self) -> ! {
        let mut has_started = false;
        loop {
            let mut worker = Worker::spawn(&self.launch).map_err(|error| format!("{error:#}"));
            let pause = match worker
                .as_mut()
                .map_err(|error| error.clone())
                .and_then(|worker| Ok((worker.started()?, worker)))
            {
                Ok((state, worker)) => {
                    if !std::mem::replace(&mut has_started, true) {
                        let (name, capacity) = (&state.name, state.capacity_bytes);
                        info!("proving on {name}, with {} for keys and work", ByteSize(capacity));
                        self.launch.setup.device = self.launch.setup.device.again(capacity);
                    }
                    self.provers.change(|scheduler| {
                        scheduler.slots[self.index].enter_service(
                            worker.pid(),
                            worker.caller(),
                            state,
                        )
                    });
                    self.report(Ok(()));
                    self.serve(worker)
                }
                Err(fault) => {
                    warn!("prover {} cannot start a worker: {fault}", self.index);
                    self.provers.scheduler.lock().slots[self.index].blame(None, fault.clone());
                    self.report(Err(fault));
                    None
                }
            };
            if let Ok(worker) = worker {
                self.reap(worker);
            }
            if let Some(pause) =
                pause.or_else(|| self.take_pause(&mut self.provers.scheduler.lock()))
            {
                self.set_aside(&format!("keeps failing, and is set aside for {pause:?}"));
                let start = Instant::now();
                while start.elapsed() < pause && !self.is_paused() {
                    thread::sleep(TICK);
                }
            }
            self.wait_while_paused();
        }
    }

    fn is_paused(&self) -> bool {
        self.provers.scheduler.lock().slots[self.index].is_paused
    }

    /// A prover that comes back may have been repaired, so it starts with no strikes.
    fn wait_while_paused(&self) {
        if self.is_paused() {
            self.provers.scheduler.lock().slots[self.index].status.state = ProverState::Paused;
            info!("prover {} is paused, and has no worker", self.index);
            while self.is_paused() {
                thread::sleep(TICK);
            }
            let slot = &mut self.provers.scheduler.lock().slots[self.index];
            (slot.status.state, slot.strikes) = (ProverState::Restarting, Strikes::default());
        }
    }

    fn report(&mut self, outcome: Result<(), String>) {
        // This fails only if the service has given up starting.
        let _ = self.first_start.take().map(|report| report.send(outcome));
    }

    fn take_pause(&self, scheduler: &mut Scheduler) -> Option<Duration> {
        let mut others = (0..).zip(&scheduler.slots).filter(|&(index, _)| index != self.index);
        let capacity = scheduler.slots[self.index].status.capacity_bytes;
        let has_stand_in =
            others.any(|(_, slot)| slot.in_service() && 2 * slot.status.capacity_bytes >= capacity);
        scheduler.slots[self.index].strikes.take_pause(has_stand_in)
    }

    fn set_aside(&self, why: &str) {
        self.provers.change(|scheduler| {
            error!("{} {why}", scheduler.slots[self.index].status.name);
            scheduler.slots[self.index].status.state = ProverState::SetAside;
            scheduler.skip_loads(self.index);
        });
    }

    /// Returns once the worker has gone, so that the next finds the device's memory free.
    fn reap(&self, mut worker: Worker) {
        if !worker.stop(STOP_LIMIT) {
            let fault = format!("its worker, process {}, does not end when killed", worker.pid());
            self.provers.scheduler.lock().slots[self.index].status.last_fault = Some(fault.clone());
            self.set_aside(&format!("is set aside, since {fault}"));
            while !worker.stop(STOP_LIMIT) {}
        }
    }

    /// Returns when the worker must go, with the pause that is already known to follow.
    fn serve(&self, worker: &mut Worker) -> Option<Duration> {
        loop {
            let heard = worker.listen(TICK);
            let ended = self.provers.change(|scheduler| {
                match heard.and_then(|heard| self.attend(scheduler, heard)) {
                    Ok(()) if scheduler.slots[self.index].is_paused => {
                        let slot = &mut scheduler.slots[self.index];
                        (!slot.has_calls()).then(|| slot.leave_service()).map(|_| None)
                    }
                    Ok(()) => {
                        let pause = self.take_pause(scheduler)?;
                        scheduler.withdraw(self.index, None);
                        Some(Some(pause))
                    }
                    Err(fault) => {
                        let job = scheduler.withdraw(self.index, Some(&fault));
                        let slot = &mut scheduler.slots[self.index];
                        let name = &slot.status.name;
                        warn!(job = job.map(|job| job.to_string()), "restarting {name}: {fault}");
                        slot.blame(job, fault);
                        Some(None)
                    }
                }
            });
            if let Some(pause) = ended {
                return pause;
            }
        }
    }

    /// The error is the worker's fault.
    fn attend(&self, scheduler: &mut Scheduler, heard: Option<Message>) -> Result<(), String> {
        let Provers { keys, preloads, key_idle_timeout, .. } = &*self.provers;
        if let Some(Message { call, outcome, state }) = heard {
            scheduler.slots[self.index].note(state);
            scheduler.slots[self.index].hear(call);
            let loaded = outcome.map(|outcome| scheduler.answer(self.index, call, outcome));
            if let Some(key) = loaded.transpose()?.flatten() {
                let keys = keys.clone();
                thread::spawn(move || keys.audit(key.circuit).map_err(|error| error!("{error:#}")));
            }
        }
        let slot = &mut scheduler.slots[self.index];
        let is_idle = |_, key, unused: Duration| {
            unused > *key_idle_timeout
                && !is_winning(key)
                && preloads.iter().all(|preload| preload.circuit != key.circuit)
                && scheduler.active_jobs.iter().all(|job| job.key != key)
        };
        if slot.mark_for_eviction(is_idle) {
            slot.rewarm.notify_one();
        }
        slot.overdue()
            .map_or(Ok(()), |limit| Err(format!("the worker gave no answer within {limit:?}")))
    }
}
