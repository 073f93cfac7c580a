//! The PoSts that this process has in its memory.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::watch;
use uuid::Uuid;

use crate::queue::{
    class::Class,
    job::{Job, JobStatus},
    rank::Rank,
    repeats::{Idempotency, Submitted},
    store::{Claimed, Room},
};

/// How many ended and stored PoSts stay in memory, for clients that ask after the store has gone down.
const MOST_ENDED: usize = 1000;
/// How long a stopping service waits for a client to fetch an end that is not stored.
const FETCH_TIME: Duration = Duration::from_secs(2);
/// Where the arrival numbers of PoSts proved from memory start, so that they rank as later than every
/// stored job.
const FIRST_ARRIVAL: i64 = i64::MAX / 2;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// The PoSt is to be claimed from the store, or has been.
    Offered,
    /// This process has claimed the PoSt from this table, and ignores the progress that the store shows.
    Claimed,
    /// This process is ending the PoSt, and nothing else may end it here.
    Ending,
}

struct Post {
    job: watch::Sender<Job>,
    /// The request, which is dropped when the PoSt ends.
    request: Option<Bytes>,
    idempotency: Option<Idempotency>,
    stage: Stage,
    rank: Rank,
    /// When the PoSt arrived or, once it has ended, when it ended.
    since: Instant,
    /// Held while the PoSt is written to the store, so that its end follows its insert.
    storing: Arc<tokio::sync::Mutex<()>>,
}

impl Post {
    fn new(job: Job, number: i64) -> Self {
        Self {
            rank: Rank::of(&job, FIRST_ARRIVAL + number),
            job: watch::Sender::new(job),
            request: None,
            idempotency: None,
            stage: Stage::Offered,
            since: Instant::now(),
            storing: Arc::default(),
        }
    }

    /// Whether the PoSt is now to be proved from memory, and no longer left to the store.
    fn is_due(&self, store: StoreView) -> bool {
        let (job, age) = (self.job.borrow(), self.since.elapsed());
        let class = Class::from(job.kind);
        let is_late = match job.is_volatile {
            true => age >= class.store_patience(),
            false => store.is_shared && age >= class.replica_patience(),
        };
        self.stage == Stage::Offered && self.request.is_some() && (store.has_fault || is_late)
    }

    fn show(&mut self, job: Job) {
        if job.has_ended() && self.request.take().is_some() {
            self.since = Instant::now();
        }
        self.job.send_replace(job);
    }
}

/// What decides whether a PoSt is left to the store.
#[derive(Clone, Copy)]
pub struct StoreView {
    pub has_fault: bool,
    pub is_shared: bool,
}

#[derive(Default)]
pub struct Posts(Mutex<Table>);

#[derive(Default)]
struct Table {
    posts: HashMap<Uuid, Post>,
    added: i64,
}

impl Posts {
    fn with<T>(&self, id: Uuid, change: impl FnOnce(&mut Post) -> T) -> Option<T> {
        self.0.lock().posts.get_mut(&id).map(change)
    }

    fn jobs<T>(&self, pick: impl Fn(&Post, &Job) -> Option<T>) -> Vec<T> {
        self.0.lock().posts.values().filter_map(|post| pick(post, &post.job.borrow())).collect()
    }

    /// Takes a new PoSt, unless it repeats one that is here, or `max_waiting` others wait unstored.
    pub(super) fn add(
        &self,
        job: Job,
        request: Bytes,
        idempotency: Option<Idempotency>,
        max_waiting: usize,
    ) -> Result<watch::Receiver<Job>, Submitted> {
        let Table { posts, added } = &mut *self.0.lock();
        let repeated = |post: &Post| {
            idempotency.as_ref()?.against(post.idempotency.as_ref()?, &post.job.borrow())
        };
        if let Some(earlier) = posts.values().find_map(repeated) {
            return Err(earlier);
        }
        let waits = |job: &Job| job.is_volatile && job.status() == JobStatus::Queued;
        let waiting = posts.values().filter(|post| waits(&post.job.borrow())).count();
        if waiting >= max_waiting {
            return Err(Submitted::QueueFull { waiting });
        }
        *added += 1;
        let (id, job) = (job.id, Job { is_volatile: true, ..job });
        let post = Post { request: Some(request), idempotency, ..Post::new(job, *added) };
        Ok(posts.entry(id).or_insert(post).job.subscribe())
    }

    /// Takes back a PoSt that turns out not to be accepted, unless it has its end already.
    pub(super) fn withdraw(&self, id: Uuid) -> bool {
        let posts = &mut self.0.lock().posts;
        let is_open = posts.get(&id).is_some_and(|post| post.stage != Stage::Ending);
        is_open && posts.remove(&id).is_some()
    }

    pub fn follow(&self, id: Uuid) -> Option<watch::Receiver<Job>> {
        self.with(id, |post| post.job.subscribe())
    }

