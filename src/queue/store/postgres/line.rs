//! The order of the jobs that wait. However many clients ask, a replica reads it once a second.

use std::time::{Duration, Instant};

use clap::ValueEnum;
use sqlx::{Row, postgres::PgRow, query};
use tokio::sync::Mutex;

use super::{Postgres, session::fault};
use crate::{filecoin::Kind, health::Fault, queue::store::types::Line};

const FRESH: Duration = Duration::from_secs(1);
/// Only this many jobs, from the front of the queue, get a position and an estimated end.
const MOST_JOBS: i32 = 10_000;

#[derive(Default)]
pub struct LastLine(Mutex<Option<(Instant, Result<Line, Fault>)>>);

impl Postgres {
    pub async fn line(&self) -> Result<Line, Fault> {
        self.ensure_sound()?;
        let mut last = self.last_line.0.lock().await;
        if let Some((_, line)) = last.as_ref().filter(|(time, _)| time.elapsed() < FRESH) {
            return line.clone();
        }
        let select = query(
            "SELECT id, kind FROM proofd_jobs WHERE status = 'queued'
             ORDER BY kind IN ('porep', 'snap'), urgency DESC, deadline_ms, number LIMIT $1",
        );
        let read = |row: &PgRow| {
            Ok((row.try_get(0)?, Kind::from_str(row.try_get(1)?, false).map_err(fault)?))
        };
        let rows = self.clients.rows(select.bind(MOST_JOBS)).await;
        let line: Result<Line, Fault> = rows.and_then(|rows| rows.iter().map(read).collect());
        *last = Some((Instant::now(), line.clone()));
        line
    }
}
