//! Which job a replica takes next, and when.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::{sync::watch, time::sleep};
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use super::{Replica, jittered};
use crate::{
    filecoin::Kind,
    store::{Claimed, Job, Lease, Room, Want},
};

/// A new job is left to better replicas for a step by one whose provers are all busy, and for two by
/// one that would have to load its key.
const STEP: Duration = Duration::from_millis(100);
/// The pauses after a notice, in steps. They also cover the jobs that came too soon to be announced.
const LOOKS: [u32; 4] = [1, 1, 1, 3];
/// One claim in this many is of the oldest job, so that low priorities still finish.
const OLDEST_EVERY: u64 = 16;
/// The oldest job is worth a change of keys once it has waited this long.
const STARVED: Duration = Duration::from_mins(10);

/// A key that a replica has.
pub struct Key {
    pub name: String,
    pub loaded: bool,
    /// The host memory that a job for it could have now.
    pub host_bytes: u64,
}

pub struct Offer {
    /// Those in service.
    pub provers: usize,
    pub keys: Vec<Key>,
}

#[derive(Clone)]
pub(super) struct Held {
    pub lease: Lease,
    pub job: watch::Receiver<Job>,
    pub lost: CancellationToken,
    host_bytes: u64,
}

/// A job that this replica runs. Its lease is renewed until this is dropped.
pub struct Claim {
    replica: Arc<Replica>,
    pub lease: Lease,
    /// What is sent here is stored as its progress.
    pub job: watch::Sender<Job>,
    /// Cancelled when the job is, or is another replica's.
    pub lost: CancellationToken,
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.replica.held.lock().remove(&self.lease.id);
        self.replica.followers.doubt(self.lease.id);
        self.replica.room_made.notify_one();
    }
}

impl Claim {
    /// Leaves the job to the fleet. If it failed here, the others have a lease's time to take it.
    pub async fn hand_back(&self, failed: bool) {
        if failed {
            self.replica.given_up.lock().insert(self.lease.id, Instant::now());
        }
        self.replica.hand_back(self.lease, failed).await;
    }
}

/// A replica holds a job for each prover and one to prepare, not counting those of less urgency.
fn room(Offer { provers, keys }: Offer, mut held: Vec<i16>, oldest: bool) -> Room {
    held.sort_by(|a, b| b.cmp(a));
    let busy = u32::from(held.len() >= provers);
    let want = |Key { name, loaded, host_bytes }: Key| {
        let cold = if oldest { STARVED } else { 2 * STEP };
        let patience = busy * STEP + u32::from(!loaded) * cold;
        Want { key: name, loaded, host_bytes, patience }
    };
    Room {
        wants: keys.into_iter().filter(|_| provers > 0).map(want).collect(),
        least_urgency: held.get(provers).map_or(0, |urgency| urgency + 1),
        except: Vec::new(),
        oldest,
    }
}

impl Replica {
    /// Claims jobs until `stop`. `offer` is given the kind and the host memory of each job held.
    pub async fn claim_jobs(
        self: &Arc<Self>,
        offer: impl Fn(&[(Kind, u64)]) -> Offer,
        mut start: impl FnMut(Claim),
        stop: &CancellationToken,
    ) {
        let (mut claims, mut looks) = (0, LOOKS.iter());
        while !stop.is_cancelled() {
            let mut claimed = None;
            if claims % OLDEST_EVERY == OLDEST_EVERY - 1 {
                claimed = self.claim(&offer, true).await;
            }
            if claimed.is_none() {
                claimed = self.claim(&offer, false).await;
            }
            if let Some(claimed) = claimed {
                claims += 1;
                start(self.hold(claimed));
                continue;
            }
            tokio::select! {
                () = self.job_queued.notified() => looks = LOOKS.iter(),
                () = self.room_made.notified() => {}
                () = sleep(looks.next().map_or(jittered(self.tick()), |&steps| steps * STEP)) => {}
                () = stop.cancelled() => {}
            }
        }
    }

    async fn claim(
        &self,
        offer: impl Fn(&[(Kind, u64)]) -> Offer,
        oldest: bool,
    ) -> Option<Claimed> {
        let held: Vec<Held> = self.held.lock().values().cloned().collect();
        let load: Vec<_> =
            held.iter().map(|held| (held.job.borrow().kind, held.host_bytes)).collect();
        let urgencies = held.iter().map(|held| held.job.borrow().urgency()).collect();
        let mut room = room(offer(&load), urgencies, oldest);
        if room.wants.is_empty() {
            return None;
        }
        self.given_up.lock().retain(|_, time| time.elapsed() < self.database.lease);
        room.except.extend(self.given_up.lock().keys());
        room.except.extend(held.iter().map(|held| held.lease.id));
        self.database
            .claim(&room)
            .await
            .inspect_err(|failure| debug!("no claim: {failure}"))
            .ok()?
    }

    fn hold(self: &Arc<Self>, Claimed { job, lease, host_bytes }: Claimed) -> Claim {
        let ((job, progress), lost) = (watch::channel(job), CancellationToken::new());
        let held = Held { lease, job: progress, lost: lost.clone(), host_bytes };
        self.held.lock().insert(lease.id, held);
        self.followers.doubt(lease.id);
        Claim { replica: self.clone(), lease, job, lost }
    }

    async fn hand_back(&self, lease: Lease, counts_as_start: bool) {
        if let Err(failure) = self.database.hand_back(lease, counts_as_start).await {
            warn!(job = %lease.id, "it waits for its lease to run out: {failure}");
        }
    }

    /// For a replica that is about to stop.
    pub async fn hand_all_back(&self) {
        let leases: Vec<Lease> = self.held.lock().values().map(|held| held.lease).collect();
        join_all(leases.into_iter().map(|lease| self.hand_back(lease, false))).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room_of(provers: usize, held: &[i16], oldest: bool) -> (i16, Vec<Duration>) {
        let keys = [true, false].map(|loaded| Key { name: String::new(), loaded, host_bytes: 0 });
        let room = room(Offer { provers, keys: keys.into() }, held.into(), oldest);
        (room.least_urgency, room.wants.iter().map(|want| want.patience).collect())
    }

    #[test]
    fn a_full_replica_takes_only_what_overtakes() {
        for (held, least) in [(&[1, 1][..], 0), (&[1, 1, 1], 2), (&[0, 2, 1, 4, 2], 3)] {
            assert_eq!(room_of(2, held, false).0, least);
        }
        assert_eq!(room_of(0, &[], false).1, []);
    }

    #[test]
    fn a_loaded_key_counts_for_more_than_an_idle_prover() {
        assert_eq!(room_of(1, &[], false).1, [Duration::ZERO, 2 * STEP]);
        assert_eq!(room_of(1, &[0], false).1, [STEP, 3 * STEP]);
        assert_eq!(room_of(1, &[], true).1, [Duration::ZERO, STARVED]);
    }
}
