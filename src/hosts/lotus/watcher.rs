//! Watches the service, and limits the tasks that each session asks for to those that can be proved.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    thread,
    time::Duration,
};

use anyhow::{Error, Result};
use tracing::info;

use super::{Scheduler, Worker, session::Session};
use crate::{
    client::{self, Trouble},
    filecoin::{Kind, SectorSize},
    hosts::retries::Complaint,
};

/// The time between two checks of the service.
const LOOK_PERIOD: Duration = Duration::from_secs(1);

/// What one check of the service found.
#[derive(Default)]
struct Look {
    provable: Vec<Kind>,
    /// Why a kind is missing from `provable`.
    hindrance: Option<Error>,
}

impl Worker {
    /// Keeps a session's offer in step with what the service can prove. Returns only if the service refuses
    /// the token before it has ever been ready. All the sessions of a process share `has_been_ready`.
    pub fn watch_service(&self, scheduler: Scheduler, has_been_ready: &AtomicBool) -> Error {
        let (_span, session) = (self.span_of(scheduler).entered(), self.session(scheduler));
        let (mut size, mut complaint) = (None, Complaint::default());
        loop {
            let Look { provable, hindrance } = match self.look(session, &mut size) {
                Ok(look) => look,
                Err(error)
                    if is_refused_token(&error) && !has_been_ready.load(Ordering::SeqCst) =>
                {
                    return error;
                }
                Err(error) => Look { provable: Vec::new(), hindrance: Some(error) },
            };
            match (hindrance, &provable[..]) {
                (None, _) if complaint.clear() => info!("the worker asks for tasks"),
                (None, _) => {}
                (Some(cause), []) => complaint.raise("the worker asks for no tasks", cause),
                (Some(cause), _) => complaint.raise("the worker asks for one type of task", cause),
            }
            has_been_ready.fetch_or(!provable.is_empty(), Ordering::SeqCst);
            session.availability.set_provable(provable);
            thread::sleep(LOOK_PERIOD);
        }
    }

    /// Rests a session after the service has failed a sound PoSt, if the service still seems ready. The
    /// cause is then one that no check shows, such as a token for other miners or a full queue, and the
    /// miner's next try would end in the same way unless the session leaves.
    pub(super) fn rest_if_ready(&self, scheduler: Scheduler, size: SectorSize, cause: &Error) {
        let session = self.session(scheduler);
        if self.look(session, &mut Some(size)).is_ok_and(|look| look.hindrance.is_none()) {
            session.availability.rest(cause);
        }
    }

    /// Checks which of a session's kinds can be proved now. `size` caches the miner's sector size. The
    /// service is asked before the miner is, so that a wrong URL or token shows while the miner is down too.
    fn look(&self, session: &Session, size: &mut Option<SectorSize>) -> Result<Look> {
        let (mut look, is_post) = (Look::default(), session.scheduler.is_post());
        for &kind in session.scheduler.kinds() {
            match self.client.check_ready(kind, *size) {
                Ok(()) => look.provable.push(kind),
                Err(error @ client::Error::Trouble(Trouble::Unavailable { .. })) => {
                    look.hindrance.get_or_insert(Error::from(error).context(kind));
                }
                Err(other) => return Err(other.into()),
            }
        }
        if look.provable.is_empty() {
            return Ok(look);
        }
        // This check needs the service's store, and a PoSt does not.
        match self.client.check_access().map_err(Error::from) {
            Err(error) if !is_post || is_refused_token(&error) => return Err(error),
            _ => {}
        }
        if size.is_none() {
            *size = Some(self.miner.sector_size()?);
            return self.look(session, size);
        }
        if is_post {
            session.availability.check_rest()?;
            self.miner.check_index()?;
            self.storage.check_barriers(&self.miner)?;
        }
        Ok(look)
    }
}

fn is_refused_token(error: &Error) -> bool {
    matches!(error.downcast_ref(), Some(client::Error::Trouble(Trouble::Unauthorized(_))))
}
