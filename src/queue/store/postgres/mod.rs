//! A fleet's jobs in PostgreSQL.

mod followers;
mod leases;
mod line;
mod notices;
mod offers;
mod requests;
mod session;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::{Context, Result, bail, ensure};
use jiff::Timestamp;
use parking_lot::Mutex;
use sqlx::{
    ConnectOptions, Row, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgRow},
    query,
};
use tokio::time::timeout;
use uuid::Uuid;

pub use self::notices::Notice;
use self::{
    followers::Followers,
    line::LastLine,
    session::{PATIENCE, Pool, Query},
};
use super::types::{Count, Entry, Filter, Fingerprint, Inserted, Lease, decode, encode};
use crate::{
    failure::Failure,
    filecoin::Subject,
    queue::{
        job::{Job, State, name},
        rank::stored_urgency,
    },
};

/// A released migration never changes. The table `proofd_migrations` lists those that have run.
const MIGRATIONS: &[&str] = &[include_str!("1.sql"), include_str!("2.sql"), include_str!("3.sql")];

/// What a replica last learnt of the whole fleet.
#[derive(Default)]
pub struct Survey {
    /// From the last look that got an answer.
    pub census: Vec<Count>,
    /// Why the look after that got none.
    pub outage: Option<Failure>,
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
    followers: Arc<Followers>,
    last_line: Arc<LastLine>,
    pub last_survey: Arc<Mutex<Survey>>,
}

