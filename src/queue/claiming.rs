//! How a replica finds the jobs to claim: in the store, and among the PoSts in its memory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::debug;

use super::{
    Queue,
    claim::{Claim, ClaimRecord},
    class::Class,
    jittered,
    offer::{Offer, Rivals, STEP},
    posts::StoreView,
    rank::{Rank, stored_urgency},
    store::Room,
};

/// The pauses between polls of the store after a notice, in multiples of [`STEP`]. These polls also find
/// the jobs that arrived too soon after another to be announced.
const LOOKS: [u32; 4] = [1, 1, 1, 3];
/// A fleet's database is asked for an overdue job at most once in this many ticks.
const TICKS_BETWEEN_OVERDUE_CLAIMS: u32 = 5;
/// How often the PoSts in memory are checked for one to claim, while any is unfinished.
const POST_LOOK_PERIOD: Duration = Duration::from_millis(25);

/// What runs the jobs that a replica claims.
pub trait Claimant: Send + Sync {
    /// What the replica can take now. `held` has the class and host memory of each job that it holds already.
    fn offer(&self, held: &[(Class, u64)]) -> Offer;

    /// Starts the job, and returns at once.
    fn run(self: &Arc<Self>, claim: Claim);
}

impl Queue {
    /// Claims jobs as they arrive, until `stop`.
    pub async fn keep_claiming(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        stop: &CancellationToken,
    ) {
        let from_store = async {
            let mut looks = LOOKS.iter();
            while !stop.is_cancelled() {
                self.claim_available(claimant, stop).await;
                tokio::select! {
                    () = self.job_queued.notified() => looks = LOOKS.iter(),
                    () = self.claim_dropped.notified() => {}
                    () = sleep(looks.next().map_or(jittered(self.tick()), |&steps| steps * STEP)) => {}
                    () = stop.cancelled() => {}
                }
            }
        };
        // A separate loop, since the one above may be stuck waiting for the store.
        let from_memory = stop.run_until_cancelled(async {
            loop {
                self.claim_posts(claimant);
                let period =
                    if self.posts.any_is_open() { POST_LOOK_PERIOD } else { Duration::MAX };
                let _ = timeout(period, self.posts_changed.notified()).await;
            }
        });
        tokio::join!(from_store, from_memory);
    }

    /// Whether a replica with this many provers would claim a new job with no delay.
    pub fn claims_at_once(&self, provers: usize) -> bool {
        !self.has_other_replicas() || self.held.lock().len() < provers
    }

    /// Retries at once the jobs that met a fault here.
    pub fn note_recovery(&self) {
        self.setbacks.end_pauses();
        self.job_queued.notify_one();
    }

    fn room(&self, claimant: &impl Claimant, rivals: Rivals, overdue_before: Option<i64>) -> Room {
        let held: Vec<ClaimRecord> = self.held.lock().values().cloned().collect();
        let load: Vec<_> = held.iter().map(|held| (held.rank.class(), held.host_bytes)).collect();
        let urgency = |held: &ClaimRecord| (held.rank.class(), stored_urgency(&held.job.borrow()));
        let urgencies: Vec<_> = held.iter().map(urgency).collect();
        let mut room = claimant.offer(&load).room(&urgencies, rivals, overdue_before);
        room.except.extend(held.iter().map(|held| held.job.borrow().id));
        room.except.extend(self.setbacks.paused().into_iter().chain(self.posts.taken()));
        room
    }

    fn claim_posts(self: &Arc<Self>, claimant: &Arc<impl Claimant>) {
        let store = StoreView {
            has_fault: self.store.fault().is_some(),
            is_shared: self.has_other_replicas(),
        };
        while self.posts.any_is_due(store)
            && let Some(claimed) =
                self.posts.claim(store, &self.room(&**claimant, Rivals::None, None))
        {
            Claim::new(self, claimed).into_iter().for_each(|claim| claimant.run(claim));
        }
    }

    /// Claims every stored job that the claimant has room for now, unless `stop` is cancelled.
    pub async fn claim_available(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        stop: &CancellationToken,
    ) {
        let mut last_overdue_claim = self.last_overdue_claim.lock().await;
        let overdue_before = self.ageing.lock().overdue_before();
        let period =
            u32::from(self.has_other_replicas()) * TICKS_BETWEEN_OVERDUE_CLAIMS * self.tick();
        if let Some(before) = overdue_before
            && last_overdue_claim.elapsed() >= period
            && !stop.is_cancelled()
        {
            *last_overdue_claim = Instant::now();
            self.claim_overdue(claimant, &Class::POSTS, before).await;
            self.claim_by_rank(claimant, &Class::POSTS, stop).await;
            if !stop.is_cancelled() {
                self.claim_overdue(claimant, &[Class::Sealing], before).await;
            }
        }
        self.claim_by_rank(claimant, &Class::ALL, stop).await;
    }

    /// Claims the oldest job of these classes, if it arrived before `before` and before every held job of them.
    async fn claim_overdue(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        classes: &[Class],
        before: i64,
    ) {
        let before =
            self.oldest_held(classes).map_or(before, |oldest| before.min(oldest.arrival()));
        if let Some(claim) = self.claim(&**claimant, classes, Some(before)).await {
            self.promote_oldest();
            claimant.run(claim);
        }
    }

    async fn claim_by_rank(
        self: &Arc<Self>,
        claimant: &Arc<impl Claimant>,
        classes: &[Class],
        stop: &CancellationToken,
    ) {
        while !stop.is_cancelled()
            && let Some(claim) = self.claim(&**claimant, classes, None).await
        {
            claimant.run(claim);
        }
    }

    async fn claim(
        self: &Arc<Self>,
        claimant: &impl Claimant,
        classes: &[Class],
        overdue_before: Option<i64>,
    ) -> Option<Claim> {
        let rivals = if self.has_other_replicas() { Rivals::OtherReplicas } else { Rivals::None };
        let mut room = self.room(claimant, rivals, overdue_before);
        room.wants.retain(|want| classes.contains(&want.kind.into()));
        let claimed = self.store.claim(&room).await;
        Claim::new(self, claimed.inspect_err(|fault| debug!("no claim: {fault}")).ok()??)
    }

    fn oldest_held(&self, classes: &[Class]) -> Option<Rank> {
        let held = self.held.lock();
        let ranks =
            held.values().map(|held| &held.rank).filter(|rank| classes.contains(&rank.class()));
        ranks.min_by_key(|rank| rank.arrival()).cloned()
    }

    /// Promotes the oldest PoSt and the oldest sealing job that this replica holds, if they are overdue.
    pub(super) fn promote_oldest(&self) {
        let Some(before) = self.ageing.lock().overdue_before() else { return };
        for classes in [&Class::POSTS[..], &[Class::Sealing]] {
            self.oldest_held(classes)
                .filter(|oldest| oldest.arrival() < before)
                .inspect(Rank::promote);
        }
    }

    /// Hands back every job of a replica that is about to exit, so that none waits for its lease to run out.
    pub async fn hand_all_back(&self, patience: Duration) {
        let leased = |held: &ClaimRecord| Some((held.lease?, held.job.borrow().clone().requeued()));
        let jobs: Vec<_> = self.held.lock().values().filter_map(leased).collect();
        let all = join_all(jobs.iter().map(|(lease, job)| self.store.hand_back(*lease, job)));
        let _ = timeout(patience, all).await;
    }
}
