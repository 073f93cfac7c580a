//! The jobs that this replica's clients wait for, wherever they run. One query reads them all.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use uuid::Uuid;

use super::Postgres;
use crate::{
    health::Fault,
    queue::{jittered, job::Job},
};

const PERIOD: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Followers {
    jobs: Mutex<HashMap<Uuid, watch::Sender<Job>>>,
    stale: Notify,
}

impl Postgres {
    /// Watches a job, whose changes [`Self::refresh_followers`] finds.
    pub async fn follow(&self, id: Uuid) -> Result<Option<watch::Receiver<Job>>, Fault> {
        let Some(job) = self.get(&[id]).await?.pop() else { return Ok(None) };
        if job.has_ended() {
            return Ok(Some(watch::channel(job).1));
        }
        let mut jobs = self.followers.jobs.lock();
        let sender = jobs.entry(id).or_insert_with(|| watch::Sender::new(job.clone()));
        update(sender, job);
        Ok(Some(sender.subscribe()))
    }

    /// Has the followed jobs read again at once, if this job, which may have changed, is among them.
    pub fn refresh_soon(&self, id: Uuid) {
        if self.followers.jobs.lock().contains_key(&id) {
            self.followers.stale.notify_one();
        }
    }

    pub fn announce_end(&self, job: &Job) {
        self.followers
            .jobs
            .lock()
            .remove(&job.id)
            .inspect(|sender| drop(sender.send_replace(job.clone())));
    }

    /// Keeps reading the followed jobs, and sends their changes to the followers. Never returns.
    pub async fn refresh_followers(&self) {
        let Followers { jobs, stale } = &*self.followers;
        loop {
            let _ = timeout(jittered(PERIOD), stale.notified()).await;
            jobs.lock().retain(|_, sender| !sender.is_closed());
            let ids: Vec<Uuid> = jobs.lock().keys().copied().collect();
            if ids.is_empty() {
                continue;
            }
            let Ok(found) = self.get(&ids).await else { continue };
            let mut found: HashMap<Uuid, Job> =
                found.into_iter().map(|job| (job.id, job)).collect();
            let mut jobs = jobs.lock();
            for id in ids {
                let goes_on = found.remove(&id).is_some_and(|job| {
                    let goes_on = !job.has_ended();
                    jobs.get(&id).inspect(|sender| update(sender, job));
                    goes_on
                });
                if !goes_on {
                    jobs.remove(&id);
                }
            }
        }
    }
}

fn update(sender: &watch::Sender<Job>, job: Job) {
    let outline = |job: &Job| (job.status(), job.progress.partitions_done, job.setback.clone());
    sender.send_if_modified(|known| {
        let changed = outline(known) != outline(&job);
        *known = job;
        changed
    });
}
