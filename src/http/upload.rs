//! Streams a request's body to the spool, within limits of size, time and number.

use std::time::Duration;

use axum::{
    body::Body,
    http::{HeaderMap, StatusCode, header},
};
use blake2b_simd::blake2bp;
use bytesize::ByteSize;
use futures_util::future::OptionFuture;
use http_body_util::BodyExt;
use tokio::{
    io::{AsyncWriteExt, BufWriter},
    sync::Semaphore,
    time::timeout,
};

use super::Problem;
use crate::{
    pipeline::{LARGE_BODY_BYTES, Upload},
    store::{Failure, Fingerprint, Spool},
};

const MAX_SILENCE: Duration = Duration::from_secs(60);
const MAX_KEY_BYTES: usize = 255;

pub struct Uploads {
    /// After decompression.
    pub max_bytes: u64,
    pub max_time: Duration,
    /// One for each large body that may arrive at a time.
    pub turns: Semaphore,
}

fn too_slow(detail: String) -> Problem {
    Problem::new(StatusCode::REQUEST_TIMEOUT, "upload_stalled", detail)
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, Problem> {
    match headers.get("idempotency-key") {
        Some(key) if !(1..=MAX_KEY_BYTES).contains(&key.len()) => {
            Err(Problem::malformed(format!("Idempotency-Key must have 1 to {MAX_KEY_BYTES} bytes")))
        }
        key => Ok(key.map(|key| key.as_bytes().to_vec())),
    }
}

impl Uploads {
    pub async fn receive(
        &self,
        spool: &Spool,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<Upload, Problem> {
        // The layer that decompresses has removed any encoding that it knows.
        if headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity") {
            let detail = "Content-Encoding must be gzip or zstd, or be left out";
            return Err(Problem::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "unsupported_encoding",
                detail,
            ));
        }
        let key = idempotency_key(headers)?;
        let stated = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        self.check_size(stated.unwrap_or(0))?;
        let large = stated.is_none_or(|bytes| bytes > LARGE_BODY_BYTES);
        let _turn = OptionFuture::from(large.then(|| self.turns.acquire())).await;
        let late = |_| too_slow(format!("the body did not arrive within {:?}", self.max_time));
        timeout(self.max_time, self.write(spool, body, key)).await.map_err(late)?
    }

    fn check_size(&self, bytes: u64) -> Result<(), Problem> {
        if bytes <= self.max_bytes {
            return Ok(());
        }
        let detail = format!("the body is larger than {}", ByteSize(self.max_bytes));
        Err(Problem::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", detail))
    }

    async fn write(
        &self,
        spool: &Spool,
        mut body: Body,
        idempotency_key: Option<Vec<u8>>,
    ) -> Result<Upload, Problem> {
        let (file, path) = spool.create().map_err(Failure::storage)?.into_parts();
        let mut file = BufWriter::with_capacity(1 << 20, tokio::fs::File::from_std(file));
        let (mut bytes, mut digest) = (0, blake2bp::State::new());
        let silent = |_| too_slow(format!("no part of the body arrived for {MAX_SILENCE:?}"));
        while let Some(frame) = timeout(MAX_SILENCE, body.frame()).await.map_err(silent)? {
            let frame = frame.map_err(|error| {
                Problem::malformed(format!("the body ends early or is damaged: {error}"))
            })?;
            if let Some(data) = frame.data_ref() {
                bytes += data.len() as u64;
                self.check_size(bytes)?;
                digest.update(data);
                file.write_all(data).await.map_err(Failure::storage)?;
            }
        }
        file.flush().await.map_err(Failure::storage)?;
        let body_digest = digest.finalize().as_bytes().to_vec();
        Ok(Upload { path, bytes, fingerprint: Fingerprint { idempotency_key, body_digest } })
    }
}
