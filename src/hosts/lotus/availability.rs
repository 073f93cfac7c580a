//! Which tasks the worker asks the miner for. The heartbeat fails while there are none, and the miner
//! then gives its tasks to other workers, or keeps them.

use std::{
    mem, thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result};
use parking_lot::{Condvar, Mutex};
use tracing::info;

use super::{Worker, call::Task};
use crate::{
    client::{self, Trouble},
    filecoin::SectorSize,
    hosts::retries::Complaint,
};

/// Between two looks at the service.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// The miner's period between heartbeats, and its time limit for one.
const HEARTBEAT_TIME: Duration = Duration::from_secs(10 + 5);

#[derive(Default)]
pub struct Availability {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// What the service can prove now.
    provable: Vec<Task>,
    /// By `SetEnabled`.
    is_disabled: bool,
    is_stopping: bool,
    /// When the latest heartbeat succeeded, unless it failed.
    last_heartbeat: Option<Instant>,
    /// Whether a task has been added to the offer since the miner was last told to look at it.
    has_grown: bool,
}

impl State {
    /// The tasks that the worker asks for, or why there are none.
    fn offer(&self) -> Result<&[Task], &'static str> {
        match self {
            Self { is_stopping: true, .. } => Err("the worker is stopping"),
            Self { is_disabled: true, .. } => Err("the worker is disabled"),
            _ if self.provable.is_empty() => Err("the worker's service cannot prove: see its log"),
            _ => Ok(&self.provable),
        }
    }
}

impl Availability {
    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        let before = state.offer().unwrap_or_default().to_vec();
        change(&mut state);
        let is_larger = state.offer().unwrap_or_default().iter().any(|task| !before.contains(task));
        state.has_grown |= is_larger;
        self.changed.notify_all();
    }

    /// Returns once the worker asks for tasks, or after `limit`.
    pub fn await_offer(&self, limit: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.offer().is_err(), limit);
    }

    pub fn offer(&self) -> Result<Vec<Task>, &'static str> {
        self.state.lock().offer().map(<[Task]>::to_vec)
    }

    /// Answers the miner's heartbeat.
    pub fn heartbeat(&self) -> Result<(), &'static str> {
        let mut state = self.state.lock();
        let answer = state.offer().map(drop);
        state.last_heartbeat = answer.is_ok().then(Instant::now);
        answer
    }

    /// Whether the miner still takes this worker to be well.
    pub fn is_counted_on(&self) -> bool {
        self.state.lock().last_heartbeat.is_some_and(|beat| beat.elapsed() < HEARTBEAT_TIME)
    }

    pub fn is_enabled(&self) -> bool {
        !self.state.lock().is_disabled
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.change(|state| state.is_disabled = !is_enabled);
    }

    pub fn stop(&self) {
        self.change(|state| state.is_stopping = true);
    }

    /// Whether the offer has gained a task since this was last asked.
    pub fn take_growth(&self) -> bool {
        mem::take(&mut self.state.lock().has_grown)
    }
}

/// What a look at the service found.
#[derive(Default)]
struct Look {
    provable: Vec<Task>,
    /// Why a task is missing from `provable`.
    hindrance: Option<Error>,
}

impl Worker {
    /// Keeps the offer to what the service can prove. It returns only if the service refuses the token
    /// before it has ever taken it.
    pub fn watch_service(&self) -> Error {
        let (mut size, mut complaint, mut has_been_ready) = (None, Complaint::default(), false);
        loop {
            let Look { provable, hindrance } = match self.look_at_service(&mut size) {
                Ok(look) => look,
                Err(error) if !has_been_ready && is_refused_token(&error) => return error,
                Err(error) => Look { provable: Vec::new(), hindrance: Some(error) },
            };
            match (hindrance, &provable[..]) {
                (None, _) if complaint.clear() => info!("the worker asks for tasks"),
                (None, _) => {}
                (Some(cause), []) => complaint.raise("the worker asks for no tasks", cause),
                (Some(cause), _) => complaint.raise("the worker asks for one type of task", cause),
            }
            has_been_ready |= !provable.is_empty();
            self.availability.change(|state| state.provable = provable);
            thread::sleep(LOOK_PERIOD);
        }
    }

    /// `size` is that of the miner's sectors. The service is asked before the miner is, so that a wrong
    /// URL or token shows while the miner is down too.
    fn look_at_service(&self, size: &mut Option<SectorSize>) -> Result<Look> {
        let mut look = Look::default();
        for task in Task::ALL {
            match self.client.check_ready(task.kind(), *size) {
                Ok(()) => look.provable.push(task),
                Err(error @ client::Error::Trouble(Trouble::Unavailable { .. })) => {
                    look.hindrance.get_or_insert(Error::from(error).context(task.kind()));
                }
                Err(other) => return Err(other.into()),
            }
        }
        if look.provable.is_empty() {
            return Ok(look);
        }
        self.client.check_access()?;
        if size.is_none() {
            *size = Some(self.miner.sector_size()?);
            return self.look_at_service(size);
        }
        Ok(look)
    }
}

fn is_refused_token(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(client::Error::Trouble(Trouble::Unauthorized(_))))
}
