//! The jobs that this replica's clients wait for, wherever they run. One query reads them all.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use uuid::Uuid;

use super::jittered;
use crate::store::{Job, Postgres};

const PERIOD: Duration = Duration::from_millis(500);

pub struct Followers {
    database: Postgres,
    jobs: Mutex<HashMap<Uuid, watch::Sender<Job>>>,
    stale: Notify,
}

impl Followers {
    pub(super) fn new(database: Postgres) -> Self {
        Self { database, jobs: Mutex::default(), stale: Notify::new() }
    }

    /// A job that has just been read, and its changes, the last of which is its end.
    pub fn follow(&self, job: Job) -> watch::Receiver<Job> {
        if job.has_ended() {
            return watch::channel(job).1;
        }
        let mut jobs = self.jobs.lock();
        let sender = jobs.entry(job.id).or_insert_with(|| watch::Sender::new(job.clone()));
        update(sender, job);
        sender.subscribe()
    }

    /// Reads the job again at once, if it is followed.
    pub(super) fn doubt(&self, id: Uuid) {
        if self.jobs.lock().contains_key(&id) {
            self.stale.notify_one();
        }
    }

    pub(super) async fn refresh(&self) {
        loop {
            let _ = timeout(jittered(PERIOD), self.stale.notified()).await;
            self.jobs.lock().retain(|_, sender| !sender.is_closed());
            let ids: Vec<Uuid> = self.jobs.lock().keys().copied().collect();
            if ids.is_empty() {
                continue;
            }
            let Ok(found) = self.database.get(&ids).await else { continue };
            let mut found: HashMap<Uuid, Job> =
                found.into_iter().map(|job| (job.id, job)).collect();
            let mut jobs = self.jobs.lock();
            for id in ids {
                let goes_on = found.remove(&id).is_some_and(|job| {
                    let goes_on = !job.has_ended();
                    update(&jobs[&id], job);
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
    let outline = |job: &Job| (job.status(), job.progress.partitions_done);
    sender.send_if_modified(|known| {
        let changed = outline(known) != outline(&job);
        *known = job;
        changed
    });
}
