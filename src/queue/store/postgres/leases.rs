//! Who runs which job. A claim lasts while it is renewed, and every write for it names its fence.
//! The fence is the claim's number, and only the latest is accepted: a job may be proved twice, but ends once.

use clap::ValueEnum;
use sqlx::{Row, postgres::PgRow, query};
use tokio::sync::watch;
use uuid::Uuid;

use super::{Postgres, job_of, session::fault};
use crate::{
    filecoin::Kind,
    health::Fault,
    queue::{
        job::Job,
        store::types::{Claimed, Count, Lease, Room, encode},
    },
};

/// Builds the claim's SQL. Each key's first job is read from an index, so the cost does not grow with the
/// queue.
/// Here and elsewhere, a time in the future is from before the clock was set back, and counts as long past.
macro_rules! claim {
    ($within_key:literal, $among_keys:literal) => {
        concat!(
            "UPDATE proofd_jobs SET status = 'running', claims = claims + 1, starts = starts + 1,
                                    renewed_at = now(), lease_ends_at = now() + $7 * interval '1 s'
             WHERE number = (
                 SELECT first.number
                 FROM unnest($1, $2, $3, $4, $5) AS want (key, loaded, host_bytes, patience, urgency),
                 LATERAL (
                     SELECT number, kind, urgency, deadline_ms FROM proofd_jobs
                     WHERE status = 'queued' AND key = want.key AND urgency >= want.urgency
                       AND host_bytes <= want.host_bytes AND id <> ALL($6) AND number < $8
                       AND (want.patience = 0
                            OR accepted_at NOT BETWEEN now() - want.patience * interval '1 s' AND clock_timestamp())
                     ORDER BY ",
            $within_key,
            " LIMIT 1 FOR UPDATE SKIP LOCKED) first ORDER BY ",
            $among_keys,
            " LIMIT 1) RETURNING number, job, status, key, claims, starts, host_bytes"
        )
    };
}

impl Postgres {
    pub async fn claim(&self, room: &Room) -> Result<Option<Claimed>, Fault> {
        if room.wants.is_empty() {
            return Ok(None);
        }
        let wants = || room.wants.iter();
        let claim = query(match room.overdue_before {
            Some(_) => claim!("number", "first.number"),
            None => claim!(
                "urgency DESC, deadline_ms, number",
                "first.kind IN ('porep', 'snap'), first.urgency DESC, first.deadline_ms,
                 want.loaded DESC, first.number"
            ),
        })
        .bind(wants().map(|want| want.key.as_str()).collect::<Vec<_>>())
        .bind(wants().map(|want| want.loaded).collect::<Vec<_>>())
        .bind(wants().map(|want| want.host_bytes as i64).collect::<Vec<_>>())
        .bind(wants().map(|want| want.patience.as_secs_f64()).collect::<Vec<_>>())
        .bind(wants().map(|want| want.least_urgency).collect::<Vec<_>>())
        .bind(&room.except)
        .bind(self.lease.as_secs_f64())
        .bind(room.overdue_before.unwrap_or(i64::MAX));
        let Some(row) = self.work.rows(claim).await?.pop() else { return Ok(None) };
        let (job, starts) = (job_of(&row)?, row.try_get::<i32, _>("starts")? as u32);
        let lease = Some(Lease { id: job.id, fence: row.try_get("claims")?, starts });
        let (arrival, host_bytes) =
            (row.try_get("number")?, row.try_get::<i64, _>("host_bytes")? as u64);
        self.refresh_soon(job.id);
        Ok(Some(Claimed { job: watch::Sender::new(job), lease, arrival, host_bytes }))
    }

    /// Extends the leases and stores their jobs' progress. Returns the ids of the jobs whose leases still
    /// hold.
    pub async fn renew(&self, held: &[(Lease, Job)]) -> Result<Vec<Uuid>, Fault> {
        let renew = query(
            "UPDATE proofd_jobs SET job = held.job, renewed_at = now(),
                                    lease_ends_at = now() + $4 * interval '1 s'
             FROM unnest($1, $2, $3) AS held (id, fence, job)
             WHERE proofd_jobs.id = held.id AND claims = fence AND status = 'running'
             RETURNING held.id",
        )
        .bind(held.iter().map(|(lease, _)| lease.id).collect::<Vec<_>>())
        .bind(held.iter().map(|(lease, _)| lease.fence).collect::<Vec<_>>())
        .bind(held.iter().map(|(_, job)| encode(job)).collect::<Vec<_>>())
        .bind(self.lease.as_secs_f64());
        self.work.rows(renew).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    /// Queues a job again, in its old place, if the lease holds.
    pub async fn hand_back(&self, lease: Lease, job: &Job) -> Result<(), Fault> {
        self.ensure_sound()?;
        let update = query(
            "UPDATE proofd_jobs SET job = $3, status = 'queued', starts = starts - 1
             WHERE id = $1 AND claims = $2 AND status = 'running' RETURNING pg_notify('proofd', '')",
        );
        self.work.rows(update.bind(lease.id).bind(lease.fence).bind(encode(job))).await.map(drop)
    }

    /// Queues the jobs whose leases have run out, and returns how many. A server that has just started
    /// first gives their holders a lease's time to come back.
    pub async fn requeue_abandoned(&self) -> Result<usize, Fault> {
        let update = query(
            "UPDATE proofd_jobs SET status = 'queued' WHERE number = ANY(ARRAY(
                 SELECT number FROM proofd_jobs WHERE status = 'running'
                   AND (lease_ends_at < now() OR renewed_at > now() + $1 * interval '1 s')
                   AND pg_postmaster_start_time() NOT BETWEEN now() - $1 * interval '1 s' AND now()
                 FOR UPDATE SKIP LOCKED
             )) RETURNING pg_notify('proofd', '')",
        );
        Ok(self.work.rows(update.bind(self.lease.as_secs_f64())).await?.len())
    }

    pub async fn census(&self) -> Result<Vec<Count>, Fault> {
        let select = query(
            "SELECT kind, count(*) FILTER (WHERE status = 'queued'), count(*)
             FROM proofd_jobs WHERE status IN ('queued', 'running') GROUP BY kind",
        );
        let count = |row: PgRow| {
            let kind = Kind::from_str(row.try_get(0)?, false).map_err(fault)?;
            let (queued, all): (i64, i64) = (row.try_get(1)?, row.try_get(2)?);
            let (queued, running) = (queued as usize, (all - queued) as usize);
            Ok(Count { kind, queued, running })
        };
        self.work.rows(select).await?.into_iter().map(count).collect()
    }

    /// How many jobs wait. A result below `exact_from` may be too high: it is the span of their numbers,
    /// which is quicker to find than their count.
    pub async fn queued(&self, exact_from: usize) -> Result<usize, Fault> {
        let select = query(
            "SELECT CASE WHEN span < $1 THEN span
                         ELSE (SELECT count(*) FROM proofd_jobs WHERE status = 'queued') END
             FROM (SELECT coalesce(max(number) - min(number) + 1, 0) AS span
                   FROM proofd_jobs WHERE status = 'queued') waiting",
        );
        let rows =
            self.clients.rows(select.bind(i64::try_from(exact_from).unwrap_or(i64::MAX))).await?;
        Ok(rows[0].try_get::<i64, _>(0)? as usize)
    }
}
