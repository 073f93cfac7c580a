//! One replica's part in a fleet: it claims jobs, keeps their leases, and follows any job.
//!
//! Replicas know nothing of each other. Whatever they must agree on is one statement in the database.

mod claims;
mod followers;

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::join4;
use parking_lot::Mutex;
use rand::Rng;
use tokio::{
    sync::Notify,
    time::{sleep, timeout},
};
use tracing::{debug, info, warn};
use uuid::Uuid;

pub use self::claims::{Claim, Key, Offer};
use self::{claims::Held, followers::Followers};
use crate::{
    failure::Failure,
    store::{Count, Notice, Postgres},
};

pub struct Replica {
    pub database: Postgres,
    pub followers: Followers,
    held: Mutex<HashMap<Uuid, Held>>,
    /// The jobs that failed here, and when.
    given_up: Mutex<HashMap<Uuid, Instant>>,
    /// The fleet's jobs at the last look that got an answer.
    census: Mutex<Vec<Count>>,
    /// Why the look after that got none.
    outage: Mutex<Option<Failure>>,
    job_queued: Notify,
    room_made: Notify,
    lease_in_doubt: Notify,
}

/// So that replicas which started together do not all ask at once.
fn jittered(period: Duration) -> Duration {
    period.mul_f64(rand::thread_rng().gen_range(0.5..1.5))
}

impl Replica {
    /// It needs a runtime, and runs for as long as that does.
    pub fn join(database: Postgres) -> Arc<Self> {
        let replica = Arc::new(Self {
            followers: Followers::new(database.clone()),
            database,
            held: Mutex::default(),
            given_up: Mutex::default(),
            census: Mutex::default(),
            outage: Mutex::default(),
            job_queued: Notify::new(),
            room_made: Notify::new(),
            lease_in_doubt: Notify::new(),
        });
        let own = replica.clone();
        tokio::spawn(async move {
            join4(own.listen(), own.renew(), own.survey(), own.followers.refresh()).await
        });
        replica
    }

    /// How often leases are renewed, and progress is stored with them.
    fn tick(&self) -> Duration {
        (self.database.lease / 10).min(Duration::from_secs(1))
    }

    pub fn census(&self) -> Vec<Count> {
        self.census.lock().clone()
    }

    pub fn outage(&self) -> Option<Failure> {
        self.outage.lock().clone()
    }

    async fn listen(&self) {
        let hear = |notice: Notice| match notice {
            Notice::Queued => self.job_queued.notify_one(),
            Notice::Ended(id) => {
                self.followers.doubt(id);
                if self.held.lock().contains_key(&id) {
                    self.lease_in_doubt.notify_one();
                }
            }
        };
        loop {
            let Err(failure) = self.database.listen(hear).await;
            debug!("not listening: {failure}");
            sleep(jittered(self.tick())).await;
        }
    }

    /// A job goes on while the database is out of reach: its lease may yet hold.
    async fn renew(&self) {
        loop {
            let _ = timeout(jittered(self.tick()), self.lease_in_doubt.notified()).await;
            let held: Vec<Held> = self.held.lock().values().cloned().collect();
            let leases: Vec<_> =
                held.iter().map(|held| (held.lease, held.job.borrow().clone())).collect();
            if !leases.is_empty()
                && let Ok(kept) = self.database.renew(&leases).await
            {
                let lost = held.iter().filter(|held| !kept.contains(&held.lease.id));
                lost.for_each(|held| held.lost.cancel());
            }
        }
    }

    /// After an outage every lease has run out, so the holders get a lease's time to renew them.
    async fn survey(&self) {
        let mut in_touch_since: Option<Instant> = None;
        loop {
            let look = async {
                if in_touch_since.is_some_and(|time| time.elapsed() >= self.database.lease)
                    && let count @ 1.. = self.database.requeue_abandoned().await?
                {
                    warn!("queued {count} jobs again, whose replicas have fallen silent");
                }
                self.database.census().await
            };
            let outage = look.await.map(|census| *self.census.lock() = census).err();
            in_touch_since = outage.is_none().then(|| in_touch_since.unwrap_or_else(Instant::now));
            match (std::mem::replace(&mut *self.outage.lock(), outage.clone()), outage) {
                (None, Some(failure)) => warn!("{failure}"),
                (Some(_), None) => info!("the database answers again"),
                _ => {}
            }
            // A large fleet's look costs more, and has more replicas to take turns at it.
            let running: usize = self.census.lock().iter().map(|count| count.running).sum();
            sleep(jittered(self.tick() * (running as u32 / 50).clamp(3, 15))).await;
        }
    }
}
