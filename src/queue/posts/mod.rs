//! A PoSt needs only a prover and its key, so it never waits long for the store.
//!
//! The process that accepts one keeps it in memory, request and all, and clients here see that
//! copy. While the store works, the copy only mirrors it. If the store is slow or has a fault, the
//! copy is claimed and ended in its place, and is *volatile* until the store has caught up.

mod table;

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use tokio::{
    task::JoinHandle,
    time::{sleep, timeout},
};
use tracing::{Instrument, warn};

pub use self::table::{Posts, StoreView};
use super::{
    Queue, STORE_PAUSE,
    class::Class,
    job::Job,
    repeats::{Idempotency, Submitted},
    store::{Entry, Inserted},
};
use crate::health::Fault;

type FirstTry = JoinHandle<Result<Submitted, Fault>>;

impl Queue {
    /// Accepts a PoSt, whether or not it can be stored.
    pub async fn take_post(
        self: &Arc<Self>,
        entry: Entry,
        idempotency: Option<Idempotency>,
    ) -> Submitted {
        let Entry { job: Job { id, kind, .. }, max_waiting, .. } = entry;
        let added =
            self.posts.add(entry.job.clone(), entry.request.clone(), idempotency, max_waiting);
        let mut shown = match added {
            Ok(shown) => shown,
            Err(refused) => return refused,
        };
        self.posts_changed.notify_one();
        let (queue, own) = (self.clone(), entry.clone());
        let mut first =
            Some(tokio::spawn(async move { queue.store_post(own).await }.in_current_span()));
        let tried = tokio::select! {
            biased;
            tried = first.as_mut().expect("it has just been made") => tried.ok(),
            _ = shown.wait_for(Job::has_ended) => None,
            () = sleep(if self.store.hang().is_some() { Duration::ZERO } else { Class::from(kind).answer_patience() }) => None,
        };
        first.take_if(|first| first.is_finished());
        match tried {
            Some(Ok(Submitted::Job(job))) if job.id == id => {}
            Some(Ok(other)) if self.posts.withdraw(id) => {
                self.stop_holder(id).await;
                return other;
            }
            Some(Err(fault)) => warn!("it is kept in memory only: {fault}"),
            _ => {}
        }
        // The PoSt has been accepted, so the queue's limit no longer applies to it.
        let entry =
            Entry { request: Bytes::new(), spooled: None, max_waiting: usize::MAX, ..entry };
        let job = Job { is_volatile: shown.borrow().is_volatile, ..entry.job.clone() };
        tokio::spawn(self.clone().escort(entry, first));
        Submitted::Job(job.into())
    }

    /// Tries once to store a PoSt that is in memory. One that is being ended is left to
    /// [`Self::store_post_end`].
    async fn store_post(&self, entry: Entry) -> Result<Submitted, Fault> {
        let (id, own) = (entry.job.id, Submitted::Job(entry.job.clone().into()));
        let Some((lock, idempotency)) = self.posts.storing(id) else { return Ok(own) };
        let _storing = lock.lock().await;
        if !self.posts.is_open(id) {
            return Ok(own);
        }
        let submitted = self.store_job(entry, idempotency.as_ref()).await?;
        if matches!(&submitted, Submitted::Job(job) if job.id == id) {
            self.posts.set_volatile(id, false);
        }
        Ok(submitted)
    }

    /// Until a PoSt ends, makes sure that the store has it, and mirrors the store's state of it in
    /// memory. `entry` comes without its request.
    async fn escort(self: Arc<Self>, entry: Entry, first: Option<FirstTry>) {
        if let Some(first) = first {
            let _ = first.await;
        }
        let Some(mut shown) = self.posts.follow(entry.job.id) else { return };
        let keep_in_step = async {
            loop {
                if self.store.fault().is_none() {
                    let _reported_by_the_store = self.keep_in_step(&entry).await;
                }
                sleep(STORE_PAUSE).await;
            }
        };
        tokio::select! {
            _ = shown.wait_for(Job::has_ended) => {}
            () = keep_in_step => {}
        }
    }

    async fn keep_in_step(self: &Arc<Self>, entry: &Entry) -> Result<(), Fault> {
        let id = entry.job.id;
        let Some(mut stored) = self.store.follow(id).await? else {
            self.posts.set_volatile(id, true);
            let Some(request) = self.posts.request(id) else { return Ok(()) };
            let (queue, entry) = (self.clone(), Entry { request, ..entry.clone() });
            // Spawned, so that the PoSt's end does not cut the insert off. If another job has the
            // idempotency key by now, the PoSt stays volatile, and its end is stored without the key.
            let stored = tokio::spawn(async move { queue.store_post(entry).await });
            return stored.await.map_or(Ok(()), |stored| stored.map(drop));
        };
        self.posts.set_volatile(id, false);
        loop {
            let job = stored.borrow_and_update().clone();
            let has_ended = job.has_ended();
            if self.posts.mirror(job) && has_ended {
                // Another replica has ended the PoSt.
                self.held.lock().get(&id).inspect(|held| held.lost.cancel());
            }
            if stored.changed().await.is_err() {
                return Ok(());
            }
        }
    }

    /// Ends a PoSt, whoever holds it, and returns it unless it had ended already. If the store is slow to
    /// take the end, clients meanwhile see the end as volatile.
    pub(super) async fn end_post(self: &Arc<Self>, unended: &Job, job: Job) -> Option<Job> {
        if !self.posts.begin_end(unended) {
            return None;
        }
        let (queue, own) = (self.clone(), job.clone());
        let mut storing =
            tokio::spawn(async move { queue.store_post_end(own).await }.in_current_span());
        let patience = if self.store.hang().is_some() {
            Duration::ZERO
        } else {
            Class::from(job.kind).store_patience()
        };
        let show = |queue: &Self, job: Job| {
            queue.store.announce_end(&job);
            queue.posts.show_end(job);
        };
        if let Ok(Ok((stored, is_own))) = timeout(patience, &mut storing).await {
            is_own.then(|| (self.on_end)(&stored));
            show(self, stored.clone());
            return is_own.then_some(stored);
        }
        (self.on_end)(&job);
        show(self, Job { is_volatile: true, ..job.clone() });
        let queue = self.clone();
        tokio::spawn(async move { storing.await.map(|(stored, _)| show(&queue, stored)) });
        Some(job)
    }

    /// Retries until the store has an end for a PoSt. Returns the stored job, and whether its end is `job`'s.
    async fn store_post_end(&self, job: Job) -> (Job, bool) {
        let (lock, idempotency) = self.posts.storing(job.id).unwrap_or_default();
        let _storing = lock.lock().await;
        let attempt = async || -> Result<Option<(Job, bool)>, Fault> {
            if self.store.end(&job, None).await? {
                return Ok(Some((job.clone(), true)));
            }
            if let Some(stored) = self.store.stored(job.id).await? {
                return Ok(stored.has_ended().then_some((stored, false)));
            }
            let fingerprint = match &idempotency {
                Some(idempotency) => idempotency.look_up(&self.store).await?.ok(),
                None => None,
            };
            let inserted =
                self.store.insert(Entry { fingerprint, ..Entry::ended(job.clone()) }).await?;
            Ok(matches!(inserted, Inserted::New).then(|| (job.clone(), true)))
        };
        loop {
            match attempt().await {
                Ok(Some(stored)) => return stored,
                Ok(None) | Err(_) => sleep(STORE_PAUSE).await,
            }
        }
    }
}
