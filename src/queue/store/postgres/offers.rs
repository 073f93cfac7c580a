//! What the replicas can prove between them, and so which jobs none of them can.

use std::{collections::BTreeMap, time::Duration};

use sqlx::{Row, query};

use super::Postgres;
use crate::{health::Fault, queue::offer::OfferedKey};

impl Postgres {
    /// Says that this replica takes the jobs of these keys. An offer that another replica has made
    /// within `period` is left as it is.
    pub async fn offer(&self, keys: &[OfferedKey], period: Duration) -> Result<(), Fault> {
        // The rows are written in key order, so that two replicas do not deadlock.
        let upsert = query(
            "INSERT INTO proofd_offers SELECT * FROM unnest($1, $2) offer (key, host_bytes)
             WHERE NOT EXISTS (
                 SELECT FROM proofd_offers old WHERE (old.key, old.host_bytes) = (offer.key, offer.host_bytes)
                 AND offered_at BETWEEN now() - make_interval(secs => $3) AND clock_timestamp()
             ) ORDER BY key
             ON CONFLICT (key, host_bytes) DO UPDATE SET offered_at = now()",
        )
        .bind(keys.iter().map(|key| &*key.name).collect::<Vec<_>>())
        .bind(keys.iter().map(|key| key.host_bytes as i64).collect::<Vec<_>>())
        .bind(period.as_secs_f64());
        self.work.rows(upsert).await.map(drop)
    }

    /// The keys that have been offered within `period`.
    pub async fn offered(&self, period: Duration) -> Result<Vec<String>, Fault> {
        let select = query(
            "SELECT DISTINCT key FROM proofd_offers
             WHERE offered_at BETWEEN now() - make_interval(secs => $1) AND clock_timestamp()",
        );
        let rows = self.clients.rows(select.bind(period.as_secs_f64())).await?;
        rows.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Counts, for each key, the jobs that have waited longer than `period` and that no offer within
    /// `period` would take.
    pub async fn stranded(&self, period: Duration) -> Result<BTreeMap<String, usize>, Fault> {
        let select = query(
            "SELECT key, count(*) FROM proofd_jobs job
             WHERE status = 'queued'
               AND accepted_at NOT BETWEEN now() - make_interval(secs => $1) AND clock_timestamp() AND NOT EXISTS (
                 SELECT FROM proofd_offers offer WHERE offer.key = job.key AND offer.host_bytes >= job.host_bytes
                 AND offered_at BETWEEN now() - make_interval(secs => $1) AND clock_timestamp()
             ) GROUP BY key",
        );
        let rows = self.clients.rows(select.bind(period.as_secs_f64())).await?;
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get::<i64, _>(1)? as usize))).collect()
    }
}
