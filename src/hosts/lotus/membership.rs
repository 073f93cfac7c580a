//! Keeps a session joined to the miner, and the miner's view of it true.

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

/// Between two looks at the miner.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// Between two requests to be called at a URL where another worker answers.
const WRONG_ADDRESS_PAUSE: Duration = Duration::from_mins(1);

struct Membership<'a> {
    worker: &'a Arc<Worker>,
    session: &'a Session,
    /// The session of the miner's process that was last seen.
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
    /// There were some at this time. They may yet turn up, as when the folder's disk is mounted late.
    Found(Instant),
    Settled,
}

impl Worker {
    /// Has the miner call a session, and again whenever the miner has restarted. It returns only when
    /// the miner refuses the token, and then only if the process `is_for_one_miner`.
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
        // A task that the worker had no use for stays in the miner's queue until the scheduler next
        // runs, and it has no timer for that.
        self.owes_wake |= availability.take_news();
        if self.owes_wake {
            miner.wake_scheduler()?;
            self.owes_wake = false;
        }
        self.settle_lost_calls()
    }

    /// The miner reports success if any worker answers at the URL. It asks that worker's version,
    /// which no heartbeat does.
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
            // Joining has told the miner.
            session.availability.take_news();
        }
        self.set_joined(true);
        info!("joined the miner, which calls {url}");
        Ok(())
    }

    /// A lost call would hold its sector and one of the worker's places for ever. It gets an error in
    /// the end, at which the miner repeats the task.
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
