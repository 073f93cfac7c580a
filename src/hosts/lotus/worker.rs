//! The state that serves one miner, and how the worker stops without failing a call.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use tokio::{sync::Semaphore, time::sleep};
use tracing::{Span, info, info_span, warn};

use super::{
    ApiInfo, Families, Scheduler, Settings, metrics::Metrics, miner::Miner, open_calls::OpenCalls,
    session::Session, storage::Storage,
};
use crate::client::Client;

/// How often a wait for quiet looks at the calls.
const LOOK_PERIOD: Duration = Duration::from_millis(20);
/// How long a stop waits for the miner to fall quiet.
const STOP_TIME: Duration = Duration::from_mins(1);

pub struct Worker {
    pub settings: Settings,
    pub(super) miner: Miner,
    pub(super) storage: Storage,
    pub(super) client: Client,
    pub(super) metrics: Metrics,
    /// One session for each scheduler. The sessions that are not joined ask for nothing, but still take
    /// the calls that the miner had ready for an earlier process.
    pub(super) sessions: [Session; 3],
    /// The open calls for sealing.
    pub(super) calls: OpenCalls,
    /// Whether every file in the call folder has been read.
    pub(super) knows_stored_calls: AtomicBool,
    /// A WindowPoSt's partition holds one of these permits while it is read and proved.
    pub(super) partition_places: Arc<Semaphore>,
}

impl Worker {
    pub fn new(settings: Settings, api: ApiInfo, client: Client, metrics: &Families) -> Arc<Self> {
        Arc::new(Self {
            miner: Miner::new(api),
            storage: Storage::default(),
            client,
            metrics: Metrics::new(metrics, settings.miner_name(), &settings.schedulers),
            sessions: Scheduler::ALL.map(|scheduler| Session::new(scheduler, &settings)),
            calls: OpenCalls::default(),
            knows_stored_calls: false.into(),
            partition_places: Semaphore::new(settings.max_partitions).into(),
            settings,
        })
    }

    pub(super) fn session(&self, scheduler: Scheduler) -> &Session {
        &self.sessions[scheduler as usize]
    }

    /// The span that says in the log which session a line is about.
    pub(super) fn span_of(&self, scheduler: Scheduler) -> Span {
        info_span!("session", miner = self.settings.miner_name(), scheduler = scheduler.name())
    }

    /// Returns once the miner has every result of a session, and is sending it no further call.
    pub(super) async fn wait_quiet(&self, scheduler: Scheduler) {
        let Session { availability, open_posts, .. } = self.session(scheduler);
        let is_leaving = || availability.offer().is_err() && availability.is_counted_on();
        let is_quiet = || match scheduler {
            Scheduler::Sealing => self.calls.is_finished(),
            _ => open_posts.is_empty() && !is_leaving() && self.calls.is_quiet(),
        };
        while !is_quiet() {
            sleep(LOOK_PERIOD).await;
        }
    }

    /// Turns the miner away, and returns once the process can end at no cost to a task: the miner has
    /// seen each heartbeat fail, its calls have stopped coming, each call for sealing is stored or
    /// delivered, and each PoSt is answered.
    pub async fn stop(&self) {
        let availabilities = || self.sessions.iter().map(|session| &session.availability);
        let is_counted_on = || availabilities().any(|own| own.is_counted_on());
        let open_posts = || self.sessions.iter().map(|own| own.open_posts.len()).sum::<usize>();
        let was_offering = availabilities().any(|own| own.offer().is_ok());
        availabilities().for_each(|own| own.stop());
        self.calls.stop_delivering();
        if was_offering || is_counted_on() {
            self.calls.stir();
        }
        let (miner, unkept) = (self.settings.miner_name(), || self.calls.unstored() + open_posts());
        match unkept() {
            0 => info!(miner, "stopping, once the miner's calls have stopped coming"),
            count => {
                warn!(
                    miner,
                    "stopping, once {count} calls that are only in memory have their results"
                )
            }
        }
        let mut last_unkept = Instant::now();
        loop {
            // A request becomes an open call before it stops counting against quiet.
            let is_left_alone = !is_counted_on() && self.calls.is_quiet();
            if unkept() > 0 {
                last_unkept = Instant::now();
            } else if is_left_alone || last_unkept.elapsed() > STOP_TIME {
                return;
            }
            sleep(LOOK_PERIOD).await;
        }
    }
}
