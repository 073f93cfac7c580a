//! `LISTEN` and `NOTIFY`, which save replicas from waiting for their next poll of the tables.
//!
//! The server wakes every replica for every notice. So a job's arrival or end is announced only if
//! it is a PoSt or critical, or the first for 250 ms: in a busier fleet, some replica is about to poll anyway.

use std::{convert::Infallible, time::Duration};

use sqlx::{
    Executor,
    postgres::{PgListener, PgPoolOptions},
};
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    Postgres,
    session::{fault, in_time},
};
use crate::{filecoin::Priority, health::Fault, queue::job::Job};

/// After this long without a notice, the listener checks that its connection is still alive.
const SILENCE: Duration = Duration::from_secs(30);

pub enum Notice {
    Queued,
    Ended(Uuid),
}

pub fn is_always_announced(job: &Job) -> bool {
    job.priority == Priority::Critical || job.kind.is_post()
}

impl Postgres {
    /// Passes on notices until the connection is lost.
    pub async fn listen(&self, hear: impl Fn(Notice)) -> Result<Infallible, Fault> {
        let options = self.work.connections.connect_options().as_ref().clone();
        let own = PgPoolOptions::new().max_connections(1).connect_lazy_with(options);
        let mut listener = in_time(PgListener::connect_with(&own)).await?;
        listener.eager_reconnect(false);
        in_time(listener.listen("proofd")).await?;
        loop {
            let Ok(heard) = timeout(SILENCE, listener.try_recv()).await else {
                in_time(listener.execute("SELECT")).await?;
                continue;
            };
            let notice = heard?.ok_or_else(|| fault("it has hung up"))?;
            hear(notice.payload().parse().map_or(Notice::Queued, Notice::Ended));
        }
    }
}
