//! The queue's background work: forgetting old jobs, and a fleet's notices, renewals and surveys.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::time::{sleep, timeout};
use tracing::{debug, warn};

use super::{
    Claimant, Offer, Queue,
    claim::ClaimRecord,
    jittered,
    retention::Retention,
    store::{Notice, Postgres},
};

/// How often the data folder's disk is tested with a synced write.
const PROBE_PERIOD: Duration = Duration::from_secs(1);

impl Queue {
    /// Deletes each job `retention` after its end. Never returns.
    pub async fn forget_old_jobs(self: Arc<Self>, retention: Duration) {
        let period = (retention / 4).clamp(Duration::from_millis(100), Duration::from_secs(60));
        let (start, mut rule) = (Instant::now(), None);
        loop {
            self.posts.forget(retention);
            let forget = async {
                let (now, latest_end) = self.store.clock().await?;
                let rule = rule.get_or_insert_with(|| {
                    Retention::new(retention, latest_end.unwrap_or(now).min(now))
                });
                self.store.forget_ended_before(rule.cut_off(start.elapsed(), now)).await
            };
            if let Err(fault) = forget.await {
                warn!("old jobs stay for now: {fault}");
            }
            sleep(period).await;
        }
    }

    /// Keeps probing the data folder. In a fleet, also learns what other replicas do to the queue, and
    /// renews this replica's leases.
    pub(super) async fn keep_in_touch(self: Arc<Self>) {
        let watch_disk = async {
            loop {
                sleep(PROBE_PERIOD).await;
                self.store.probe_disk().await;
            }
        };
        match self.store.shared() {
            Some(db) => {
                tokio::join!(
                    watch_disk,
                    self.listen(db),
                    self.renew(db),
                    self.survey(db),
                    db.refresh_followers()
                );
            }
            None => watch_disk.await,
        }
    }

    /// Tells the fleet what this replica can take, and learns which jobs no replica can. In a fleet
    /// it never returns.
    pub async fn find_stranded_jobs(&self, claimant: &impl Claimant) {
        let Some(db) = self.store.shared() else { return };
        loop {
            let Offer { ready, keys, .. } = claimant.offer(&[]);
            let look = async {
                db.offer(if ready > 0 { &keys } else { &[] }, db.lease / 2).await?;
                let offered = db.offered(2 * db.lease).await?;
                db.last_survey.lock().offered = offered;
                db.stranded(2 * db.lease).await
            };
            // An error is ignored, since `survey` reports outages.
            if let Ok(stranded) = look.await {
                let known = mem::replace(&mut db.last_survey.lock().stranded, stranded.clone());
                for (key, count) in stranded.iter().filter(|(key, _)| !known.contains_key(*key)) {
                    warn!(
                        "{count} jobs wait for {key}, and no replica has a usable key and the memory for them"
                    );
                }
            }
            sleep(jittered(db.lease / 2)).await;
        }
    }

    async fn listen(&self, db: &Postgres) {
        let hear = |notice: Notice| match notice {
            Notice::Queued => self.job_queued.notify_one(),
            Notice::Ended(id) => {
                db.refresh_soon(id);
                // If the job was cancelled, the renewal fails, which stops the job.
                if self.held.lock().contains_key(&id) {
                    self.renewal_wanted.notify_one();
                }
            }
        };
        loop {
            let Err(fault) = db.listen(hear).await;
            debug!("not listening: {fault}");
            sleep(jittered(self.tick())).await;
        }
    }

    /// Renews the leases and stores their jobs' progress. A job goes on while the database is out of
    /// reach, since its lease may yet hold.
    async fn renew(&self, db: &Postgres) {
        loop {
            let _ = timeout(jittered(self.tick()), self.renewal_wanted.notified()).await;
            let held: Vec<ClaimRecord> = self.held.lock().values().cloned().collect();
            let leases: Vec<_> = held
                .iter()
                .filter_map(|held| Some((held.lease?, held.job.borrow().clone())))
                .collect();
            if !leases.is_empty()
                && let Ok(kept) = db.renew(&leases).await
            {
                let lost = held
                    .iter()
                    .filter(|held| held.lease.is_some_and(|lease| !kept.contains(&lease.id)));
                lost.for_each(|held| held.lost.cancel());
            }
        }
    }

    /// Keeps counting the fleet's jobs, and requeues those whose leases have run out. After an outage
    /// every lease has run out, so the holders first get a lease's time to renew them.
    async fn survey(&self, db: &Postgres) {
        let mut in_touch_since: Option<Instant> = None;
        loop {
            let look = async {
                if db.health.fault().is_some() {
                    in_touch_since = None;
                }
                db.probe().await?;
                if in_touch_since.is_some_and(|time| time.elapsed() >= db.lease)
                    && let count @ 1.. = db.requeue_abandoned().await?
                {
                    warn!("queued {count} jobs again, whose replicas have fallen silent");
                }
                db.census().await
            };
            let outage = look.await.map(|census| db.last_survey.lock().census = census).err();
            in_touch_since = outage.is_none().then(|| in_touch_since.unwrap_or_else(Instant::now));
            if outage.is_some() {
                db.health.set(outage);
                sleep(jittered(self.tick())).await;
                continue;
            }
            // A large fleet's survey costs more, and more replicas run it, so each does so less often.
            let running: usize = self.store.census().iter().map(|count| count.running).sum();
            sleep(jittered(self.tick() * (running as u32 / 50).clamp(3, 15))).await;
        }
    }
}
