//! Which tasks a session asks the miner for. The heartbeat fails while there are none, and the miner
//! then gives its tasks to other workers, keeps them, or proves its PoSts itself.

use std::{
    mem,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, bail};
use parking_lot::{Condvar, Mutex};

use crate::filecoin::Kind;

/// How long a session asks for nothing after a PoSt has failed in a way that would recur. The miner
/// starts a WindowPoSt again at the chain's next head, and then proves it itself.
const REST_TIME: Duration = Duration::from_mins(5);
/// The miner's period between heartbeats, and its time limit for one.
const HEARTBEAT_TIME: Duration = Duration::from_secs(10 + 5);

#[derive(Default)]
pub struct Availability {
    state: Mutex<Standing>,
    changed: Condvar,
}

#[derive(Default)]
struct Standing {
    /// What the service can prove now.
    provable: Vec<Kind>,
    /// Whether the miner's `SetEnabled` has disabled the session.
    is_disabled: bool,
    is_stopping: bool,
    /// When the latest heartbeat came, or `None` if it failed.
    last_heartbeat: Option<Instant>,
    /// Whether the miner may have tasks that wait for this session, and has not been told to look again:
    /// the offer has gained a task, or a heartbeat has gone missing.
    has_news: bool,
    /// When the latest rest (see [`REST_TIME`]) began, and the error that caused it.
    rest: Option<(Instant, String)>,
}

impl Standing {
    /// The tasks that the worker asks for, or why there are none.
    fn offer(&self) -> Result<&[Kind], &'static str> {
        match self {
            Self { is_stopping: true, .. } => Err("the worker is stopping"),
            Self { is_disabled: true, .. } => Err("the worker is disabled"),
            _ if self.provable.is_empty() => Err("the worker cannot get this proved: see its log"),
            _ => Ok(&self.provable),
        }
    }
}

impl Availability {
    fn change(&self, change: impl FnOnce(&mut Standing)) {
        let mut state = self.state.lock();
        let before = state.offer().unwrap_or_default().to_vec();
        change(&mut state);
        let is_larger = state.offer().unwrap_or_default().iter().any(|task| !before.contains(task));
        state.has_news |= is_larger;
        self.changed.notify_all();
    }

    /// Returns once the worker asks for tasks, or after `limit`.
    pub fn await_offer(&self, limit: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.offer().is_err(), limit);
    }

    pub fn offer(&self) -> Result<Vec<Kind>, &'static str> {
        self.state.lock().offer().map(<[Kind]>::to_vec)
    }

    /// Answers the miner's heartbeat.
    pub fn heartbeat(&self) -> Result<(), &'static str> {
        let mut state = self.state.lock();
        let answer = state.offer().map(drop);
        state.has_news |= state.last_heartbeat.is_some_and(|beat| beat.elapsed() >= HEARTBEAT_TIME);
        state.last_heartbeat = answer.is_ok().then(Instant::now);
        answer
    }

    /// Whether the miner still takes this session to be well: its latest heartbeat succeeded, and is recent.
    pub fn is_counted_on(&self) -> bool {
        self.state.lock().last_heartbeat.is_some_and(|beat| beat.elapsed() < HEARTBEAT_TIME)
    }

    pub fn is_enabled(&self) -> bool {
        !self.state.lock().is_disabled
    }

    pub fn set_enabled(&self, is_enabled: bool) {
        self.change(|state| state.is_disabled = !is_enabled);
    }

    pub fn set_provable(&self, provable: Vec<Kind>) {
        self.change(|state| state.provable = provable);
    }

    pub fn rest(&self, cause: &Error) {
        self.state.lock().rest = Some((Instant::now(), format!("{cause:#}")));
    }

    /// Fails for [`REST_TIME`] after a call of [`Self::rest`].
    pub fn check_rest(&self) -> Result<()> {
        match &self.state.lock().rest {
            Some((start, cause)) if start.elapsed() < REST_TIME => {
                bail!("for {REST_TIME:?} the miner is left to prove for itself, after: {cause}")
            }
            _ => Ok(()),
        }
    }

    pub fn stop(&self) {
        self.change(|state| state.is_stopping = true);
    }

    /// Whether the miner has had cause to look at its waiting tasks again since the last call of this method.
    pub fn take_news(&self) -> bool {
        mem::take(&mut self.state.lock().has_news)
    }
}
