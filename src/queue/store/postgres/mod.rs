//! A fleet's jobs in PostgreSQL.

mod address;
mod connecting;
mod followers;
mod leases;
mod line;
mod notices;
mod offers;
mod replicas;
mod requests;
mod session;

use std::{
    collections::BTreeMap,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use jiff::Timestamp;
use parking_lot::Mutex;
use sqlx::{Row, postgres::PgRow, query};
use uuid::Uuid;

pub use self::notices::Notice;
use self::{
    followers::Followers,
    line::LastLine,
    session::{Pool, Query, fault},
};
use super::types::{Count, Entry, Filter, Fingerprint, Inserted, Lease, decode, encode};
use crate::{
    filecoin::Subject,
    health::{Fault, Health},
    queue::{
        job::{Job, JobState, name},
        rank::stored_urgency,
    },
};

/// What a replica last learnt of the whole fleet.
#[derive(Default)]
pub struct Survey {
    /// The counts of unfinished jobs, from the last survey that succeeded.
    pub census: Vec<Count>,
    /// The keys that some replica can prove with.
    pub offered: Vec<String>,
    /// For each key, the waiting jobs that no replica can take.
    pub stranded: BTreeMap<String, usize>,
}

#[derive(Clone)]
pub struct Postgres {
    /// Connections for clients' requests, three of which may be storing large bodies.
    clients: Pool,
    /// Connections for the jobs that run here, so that no crowd of clients costs them a lease.
    work: Pool,
    /// How long a claim lasts without being renewed.
    pub lease: Duration,
    /// What jobs and the status page call this replica. Others may have the same name.
    pub replica_name: Arc<str>,
    /// Tells this process's report from other replicas' reports, even those with the same name.
    replica_id: Uuid,
    pub health: Arc<Health>,
    is_migrated: Arc<AtomicBool>,
    followers: Arc<Followers>,
    last_line: Arc<LastLine>,
    pub last_survey: Arc<Mutex<Survey>>,
}

/// Reads a job from the columns `job`, `key` and `status`. Only `status` says whether a replica holds it now.
fn job_of(row: &PgRow) -> Result<Job, Fault> {
    let mut job = Job { key: row.try_get("key")?, ..decode(row.try_get("job")?).map_err(fault)? };
    match row.try_get("status")? {
        "queued" => job = job.requeued(),
        "running" => job.state = JobState::Running,
        _ => {}
    }
    Ok(job)
}

/// Binds the next four parameters to the columns of a subject.
fn with_subject<'a>(query: Query<'a>, subject: &Subject) -> Query<'a> {
    let Subject { registered_proof, sector_number, partition_index, request_id } = subject.clone();
    query
        .bind(registered_proof)
        .bind(sector_number.map(|number| number.to_string()))
        .bind(partition_index.map(i64::from))
        .bind(request_id.map(String::into_bytes))
}

impl Postgres {
    pub(super) async fn holder_of(
        &self,
        given: &Fingerprint,
    ) -> Result<Option<(Job, bool)>, Fault> {
        self.ensure_sound()?;
        let select = query(
            "SELECT job, key, status, body_digest = $2 AS same FROM proofd_jobs WHERE idempotency_key = $1",
        );
        let rows =
            self.clients.rows(select.bind(&given.idempotency_key).bind(&given.body_digest)).await?;
        rows.first().map(|row| Ok((job_of(row)?, row.try_get("same")?))).transpose()
    }

