//! Streams a request's body to the spool.

use std::time::Duration;

use axum::{
    body::{Body, HttpBody},
    http::StatusCode,
};
use bytesize::ByteSize;
use http_body_util::BodyExt;
use tempfile::TempPath;
use tokio::{
    io::{AsyncWriteExt, BufWriter},
    time::timeout,
};

use super::Problem;
use crate::pipeline::{Failure, Spool};

/// The largest real request, a 64 GiB non-interactive PoRep, is about 0.9 GB.
const MAX_BODY_BYTES: u64 = 2 << 30;
const MAX_SILENCE: Duration = Duration::from_secs(60);

/// The stored body, and its size.
pub async fn receive(spool: &Spool, mut body: Body) -> Result<(TempPath, u64), Problem> {
    let (file, path) = spool.create().map_err(Failure::storage)?.into_parts();
    let mut file = BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
    let mut size = 0;
    loop {
        if size + body.size_hint().lower() > MAX_BODY_BYTES {
            let detail = format!("the body is larger than {}", ByteSize(MAX_BODY_BYTES));
            return Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail));
        }
        let Ok(frame) = timeout(MAX_SILENCE, body.frame()).await else {
            let detail =
                format!("no part of the body arrived for {} seconds", MAX_SILENCE.as_secs());
            return Err(Problem::new(StatusCode::REQUEST_TIMEOUT, "upload_stalled", detail));
        };
        let Some(frame) = frame else { break };
        let frame =
            frame.map_err(|error| Problem::malformed(format!("the body ends early: {error}")))?;
        if let Some(bytes) = frame.data_ref() {
            size += bytes.len() as u64;
            file.write_all(bytes).await.map_err(Failure::storage)?;
        }
    }
    file.flush().await.map_err(Failure::storage)?;
    Ok((path, size))
}
