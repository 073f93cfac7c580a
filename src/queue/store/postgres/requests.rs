//! Requests, streamed between the spool and the database a part at a time.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
    sync::Arc,
};

use sqlx::{Row, query};
use uuid::Uuid;

use super::{Postgres, session::Session};
use crate::{
    failure::Failure,
    queue::{job::Job, store::types::blocking},
};

const PART_BYTES: u64 = 1 << 20;
const ZSTD_LEVEL: i32 = 1;

/// The next part of a file, compressed, unless the file has ended.
fn read_part(file: &File) -> io::Result<Option<Vec<u8>>> {
    let mut part = Vec::with_capacity(PART_BYTES as usize);
    file.take(PART_BYTES).read_to_end(&mut part)?;
    (!part.is_empty()).then(|| zstd::bulk::compress(&part, ZSTD_LEVEL)).transpose()
}

pub async fn upload(session: &mut Session, id: Uuid, path: &Path) -> Result<(), Failure> {
    let file = Arc::new(File::open(path).map_err(Failure::storage)?);
    for part in 0i32.. {
        let file = file.clone();
        let Some(bytes) = blocking(move || read_part(&file).map_err(Failure::storage)).await?
        else {
            break;
        };
        let insert = query("INSERT INTO proofd_requests VALUES ($1, $2, $3)");
        session.rows(insert.bind(id).bind(part).bind(bytes)).await?;
    }
    Ok(())
}

impl Postgres {
    pub async fn download(&self, job: &Job, path: &Path) -> Result<(), Failure> {
        let file = Arc::new(File::create(path).map_err(Failure::storage)?);
        for part in 0..job.body_bytes.div_ceil(PART_BYTES) as i32 {
            let select = query("SELECT bytes FROM proofd_requests WHERE id = $1 AND part = $2");
            let row = self.work.rows(select.bind(job.id).bind(part)).await?.pop();
            let row = row.ok_or_else(|| Failure::Database("the job's request is gone".into()))?;
            let file = file.clone();
            blocking(move || {
                zstd::stream::copy_decode(row.try_get::<&[u8], _>(0)?, &*file)
                    .map_err(Failure::storage)
            })
            .await?;
        }
        Ok(())
    }
}