/// From the columns `job` and `status`. Only the second says whether a replica holds it now.
fn job_of(row: &PgRow) -> Result<Job, Failure> {
    let mut job = decode(row.try_get("job")?)?;
    match row.try_get("status")? {
        "queued" => (job.state, job.progress.partitions_done) = (State::Queued, 0),
        "running" => job.state = State::Running,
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

/// Replicas that start together take turns, under an advisory lock.
async fn migrate(options: &PgConnectOptions) -> Result<()> {
    let mut connection = timeout(PATIENCE, options.connect()).await.context("no answer")??;
    let migrations = (1..).zip(MIGRATIONS).map(|(version, &sql)| {
        Migration::new(version, "".into(), MigrationType::Simple, sql.into_sql_str(), false)
    });
    let mut migrator = Migrator::with_migrations(migrations.collect());
    match migrator.dangerous_set_table_name("proofd_migrations").run(&mut connection).await {
        Err(MigrateError::VersionMissing(_)) => bail!("a later release of proofd has written it"),
        outcome => Ok(outcome?),
    }
}

impl Postgres {
    /// Connects and migrates. No error quotes the URL, which may hold a password.
    pub async fn connect(url: &str, lease: Duration) -> Result<Self> {
        let url = url.trim();
        ensure!(
            url.starts_with("postgres://") || url.starts_with("postgresql://"),
            "--database-url is not of the form postgres://USER:PASSWORD@HOST/DATABASE"
        );
        let options: PgConnectOptions = url.parse().context(
            "--database-url cannot be read; in a password, write / as %2F, # as %23 and ? as %3F",
        )?;
        let options = options.application_name("proofd").disable_statement_logging();
        // sqlx's errors already quote their causes.
        if let Err(error) = migrate(&options).await {
            bail!(
                "cannot use the database at {}:{}: {error}",
                options.get_host(),
                options.get_port()
            );
        }
        Ok(Self {
            clients: Pool::new(&options, 4),
            work: Pool::new(&options, 2),
            lease,
            followers: Arc::default(),
            last_line: Arc::default(),
            last_survey: Arc::default(),
        })
    }

    pub(super) async fn repeated(&self, given: &Fingerprint) -> Result<Option<Job>, Failure> {
        let select = query(
            "SELECT job, status, body_digest = $2 AS same FROM proofd_jobs WHERE idempotency_key = $1",
        );
        match self
            .clients
            .rows(select.bind(&given.idempotency_key).bind(&given.body_digest))
            .await?
            .pop()
        {
            Some(row) if row.try_get("same")? => job_of(&row).map(Some),
            Some(_) => Err(Failure::KeyReused),
            None => Ok(None),
        }
    }

    pub async fn insert(&self, entry: &Entry) -> Result<Inserted, Failure> {
        let Entry { job, request, fingerprint, key, host_bytes, max_waiting } = entry;
        let waiting = self.queued(*max_waiting).await?;
        if waiting >= *max_waiting {
            return Ok(Inserted::QueueFull { waiting });
        }
        let mut session = self.clients.begin().await?;
        requests::upload(&mut session, job.id, request).await?;
        let insert = query(
            "INSERT INTO proofd_jobs (id, job, kind, miner_id, idempotency_key, body_digest,
                                      key, host_bytes, urgency, deadline_ms,
                                      registered_proof, sector_number, partition_index, request_id)
             VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $12, $13, $14, $15)
             ON CONFLICT (idempotency_key) DO NOTHING
             RETURNING CASE WHEN $11 OR NOT EXISTS (
                 SELECT FROM (SELECT accepted_at FROM proofd_jobs ORDER BY number DESC LIMIT 1) last
                 WHERE last.accepted_at > clock_timestamp() - interval '250 ms'
             ) THEN pg_notify('proofd', '') END",
        )
        .bind(job.id)
        .bind(encode(job))
        .bind(name(job.kind))
        .bind(job.miner_id.to_string())
        .bind(fingerprint.as_ref().map(|given| &given.idempotency_key))
        .bind(fingerprint.as_ref().map(|given| &given.body_digest))
        .bind(key)
        .bind(*host_bytes as i64)
        .bind(stored_urgency(job))
        .bind(job.deadline.unwrap_or(Timestamp::MAX).as_millisecond())
        .bind(notices::is_urgent(job));
        match (session.rows(with_subject(insert, &job.subject)).await?.is_empty(), fingerprint) {
            (true, Some(fingerprint)) => {
                drop(session);
                let gone = || Failure::Database("the job with this key has just expired".into());
                Ok(Inserted::Repeated(self.repeated(fingerprint).await?.ok_or_else(gone)?.into()))
            }
            _ => session.commit().await.map(|()| Inserted::New),
        }
    }

    /// Without a lease it ends the job whoever holds it, and tells them.
    pub async fn end(&self, job: &Job, lease: Option<Lease>) -> Result<bool, Failure> {
        let end = query(
            "WITH ended AS (
                 UPDATE proofd_jobs SET job = $2, status = $3, ended_at = now()
                 WHERE id = $1 AND ended_at IS NULL
                   AND ($4 IS NULL OR (claims = $4 AND status = 'running'))
                 RETURNING id
             ), dropped AS (DELETE FROM proofd_requests WHERE id IN (SELECT id FROM ended))
             SELECT CASE WHEN $5 OR coalesce(
                 (SELECT max(ended_at) FROM proofd_jobs) < now() - interval '250 ms', true
             ) THEN pg_notify('proofd', id::text) END FROM ended",
        )
        .bind(job.id)
        .bind(encode(job))
        .bind(name(job.status()))
        .bind(lease.map(|lease| lease.fence))
        .bind(lease.is_none() || notices::is_urgent(job));
        Ok(!self.work.rows(end).await?.is_empty())
    }

    pub async fn get(&self, ids: &[Uuid]) -> Result<Vec<Job>, Failure> {
        let select = query("SELECT job, status FROM proofd_jobs WHERE id = ANY($1)").bind(ids);
        self.clients.rows(select).await?.iter().map(job_of).collect()
    }

    pub async fn page_and_one_more(&self, filter: Filter) -> Result<Vec<(i64, Job)>, Failure> {
        let Filter { status, kind, cursor, limit, .. } = filter;
        let select = query(
            "SELECT number, job, status FROM proofd_jobs
             WHERE number <= $1 AND ($2 IS NULL OR status = $2) AND ($3 IS NULL OR kind = $3)
               AND ($4 IS NULL OR miner_id = ANY($4)) AND ($6 IS NULL OR registered_proof = $6)
               AND ($7 IS NULL OR sector_number = $7) AND ($8 IS NULL OR partition_index = $8)
               AND ($9 IS NULL OR request_id = $9)
             ORDER BY number DESC LIMIT $5 + 1",
        )
        // Planned afresh, since the right index depends on the filters.
        .persistent(false)
        .bind(cursor.unwrap_or(i64::MAX))
        .bind(status.map(name))
        .bind(kind.map(name))
        .bind(filter.miner_texts())
        .bind(i32::from(limit));
        self.clients
            .rows(with_subject(select, &filter.subject))
            .await?
            .iter()
            .map(|row| Ok((row.try_get(0)?, job_of(row)?)))
            .collect()
    }

    /// In pieces, so that no statement runs long and no replica waits for another's.
    pub(super) async fn forget_ended_before(&self, time: Timestamp) -> Result<(), Failure> {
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
