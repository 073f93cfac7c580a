//! Moves jobs to a store that has taken another's place. A service that starts before its disk is
//! mounted makes a store on the bare mount point, and has promised to keep those jobs too.

use std::{fs::File, io::Read};

use anyhow::Result;
use rusqlite::params;
use rustix::fs::{Mode, OFlags, openat};
use tracing::{info, warn};
use uuid::Uuid;

use super::{Sqlite, decode, stored};

/// A row's `job`, `ended_at`, `idempotency_key` and `body_digest`.
type Row = (String, Option<i64>, Option<Vec<u8>>, Vec<u8>);

/// Reads a job's request through the old folder's handle, since the folder's path now leads elsewhere.
fn request_in(folder: &File, id: Uuid) -> Result<Vec<u8>> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = openat(folder, format!("spool/{id}.request"), flags, Mode::empty())?;
    let mut request = Vec::new();
    File::from(file).read_to_end(&mut request)?;
    Ok(request)
}

impl Sqlite {
    fn rows(&self) -> Result<Vec<Row>> {
        // Use the writer's connection, so that an insert which is under way finishes first.
        let writer = self.writer.lock();
        let all = "SELECT job, ended_at, idempotency_key, body_digest FROM jobs ORDER BY number";
        let mut query = writer.prepare(all)?;
        Ok(query.query_map([], |row| row.try_into())?.collect::<rusqlite::Result<_>>()?)
    }

    /// Copies the jobs that this store lacks from `earlier`, whose folder is open as `folder`. What
    /// cannot be read there is skipped, since that disk may be gone for good.
    pub fn adopt(&self, earlier: &Self, folder: &File) -> Result<()> {
        let rows = earlier.rows().inspect_err(|error| warn!("the earlier store is lost: {error}"));
        let mut writer = self.writer.lock();
        let (transaction, mut count) = (writer.transaction()?, 0);
        for (text, ended_at, key, digest) in rows.unwrap_or_default() {
            let job = decode(&text)?;
            if stored(&transaction, job.id)?.is_some() {
                continue;
            }
            transaction.execute(
                "INSERT INTO jobs (job, status, ended_at, idempotency_key, body_digest)
                 VALUES (?1, ?2, ?3, (SELECT ?4 WHERE NOT EXISTS (SELECT 1 FROM jobs WHERE idempotency_key = ?4)), ?5)",
                params![text, super::name(job.status()), ended_at, key, digest],
            )?;
            count += 1;
            if ended_at.is_none() {
                match request_in(folder, job.id) {
                    Ok(request) => self.spool.keep(job.id, &request, None)?.disable_cleanup(true),
                    Err(error) => warn!(job = %job.id, "its request is lost: {error}"),
                }
                self.unfinished.lock().add(job, transaction.last_insert_rowid(), 0);
            }
        }
        transaction.commit()?;
        info!("{count} jobs have been copied from the earlier store");
        Ok(())
    }
}
