//! Keeps a session joined to the miner, and keeps the miner's view of the session up to date.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, bail};
use tracing::{info, warn};
use uuid::Uuid;

use super::{Scheduler, Worker, miner::MinerError, session::Session};
use crate::hosts::retries::Complaint;

/// The time between two polls of the miner.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// The pause before asking the miner again to call a URL at which another worker has answered.
const WRONG_ADDRESS_PAUSE: Duration = Duration::from_mins(1);

struct Membership<'a> {
    worker: &'a Arc<Worker>,
    session: &'a Session,
    /// The id that the miner's process last gave, which changes when the miner restarts.
    miner_session: Option<Uuid>,
    next_join: Instant,
    /// Whether the miner has yet to be told to look at the worker's offer.
    owes_wake: bool,
    lost_calls: LostCalls,
}

/// The search for calls that the miner awaits, and that an earlier process did not leave in the folder.
#[derive(Clone, Copy)]
enum LostCalls {
    Unsought,
    /// Lost calls were found at this time. They may yet turn up, as when the folder's disk is mounted late.
    Found(Instant),
    Settled,
}

impl Worker {
    /// Joins a session to the miner, and joins it again whenever the miner has restarted. Returns only
    /// when the miner refuses the token, and then only if the process `is_for_one_miner`.
    pub fn stay_joined(self: &Arc<Self>, scheduler: Scheduler, is_for_one_miner: bool) -> Error {
        let (_span, session) = (self.span_of(scheduler).entered(), self.session(scheduler));
        let mut membership = Membership {
            worker: self,
            session,
            miner_session: None,
            next_join: Instant::now(),
            owes_wake: false,
            lost_calls: LostCalls::Unsought,
        };
        let mut complaint = Complaint::default();
        loop {
            match membership.look() {
                Ok(()) => _ = complaint.clear(),
                Err(error) if error.downcast_ref().is_some_and(MinerError::needs_other_token) => {
                    if is_for_one_miner {
                        return error;
                    }
                    membership.miner_session = None;
                    membership.set_joined(false);
                    complaint.raise("the worker cannot join without another token", error)
                }
                Err(error) if membership.is_joined() => {
                    complaint.raise("a call to the miner has failed", error)
                }
                Err(error) => complaint.raise("the worker cannot join, and keeps trying", error),
            }
            match membership.is_joined() || session.availability.offer().is_ok() {
                true => thread::sleep(LOOK_PERIOD),
                false => session.availability.await_offer(LOOK_PERIOD),
            }
        }
    }
}

impl Membership<'_> {
    fn is_joined(&self) -> bool {
        self.session.is_joined.load(Ordering::Relaxed)
    }

    fn set_joined(&self, is_joined: bool) {
        self.session.is_joined.store(is_joined, Ordering::Relaxed);
    }

    fn look(&mut self) -> Result<()> {
        let (miner, Session { availability, scheduler, .. }) = (&self.worker.miner, self.session);
        let miner_session = Some(miner.session()?);
        if self.miner_session != miner_session {
            self.set_joined(false);
            miner.forget_tokens();
            miner.check_own_token()?;
            (self.miner_session, self.next_join) = (miner_session, Instant::now());
        }
        // A WindowPoSt that waits for a worker is woken by one that joins, and not by one that is
        // enabled again.
        if scheduler.is_post() && availability.take_news() {
            self.set_joined(false);
        }
        if !self.is_joined() {
            // The miner would refuse a worker whose heartbeat fails.
            if availability.offer().is_err() || Instant::now() < self.next_join {
                return Ok(());
            }
            self.join()?;
        }
        if scheduler.is_post() {
            return Ok(());
        }
        // A task that the worker did not ask for stays in the miner's queue until the miner's scheduler
        // next runs, and that scheduler has no timer.
        self.owes_wake |= availability.take_news();
        if self.owes_wake {
            miner.wake_scheduler()?;
            self.owes_wake = false;
        }
        self.settle_lost_calls()
    }

    /// Asks the miner to connect to this session. The miner reports success if any worker answers at
    /// the URL, so this checks that the session was asked its version, which no heartbeat does.
    fn join(&mut self) -> Result<()> {
        let (session, url) = (self.session, &self.session.description.url);
        session.prepare_to_join();
        self.worker.miner.connect_worker(url)?;
        if !session.was_asked_version.load(Ordering::SeqCst) {
            self.next_join = Instant::now() + WRONG_ADDRESS_PAUSE;
            bail!(
                "the miner has reached another worker at {url}: give --listen or --advertise an address of this machine that the miner can call"
            );
        }
        if session.scheduler.is_post() {
            // Joining has already made the miner look at its waiting tasks.
            session.availability.take_news();
        }
        self.set_joined(true);
        info!("joined the miner, which calls {url}");
        Ok(())
    }

    /// Finds the calls that the miner awaits and the worker has lost, and after `lost_call_timeout`
    /// ends each with an error, at which the miner repeats the task. A lost call would otherwise hold
    /// its sector and one of the worker's places for ever.
    fn settle_lost_calls(&mut self) -> Result<()> {
        let (worker, timeout) = (self.worker, self.worker.settings.lost_call_timeout);
        let is_due = match self.lost_calls {
            LostCalls::Unsought => false,
            LostCalls::Found(at) if at.elapsed() >= timeout => true,
            LostCalls::Found(_) | LostCalls::Settled => return Ok(()),
        };
        if !worker.knows_stored_calls.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut lost = worker.miner.awaited_calls(self.session.id())?;
        lost.retain(|&call| !worker.calls.is_open(call));
        if is_due || lost.is_empty() {
            lost.into_iter().for_each(|call| worker.give_up(call));
            self.lost_calls = LostCalls::Settled;
        } else {
            warn!(
                "the miner awaits {} calls that are not in the call folder; unless they appear there within {timeout:?}, it is told to repeat them",
                lost.len()
            );
            self.lost_calls = LostCalls::Found(Instant::now());
        }
        Ok(())
    }
}
