//! What each replica says of itself, for the others' status pages. A report counts for a lease's time.

use sqlx::{Row, query};

use super::Postgres;
use crate::health::Fault;

impl Postgres {
    /// Replaces this replica's report, and deletes those of replicas that died long ago.
    pub async fn report(&self, report: &str) -> Result<(), Fault> {
        self.ensure_sound()?;
        let upsert = query(
            "WITH forgotten AS (
                 DELETE FROM proofd_replicas WHERE id = ANY(ARRAY(
                     SELECT id FROM proofd_replicas WHERE id <> $1
                       AND reported_at NOT BETWEEN now() - interval '1 day' AND clock_timestamp()
                     FOR UPDATE SKIP LOCKED
                 ))
             )
             INSERT INTO proofd_replicas VALUES ($1, $2)
             ON CONFLICT (id) DO UPDATE SET report = $2, reported_at = now()",
        );
        self.clients.rows(upsert.bind(self.replica_id).bind(report)).await.map(drop)
    }

    pub async fn withdraw_report(&self) -> Result<(), Fault> {
        self.ensure_sound()?;
        let delete = query("DELETE FROM proofd_replicas WHERE id = $1");
        self.clients.rows(delete.bind(self.replica_id)).await.map(drop)
    }

    /// Each report, and whether it is this replica's.
    pub async fn reports(&self) -> Result<Vec<(String, bool)>, Fault> {
        self.ensure_sound()?;
        let select = query(
            "SELECT report, id = $1 FROM proofd_replicas
             WHERE reported_at BETWEEN now() - make_interval(secs => $2) AND clock_timestamp()",
        );
        let select = select.bind(self.replica_id).bind(self.lease.as_secs_f64());
        let rows = self.clients.rows(select).await?;
        rows.iter().map(|row| Ok((row.try_get(0)?, row.try_get(1)?))).collect()
    }
}