    pub fn request(&self, id: Uuid) -> Option<Bytes> {
        self.with(id, |post| post.request.clone())?
    }

    /// The lock on writing a PoSt to the store, and the PoSt's idempotency key and rule.
    pub(super) fn storing(
        &self,
        id: Uuid,
    ) -> Option<(Arc<tokio::sync::Mutex<()>>, Option<Idempotency>)> {
        self.with(id, |post| (post.storing.clone(), post.idempotency.clone()))
    }

    /// Whether the PoSt is in this table, and has neither ended nor begun to.
    pub(super) fn is_open(&self, id: Uuid) -> bool {
        self.with(id, |post| post.stage != Stage::Ending && post.request.is_some()) == Some(true)
    }

    pub fn any_is_open(&self) -> bool {
        self.0.lock().posts.values().any(|post| post.request.is_some())
    }

    pub fn any_is_due(&self, store: StoreView) -> bool {
        self.0.lock().posts.values().any(|post| post.is_due(store))
    }

    /// Claims the first PoSt, by rank, that is due and that `room` takes. The claim has no lease.
    pub fn claim(&self, store: StoreView, room: &Room) -> Option<Claimed> {
        let posts = &mut self.0.lock().posts;
        let due =
            posts.values_mut().filter(|post| post.is_due(store) && room.takes(&post.job.borrow()));
        let post = due.min_by_key(|post| post.rank.order())?;
        post.stage = Stage::Claimed;
        Some(Claimed {
            job: post.job.clone(),
            lease: None,
            arrival: post.rank.arrival(),
            host_bytes: 0,
        })
    }

    /// Queues a claimed PoSt again, as `job`.
    pub fn hand_back(&self, job: Job) {
        self.with(job.id, |post| {
            if post.stage == Stage::Claimed && post.request.is_some() {
                post.stage = Stage::Offered;
                post.job
                    .send_modify(|shown| *shown = Job { is_volatile: shown.is_volatile, ..job });
            }
        });
    }

    pub(super) fn set_volatile(&self, id: Uuid, is_volatile: bool) {
        self.with(id, |post| {
            let change =
                |job: &mut Job| std::mem::replace(&mut job.is_volatile, is_volatile) != is_volatile;
            post.stage != Stage::Ending && post.job.send_if_modified(change)
        });
    }

    /// Copies the store's state of a PoSt into this table, unless this process has a newer one. Returns
    /// whether it copied.
    pub(super) fn mirror(&self, stored: Job) -> bool {
        let mirrored = self.with(stored.id, |post| {
            let is_news = post.stage == Stage::Offered
                || (post.stage == Stage::Claimed && stored.has_ended());
            is_news.then(|| post.show(stored))
        });
        mirrored.flatten().is_some()
    }

    /// Reserves the right to end a PoSt here, and returns whether the caller got it. Adds the PoSt if it
    /// is missing.
    pub(super) fn begin_end(&self, job: &Job) -> bool {
        let posts = &mut self.0.lock().posts;
        let post = posts.entry(job.id).or_insert_with(|| Post::new(job.clone(), 0));
        let is_first = post.stage != Stage::Ending && !post.job.borrow().has_ended();
        post.stage = Stage::Ending;
        is_first
    }

    pub(super) fn show_end(&self, job: Job) {
        self.with(job.id, |post| post.show(job));
    }

    /// The PoSts whose current state is not in the store.
    pub fn volatile(&self) -> Vec<Job> {
        self.jobs(|_, job| job.is_volatile.then(|| job.clone()))
    }

    /// The PoSts that a claim from the store would prove a second time.
    pub fn taken(&self) -> Vec<Uuid> {
        self.jobs(|post, job| {
            let is_settled = job.has_ended() && !job.is_volatile;
            (post.stage != Stage::Offered && !is_settled).then_some(job.id)
        })
    }

    /// Whether a stop now would lose a PoSt, or an end that its client has had no time to fetch.
    pub fn would_be_lost(&self) -> bool {
        let is_owed =
            |post: &Post, job: &Job| !job.has_ended() || post.since.elapsed() < FETCH_TIME;
        !self.jobs(|post, job| (job.is_volatile && is_owed(post, job)).then_some(())).is_empty()
    }

    /// Forgets the PoSts that ended over `retention` ago, and the oldest of those whose ends are stored.
    pub fn forget(&self, retention: Duration) {
        let mut stored =
            self.jobs(|post, job| (job.has_ended() && !job.is_volatile).then_some(post.since));
        stored.sort_by(|a, b| b.cmp(a));
        let newest_gone = stored.get(MOST_ENDED).copied();
        self.0.lock().posts.retain(|_, post| {
            let job = post.job.borrow();
            let is_crowded_out = !job.is_volatile && Some(post.since) <= newest_gone;
            !job.has_ended() || !(is_crowded_out || post.since.elapsed() > retention)
        });
    }
}