    pub async fn insert(&self, entry: &Entry) -> Result<Inserted, Fault> {
        self.ensure_sound()?;
        let Entry { job, request, fingerprint, host_bytes, max_waiting, .. } = entry;
        let waiting = self.queued(*max_waiting).await?;
        if waiting >= *max_waiting {
            return Ok(Inserted::QueueFull { waiting });
        }
        let mut session = self.clients.begin().await?;
        requests::upload(&mut session, job.id, request).await?;
        let insert = query(
            "INSERT INTO proofd_jobs (id, job, kind, miner_id, idempotency_key, body_digest,
                                      key, host_bytes, urgency, deadline_ms,
                                      registered_proof, sector_number, partition_index, request_id,
                                      status, ended_at)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $13, $14, $15, $16,
                     $12, CASE WHEN $12 <> 'queued' THEN now() END)
             ON CONFLICT (idempotency_key) DO NOTHING
             RETURNING CASE WHEN $11 OR NOT EXISTS (
                 SELECT FROM (SELECT accepted_at FROM proofd_jobs ORDER BY number DESC LIMIT 1) last
                 WHERE last.accepted_at BETWEEN clock_timestamp() - interval '250 ms' AND clock_timestamp()
             ) THEN pg_notify('proofd', '') END",
        )
        .bind(job.id)
        .bind(encode(job))
        .bind(name(job.kind))
        .bind(job.miner_id.to_string())
        .bind(fingerprint.as_ref().map(|given| &given.idempotency_key))
        .bind(fingerprint.as_ref().map(|given| &given.body_digest))
        .bind(job.key.as_deref().unwrap_or_default())
        .bind(*host_bytes as i64)
        .bind(stored_urgency(job))
        .bind(job.deadline.unwrap_or(Timestamp::MAX).as_millisecond())
        .bind(notices::is_always_announced(job))
        .bind(name(job.status()));
        match session.rows(with_subject(insert, &job.subject)).await?.is_empty() {
            true => Ok(Inserted::KeyTaken),
            false => session.commit().await.map(|()| Inserted::New),
        }
    }

    /// Stores a job's end, and returns whether it did. Without a lease, it ends the job whoever holds it,
    /// and notifies the holder.
    pub async fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Fault> {
        self.ensure_sound()?;
        let end = query(
            "WITH ended AS (
                 UPDATE proofd_jobs SET job = $2, status = $3, ended_at = now()
                 WHERE id = $1 AND ended_at IS NULL
                   AND ($4 IS NULL OR (claims = $4 AND status = 'running'))
                 RETURNING id
             ), dropped AS (DELETE FROM proofd_requests WHERE id IN (SELECT id FROM ended))
             SELECT CASE WHEN $5 OR coalesce(
                 (SELECT max(ended_at) FROM proofd_jobs) NOT BETWEEN now() - interval '250 ms' AND clock_timestamp(),
                 true
             ) THEN pg_notify('proofd', id::text) END FROM ended",
        )
        .bind(job.id)
        .bind(encode(job))
        .bind(name(job.status()))
        .bind(lease.map(|lease| lease.fence))
        .bind(lease.is_none() || notices::is_always_announced(job));
        Ok(!self.work.rows(end).await?.is_empty())
    }

    pub async fn get(&self, ids: &[Uuid]) -> Result<Vec<Job>, Fault> {
        let select = query("SELECT job, key, status FROM proofd_jobs WHERE id = ANY($1)").bind(ids);
        let rows = tokio::select! {
            rows = self.clients.rows(select) => rows,
            fault = self.lasting_fault() => Err(fault),
        };
        rows?.iter().map(job_of).collect()
    }

    pub async fn page_and_one_more(&self, filter: Filter) -> Result<Vec<(i64, Job)>, Fault> {
        let Filter { status, kind, cursor, limit, .. } = filter;
        let among = filter.last_of_each_miner_among.map(i32::from);
        macro_rules! matching {
            ($before:literal, $after:literal) => {
                concat!(
                    $before,
                    " FROM proofd_jobs
                     WHERE number <= $1 AND ($2 IS NULL OR status = $2) AND ($3 IS NULL OR kind = $3)
                       AND ($4 IS NULL OR miner_id = ANY($4)) AND ($6 IS NULL OR registered_proof = $6)
                       AND ($7 IS NULL OR sector_number = $7) AND ($8 IS NULL OR partition_index = $8)
                       AND ($9 IS NULL OR request_id = $9)
                     ORDER BY number DESC LIMIT coalesce($10, $5 + 1)",
                    $after
                )
            };
        }
        let select = query(match among {
            None => matching!("SELECT number, job, key, status", ""),
            Some(_) => matching!(
                "SELECT number, job, key, status FROM proofd_jobs WHERE number = ANY(ARRAY(
                     SELECT max(number) FROM (SELECT number, miner_id",
                ") latest GROUP BY miner_id ORDER BY 1 DESC LIMIT $5 + 1)) ORDER BY number DESC"
            ),
        })
        // Planned afresh, since the right index depends on the filters.
        .persistent(false)
        .bind(cursor.unwrap_or(i64::MAX))
        .bind(status.map(name))
        .bind(kind.map(name))
        .bind(filter.miner_texts())
        .bind(i32::from(limit));
        self.clients
            .rows(with_subject(select, &filter.subject).bind(among))
            .await?
            .iter()
            .map(|row| Ok((row.try_get(0)?, job_of(row)?)))
            .collect()
    }

    /// The server's current time, and the time of the latest job's end, in milliseconds of Unix time.
    pub(super) async fn clock(&self) -> Result<(i64, Option<i64>), Fault> {
        self.ensure_sound()?;
        let select = query(
            "SELECT (1000 * extract(epoch FROM now()))::bigint,
                    (1000 * extract(epoch FROM max(ended_at)))::bigint FROM proofd_jobs",
        );
        let rows = self.clients.rows(select).await?;
        Ok((rows[0].try_get(0)?, rows[0].try_get(1)?))
    }

    /// Deletes the jobs that ended before `time`, in batches, so that no statement runs long and no
    /// replica waits for another's.
    pub(super) async fn forget_ended_before(&self, time: Timestamp) -> Result<(), Fault> {
        const PIECE: i32 = 5000;
        let delete = "DELETE FROM proofd_jobs WHERE number = ANY(ARRAY(
                          SELECT number FROM proofd_jobs WHERE ended_at < to_timestamp($1)
                          ORDER BY ended_at LIMIT $2 FOR UPDATE SKIP LOCKED
                      )) RETURNING true";
        let seconds = time.as_duration().as_secs_f64().max(0.0);
        while self.clients.rows(query(delete).bind(seconds).bind(PIECE)).await?.len()
            == PIECE as usize
        {}
        Ok(())
    }
}
