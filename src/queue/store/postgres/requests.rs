//! Moves requests between memory and the database, one compressed part at a time.
//!
//! A request is stored in the transaction that stores its job, and is deleted as the job ends.

use bytes::Bytes;
use sqlx::{Row, query};
use uuid::Uuid;

use super::{
    Postgres,
    session::{Session, fault},
};
use crate::{
    health::{Fault, compute},
    queue::job::Job,
};

const PART_BYTES: usize = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

pub async fn upload(session: &mut Session, id: Uuid, request: &Bytes) -> Result<(), Fault> {
    for (part, bytes) in (0i32..).zip(request.chunks(PART_BYTES)) {
        let bytes = request.slice_ref(bytes);
        let packed =
            compute(move || zstd::bulk::compress(&bytes, ZSTD_LEVEL)).await?.map_err(fault)?;
        let insert = query("INSERT INTO proofd_requests VALUES ($1, $2, $3)");
        session.rows(insert.bind(id).bind(part).bind(packed)).await?;
    }
    Ok(())
}

impl Postgres {
    /// Reads a job's request. `None` if a part is missing or damaged.
    pub async fn download(&self, job: &Job) -> Result<Option<Vec<u8>>, Fault> {
        let mut request = Vec::with_capacity(job.body_bytes as usize);
        for part in 0..(job.body_bytes as usize).div_ceil(PART_BYTES) as i32 {
            let select = query("SELECT bytes FROM proofd_requests WHERE id = $1 AND part = $2");
            let Some(row) = self.work.rows(select.bind(job.id).bind(part)).await?.pop() else {
                return Ok(None);
            };
            let packed: Vec<u8> = row.try_get(0)?;
            match compute(move || zstd::bulk::decompress(&packed, PART_BYTES)).await? {
                Ok(bytes) => request.extend(bytes),
                Err(_) => return Ok(None),
            }
        }
        Ok(Some(request))
    }
}
