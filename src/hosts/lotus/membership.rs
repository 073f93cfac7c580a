//! Keeps the worker joined to the miner, and the miner's view of the worker true.

use std::{
    sync::{Arc, atomic::Ordering},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, bail};
use tracing::{info, warn};
use uuid::Uuid;

use super::{Worker, miner::MinerError};
use crate::hosts::retries::Complaint;

/// Between two looks at the miner.
const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// Between two requests to be called at a URL where another worker answers.
const WRONG_ADDRESS_PAUSE: Duration = Duration::from_mins(1);

struct Membership<'a> {
    worker: &'a Arc<Worker>,
    /// The session of the miner's process that was last seen.
    miner_session: Option<Uuid>,
    /// Whether that process has called this worker.
    is_joined: bool,
    next_join: Instant,
    /// Whether the miner has yet to be told to look at the worker's offer.
    owes_wake: bool,
    lost_calls: LostCalls,
    lost_call_timeout: Duration,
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
    /// Has the miner call this worker, and again whenever the miner has restarted. It returns only
    /// when the miner refuses the token.
    pub fn stay_joined(self: &Arc<Self>, lost_call_timeout: Duration) -> Error {
        let mut membership = Membership {
            worker: self,
            miner_session: None,
            is_joined: false,
            next_join: Instant::now(),
            owes_wake: false,
            lost_calls: LostCalls::Unsought,
            lost_call_timeout,
        };
        let mut complaint = Complaint::default();
        loop {
            match membership.look() {
                Ok(()) => _ = complaint.clear(),
                Err(error) if error.downcast_ref().is_some_and(MinerError::needs_other_token) => {
                    return error;
                }
                Err(error) if membership.is_joined => {
                    complaint.raise("a call to the miner has failed", error)
                }
                Err(error) => complaint.raise("the worker cannot join, and keeps trying", error),
            }
            match membership.is_joined || self.availability.offer().is_ok() {
                true => thread::sleep(LOOK_PERIOD),
                false => self.availability.await_offer(LOOK_PERIOD),
            }
        }
    }
}

impl Membership<'_> {
    fn look(&mut self) -> Result<()> {
        let Worker { miner, availability, .. } = &**self.worker;
        let session = Some(miner.session()?);
        if self.miner_session != session {
            self.is_joined = false;
            miner.forget_tokens();
            miner.check_own_token()?;
            (self.miner_session, self.next_join) = (session, Instant::now());
        }
        if !self.is_joined {
            // The miner would refuse a worker whose heartbeat fails.
            if availability.offer().is_err() || Instant::now() < self.next_join {
                return Ok(());
            }
            self.join()?;
        }
        // A task that the worker had no use for stays in the miner's queue until the scheduler next
        // runs, and it has no timer for that.
        self.owes_wake |= availability.take_growth();
        if self.owes_wake {
            miner.wake_scheduler()?;
            self.owes_wake = false;
        }
        self.settle_lost_calls()
    }

    /// The miner reports success if any worker answers at the URL. It asks that worker's version,
    /// which no heartbeat does.
    fn join(&mut self) -> Result<()> {
        let Worker { miner, description, was_asked_version, .. } = &**self.worker;
        let url = &description.url;
        was_asked_version.store(false, Ordering::SeqCst);
        miner.connect_worker(url)?;
        if !was_asked_version.load(Ordering::SeqCst) {
            self.next_join = Instant::now() + WRONG_ADDRESS_PAUSE;
            bail!(
                "the miner has reached another worker at {url}: give --listen or --advertise an address of this machine that the miner can call"
            );
        }
        self.is_joined = true;
        info!("joined the miner, which calls {url}");
        Ok(())
    }

    /// A lost call would hold its sector and one of the worker's places for ever. It gets an error in
    /// the end, at which the miner repeats the task.
    fn settle_lost_calls(&mut self) -> Result<()> {
        let is_due = match self.lost_calls {
            LostCalls::Unsought => false,
            LostCalls::Found(at) if at.elapsed() >= self.lost_call_timeout => true,
            LostCalls::Found(_) | LostCalls::Settled => return Ok(()),
        };
        let worker = self.worker;
        if !worker.knows_stored_calls.load(Ordering::Acquire) {
            return Ok(());
        }
        let mut lost = worker.miner.awaited_calls(worker.description.session())?;
        lost.retain(|&call| !worker.calls.is_open(call));
        if is_due || lost.is_empty() {
            lost.into_iter().for_each(|call| worker.give_up(call));
            self.lost_calls = LostCalls::Settled;
        } else {
            warn!(
                "the miner awaits {} calls that are not in the call folder; unless they appear there within {:?}, it is told to repeat them",
                lost.len(),
                self.lost_call_timeout
            );
            self.lost_calls = LostCalls::Found(Instant::now());
        }
        Ok(())
    }
}
