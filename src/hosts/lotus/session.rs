//! The worker as one of a miner's schedulers sees it.

use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;
use uuid::Uuid;

use super::{Settings, availability::Availability, description::Description};
use crate::filecoin::Kind;

/// How many PoSts of a kind the miner may have open. It fails a WinningPoSt that finds no place, and
/// a WindowPoSt that waits for one never falls back to the miner, so PoSts queue in the worker instead.
pub const POST_PLACES: u16 = 64;

/// A miner's three schedulers. The miner puts each session in only one of them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scheduler {
    Sealing,
    WindowPost,
    WinningPost,
}

impl Scheduler {
    pub const ALL: [Self; 3] = [Self::Sealing, Self::WindowPost, Self::WinningPost];

    /// The scheduler's name, as its flag, its URL and the metrics spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Sealing => "sealing",
            Self::WindowPost => "windowpost",
            Self::WinningPost => "winningpost",
        }
    }

    pub(super) fn kinds(self) -> &'static [Kind] {
        match self {
            Self::Sealing => &[Kind::Porep, Kind::Snap],
            Self::WindowPost => &[Kind::WindowPost],
            Self::WinningPost => &[Kind::WinningPost],
        }
    }

    pub(super) fn is_post(self) -> bool {
        self != Self::Sealing
    }
}

pub struct Session {
    pub scheduler: Scheduler,
    /// The path of the session's endpoint on the worker's listener.
    pub path: String,
    pub description: Description,
    pub availability: Availability,
    /// The PoSts whose answers the miner waits for.
    pub open_posts: TaskTracker,
    /// Whether the miner's present process has called this session.
    pub is_joined: AtomicBool,
    /// Set by each call of `Version`.
    pub was_asked_version: AtomicBool,
    id: Mutex<Uuid>,
}

impl Session {
    pub fn new(scheduler: Scheduler, settings: &Settings) -> Self {
        let miner = settings.section.as_ref().map(|name| format!("/miners/{name}"));
        let (ending, max_tasks) = match scheduler {
            Scheduler::Sealing => (String::new(), settings.max_tasks),
            post => (format!("/{}", post.name()), POST_PLACES),
        };
        let path = format!("{}{ending}/rpc/v0", miner.unwrap_or_default());
        let description = Description {
            url: format!("http://{}{path}", settings.address),
            name: settings.worker_name.clone(),
            kinds: scheduler.kinds(),
            max_tasks,
        };
        Self {
            id: Mutex::new(if scheduler.is_post() { Uuid::new_v4() } else { description.digest() }),
            scheduler,
            path,
            description,
            availability: Availability::default(),
            open_posts: TaskTracker::new(),
            is_joined: false.into(),
            was_asked_version: false.into(),
        }
    }

    /// The miner's id for this session.
    ///
    /// The sealing session keeps its id after a restart, because a miner that finds a new id at a URL
    /// forgets the tasks that it was just assigning to the old one. The id changes with the
    /// description, which the miner reads only once for each id.
    pub fn id(&self) -> Uuid {
        *self.id.lock()
    }

    /// Resets the session before it joins. A PoSt's session takes a new id each time: the miner would watch a
    /// repeated id twice, and panics if one watcher has removed it when the other's heartbeat fails.
    pub fn prepare_to_join(&self) {
        if self.scheduler.is_post() {
            *self.id.lock() = Uuid::new_v4();
        }
        self.was_asked_version.store(false, Ordering::SeqCst);
    }

    /// Whether the miner sends this session tasks, or will after its next heartbeat.
    pub fn is_serving(&self) -> bool {
        self.is_joined.load(Ordering::Relaxed) && self.availability.offer().is_ok()
    }
}
