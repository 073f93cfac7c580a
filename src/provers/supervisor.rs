//! A thread for each prover, which watches its worker and carries out the steps of its life.

use std::{
    mem,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use tracing::{error, info, warn};

use super::{
    Provers,
    life::{Event, Facts, Life},
    placement::is_winning,
    scheduler::Scheduler,
};
use crate::{
    keys::KeyId,
    worker::{Launch, Message, StartError, State, Worker},
};

/// How often a supervisor checks its prover's calls and keys while the worker is silent.
const TICK: Duration = Duration::from_millis(250);
/// How long a worker may take to start. The driver compiles the kernels for a card that is newer than the
/// build, which takes minutes.
const START_LIMIT: Duration = Duration::from_secs(600);
/// How long a worker has to end its calls and free its keys for another program's PoSt. Killing it
/// is quicker than waiting longer, but costs the next WinningPoSt the start of a new worker.
const CLEARING_TIME: Duration = Duration::from_millis(700);
/// Replaces [`CLEARING_TIME`] while the worker proves a WinningPoSt.
const WINNING_CLEARING_TIME: Duration = Duration::from_millis(1200);

pub struct Supervisor {
    provers: Arc<Provers>,
    index: usize,
    launch: Launch,
    worker: Option<Worker>,
}

/// What the supervisor has learnt of its worker in one tick.
enum News {
    Nothing,
    Started(State),
    NoRoom(String),
    Heard(Message),
    Lost(String),
    Gone,
}

impl Supervisor {
    pub fn new(provers: Arc<Provers>, index: usize, launch: Launch) -> Self {
        Self { provers, index, launch, worker: None }
    }

    pub fn run(mut self) -> ! {
        let (provers, mut life, mut since) = (self.provers.clone(), Life::Starting, Instant::now());
        loop {
            let news = self.wait(life, since.elapsed());
            let next = provers.change(|scheduler| self.step(scheduler, news, since.elapsed()));
            if next != life {
                (life, since) = (next, Instant::now());
            }
        }
    }

    /// Waits about a tick at most for news of the worker. Starts or kills the worker if `life` calls for
    /// that.
    fn wait(&mut self, life: Life, elapsed: Duration) -> News {
        let news = match (life, &mut self.worker) {
            (Life::Starting, None) => match Worker::spawn(&self.launch) {
                Ok(worker) => {
                    self.worker = Some(worker);
                    Ok(None)
                }
                Err(error) => Err(format!("{error:#}")),
            },
            (Life::Starting, _) if elapsed > START_LIMIT => {
                Err(format!("the worker gave no answer within {START_LIMIT:?}"))
            }
            (Life::Starting, Some(worker)) => match worker.started(TICK) {
                Ok(state) => Ok(state.map(News::Started)),
                Err(StartError::NoRoom(why)) => Ok(Some(News::NoRoom(why))),
                Err(StartError::Broken(why)) => Err(why),
            },
            (Life::Serving, Some(worker)) => worker.listen(TICK).map(|at| at.map(News::Heard)),
            (Life::Stopping { .. } | Life::Stuck { .. }, worker) => {
                worker.take_if(|worker| worker.stop(TICK));
                Ok(worker.is_none().then_some(News::Gone))
            }
            (Life::AwaitingRoom | Life::Serving | Life::SetAside { .. } | Life::Paused, _) => {
                thread::sleep(TICK);
                Ok(None)
            }
        };
        news.map_or_else(News::Lost, |news| news.unwrap_or(News::Nothing))
    }

    /// Handles `news`, moves the prover to its next state, and returns that state.
    fn step(&mut self, scheduler: &mut Scheduler, news: News, elapsed: Duration) -> Life {
        let (index, life) = (self.index, scheduler.slots[self.index].life());
        self.launch.setup.is_restart |= matches!(news, News::Started(_) | News::Lost(_));
        let outcome = match news {
            News::Started(state) => Ok(self.connect(scheduler, state)),
            News::NoRoom(why) => Ok(self.await_memory(scheduler, why)),
            News::Lost(fault) => Err(fault),
            News::Gone => Ok(Event::Gone),
            News::Heard(message) => {
                self.hear(scheduler, message).and_then(|()| self.attend(scheduler))
            }
            News::Nothing => self.attend(scheduler),
        };
        let event = outcome.unwrap_or_else(|fault| {
            self.lose(scheduler, life, fault);
            Event::Lost
        });
        let has_worker = life == Life::Serving || event == Event::Lost;
        let rest = if has_worker { scheduler.take_rest(index) } else { None };
        let slot = &scheduler.slots[index];
        let facts = Facts {
            elapsed,
            pause_is_asked: slot.pause_is_asked,
            has_calls: slot.has_calls(),
            rest,
            post_waits: scheduler.post_waits,
            is_in_the_way: self.is_in_the_way(scheduler),
        };
        let next = life.step(event, facts);
        if next != life {
            if life == Life::Serving {
                let is_own_fault =
                    event == Event::Lost || (rest.is_some() && !facts.pause_is_asked);
                scheduler.slots[index].status.restarts += u64::from(is_own_fault);
            }
            self.enter(scheduler, next);
        }
        next
    }

    fn connect(&self, scheduler: &mut Scheduler, state: State) -> Event {
        let (slot, worker) = (&mut scheduler.slots[self.index], self.worker.as_ref());
        if slot.largest_capacity.is_none() {
            let (name, allowance) = (&state.name, ByteSize(state.memory.allowance(0)));
            let capacity = ByteSize(state.memory.capacity);
            info!("proving on {name}, with {allowance} of {capacity} for keys and work");
        }
        let worker = worker.expect("it has just answered");
        slot.connect(worker.pid(), worker.caller(), state);
        Event::Started
    }

    fn await_memory(&self, scheduler: &mut Scheduler, why: String) -> Event {
        let slot = &mut scheduler.slots[self.index];
        if !mem::replace(&mut slot.awaits_memory, true) {
            warn!("prover {} waits for other programs to free its GPU's memory: {why}", self.index);
        }
        slot.status.last_fault = Some(why);
        scheduler.skip_loads(self.index);
        Event::NoRoom
    }

    /// Whether the worker still has a key that it should have freed for another program's PoSt. False
    /// while the keys' disk has a fault, since a worker that waits for that disk would not exit if
    /// killed.
    fn is_in_the_way(&self, scheduler: &Scheduler) -> bool {
        let slot = &scheduler.slots[self.index];
        let limit = if slot.proves_winning_post() { WINNING_CLEARING_TIME } else { CLEARING_TIME };
        slot.keys().any(|key| scheduler.priority_lock.keeps_out(key.circuit.kind) > Some(limit))
            && self.provers.keys.disk.fault().is_none()
    }

    fn lose(&self, scheduler: &mut Scheduler, life: Life, fault: String) {
        let job =
            (life == Life::Serving).then(|| scheduler.withdraw(self.index, Some(&fault))).flatten();
        let slot = &mut scheduler.slots[self.index];
        match life {
            Life::Serving => {
                warn!(
                    job = job.map(|job| job.to_string()),
                    "restarting {}: {fault}", slot.status.name
                )
            }
            _ => warn!("prover {} cannot start a worker: {fault}", self.index),
        }
        slot.awaits_memory = false;
        slot.blame(job, fault);
    }

    fn enter(&self, scheduler: &mut Scheduler, life: Life) {
        let index = self.index;
        if matches!(life, Life::Stopping { .. }) && scheduler.slots[index].is_connected() {
            scheduler.withdraw(index, None);
        }
        let slot = &mut scheduler.slots[index];
        slot.enter(life);
        let name = &slot.status.name;
        match life {
            Life::Stuck { .. } => {
                let pid = self.worker.as_ref().map_or(0, Worker::pid);
                let fault = format!("its worker, process {pid}, does not end when killed");
                error!("{name} is set aside, since {fault}");
                slot.status.last_fault = Some(fault);
            }
            Life::SetAside { rest } => {
                error!("{name} keeps failing, and is set aside for {rest:?}")
            }
            Life::Paused => info!("prover {index} is paused, and has no worker"),
            Life::Starting | Life::AwaitingRoom | Life::Serving | Life::Stopping { .. } => return,
        }
        scheduler.skip_loads(index);
    }

    /// Handles a message from the worker. An error means that the worker is broken.
    fn hear(&self, scheduler: &mut Scheduler, message: Message) -> Result<(), String> {
        let Message { call, outcome, state } = message;
        scheduler.slots[self.index].note(state);
        scheduler.slots[self.index].calls.hear(call);
        let loaded = outcome.map(|outcome| scheduler.answer(self.index, call, outcome));
        if let Some(key) = loaded.transpose()?.flatten() {
            self.provers.keys.start_audit(key);
        }
        Ok(())
    }

    /// Evicts idle and outdated keys, and those that are in the way of another program's PoSt.
    /// An error means that the worker has hung.
    fn attend(&self, scheduler: &mut Scheduler) -> Result<Event, String> {
        let Provers { keys, preloads, key_idle_timeout, .. } = &*self.provers;
        for outdated in keys.states.take_outdated() {
            for slot in &mut scheduler.slots {
                if slot.mark_for_eviction(|_, key, _| key == outdated) {
                    slot.rewarm.notify_one();
                }
            }
        }
        let slot = &mut scheduler.slots[self.index];
        let is_idle = |_, key, unused: Duration| {
            unused > *key_idle_timeout
                && !is_winning(key)
                && keys.can_load(key.circuit)
                && preloads.iter().all(|preload| preload.circuit != key.circuit)
                && scheduler.active_jobs.iter().all(|job| job.key != key)
        };
        if slot.mark_for_eviction(is_idle) {
            slot.rewarm.notify_one();
        }
        let is_kept_out =
            |_, key: KeyId, _| scheduler.priority_lock.keeps_out(key.circuit.kind).is_some();
        if slot.mark_for_eviction(is_kept_out) {
            info!("another program's PoSt gets {}", slot.status.name);
            slot.rewarm.notify_one();
        }
        // A new worker would hang as well, and would have lost the keys that this one has.
        if keys.disk.fault().is_some() {
            slot.calls.excuse_disk_calls();
        }
        let hung = |limit| Err(format!("the worker gave no answer within {limit:?}"));
        slot.overdue().map_or(Ok(Event::Nothing), hung)
    }
}
