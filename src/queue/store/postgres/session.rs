//! Statements with a time limit, since a connection that is cut off gives no error.

use std::{
    fmt::Display,
    sync::Arc,
    time::{Duration, Instant},
};

use sqlx::{
    Connection, PgPool,
    pool::PoolConnection,
    postgres::{PgArguments, PgConnectOptions, PgPoolOptions, PgRow},
    query,
};
use tokio::time::timeout;

use crate::health::{Dependency, Fault, Health};

pub const PATIENCE: Duration = Duration::from_secs(10);

pub type Query<'a> = sqlx::query::Query<'a, sqlx::Postgres, PgArguments>;

pub fn fault(error: impl Display) -> Fault {
    Dependency::Database.fault(error)
}

impl From<sqlx::Error> for Fault {
    fn from(error: sqlx::Error) -> Self {
        fault(error)
    }
}

pub async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> Result<T, Fault> {
    let late = |_| fault(format_args!("it gave no answer in {PATIENCE:?}"));
    Ok(timeout(PATIENCE, work).await.map_err(late)??)
}

#[derive(Clone)]
pub struct Pool {
    pub connections: PgPool,
    /// If set, the errors of [`Self::rows`] are reported to this.
    health: Option<Arc<Health>>,
}

impl Pool {
    pub fn new(options: &PgConnectOptions, connections: u32, health: Option<Arc<Health>>) -> Self {
        let pool = PgPoolOptions::new()
            .max_connections(connections)
            .acquire_timeout(PATIENCE)
            .acquire_slow_threshold(PATIENCE)
            .idle_timeout(Duration::from_secs(30))
            // A connection that has only just answered needs no ping.
            .test_before_acquire(false)
            .before_acquire(|connection, state| {
                Box::pin(async move {
                    if state.idle_for > Duration::from_secs(1) {
                        connection.ping().await?;
                    }
                    Ok(true)
                })
            });
        Self { connections: pool.connect_lazy_with(options.clone()), health }
    }

    pub async fn rows(&self, query: Query<'_>) -> Result<Vec<PgRow>, Fault> {
        let start = Instant::now();
        let rows =
            async { Session(Some(self.connections.acquire().await?)).last(query).await }.await;
        if let (Err(fault), Some(health)) = (&rows, &self.health) {
            health.note(fault, start);
        }
        rows
    }

    /// Starts a transaction. If this replica falls silent, the server ends the transaction and frees its
    /// locks.
    pub async fn begin(&self) -> Result<Session, Fault> {
        let mut session = Session(Some(self.connections.acquire().await?));
        session.rows(query("BEGIN")).await?;
        session.rows(query("SET LOCAL idle_in_transaction_session_timeout = '30s'")).await?;
        Ok(session)
    }
}

/// A connection that is closed on drop, which also rolls back. If it went back to the pool instead, the
/// pool would wait for it to answer, and hold its place for as long as TCP keeps trying.
pub struct Session(Option<PoolConnection<sqlx::Postgres>>);

impl Drop for Session {
    fn drop(&mut self) {
        drop(self.0.take().map(PoolConnection::detach));
    }
}

impl Session {
    pub async fn rows(&mut self, query: Query<'_>) -> Result<Vec<PgRow>, Fault> {
        in_time(query.fetch_all(&mut **self.0.as_mut().expect("only its end takes it"))).await
    }

    pub async fn commit(self) -> Result<(), Fault> {
        self.last(query("COMMIT")).await.map(drop)
    }

    /// Runs the session's last statement, and returns the connection to the pool if that succeeds.
    async fn last(mut self, query: Query<'_>) -> Result<Vec<PgRow>, Fault> {
        let rows = self.rows(query).await?;
        self.0 = None;
        Ok(rows)
    }
}
