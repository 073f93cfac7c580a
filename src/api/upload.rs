//! Streams a request's body to the spool, within limits of size, time and number.

use std::{
    fs::File,
    io::{Read, Write},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body, BodyDataStream, Bytes},
    http::{HeaderMap, header},
};
use bytesize::ByteSize;
use flate2::read::MultiGzDecoder;
use futures_util::{StreamExt, future::OptionFuture};
use opentelemetry::{Context, propagation::TextMapPropagator};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tempfile::{NamedTempFile, TempPath};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    task::spawn_blocking,
    time::timeout,
};
use tokio_util::sync::CancellationToken;

use super::error::ApiError;
use crate::{
    failure::Failure,
    pipeline::{Intake, LARGE_BODY_BYTES, Submission, Upload},
};

const MAX_SILENCE: Duration = Duration::from_secs(60);
const MAX_KEY_BYTES: usize = 255;
const BUFFER_BYTES: usize = 64 << 10;
/// The most that zstd's decoder takes, by default, for a frame's window.
const ZSTD_WINDOW_BYTES: u64 = 128 << 20;

pub struct Uploads {
    /// After decompression.
    max_bytes: u64,
    max_time: Duration,
    /// Limits how many large bodies are unpacked or checked at once. They wait for a turn in the spool.
    turns: Arc<Semaphore>,
    /// Limits how many pieces of large bodies are written at once, which leaves threads for small ones.
    /// None holds a permit while it waits for its sender, so a body's bytes wait only for the disk.
    writers: Semaphore,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Encoding {
    Gzip,
    Zstd,
}

fn damaged(error: impl std::fmt::Display) -> ApiError {
    ApiError::malformed(format!("the body ends early or is damaged: {error}"))
}

fn idempotency_key(headers: &HeaderMap) -> Result<Option<Vec<u8>>, ApiError> {
    match headers.get("idempotency-key") {
        Some(key) if !(1..=MAX_KEY_BYTES).contains(&key.len()) => Err(ApiError::malformed(
            format!("Idempotency-Key must have 1 to {MAX_KEY_BYTES} bytes"),
        )),
        key => Ok(key.map(|key| key.as_bytes().to_vec())),
    }
}

fn encoding(headers: &HeaderMap) -> Result<Option<Encoding>, ApiError> {
    let name =
        headers.get(header::CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
    match name.as_deref() {
        None | Some(b"identity") => Ok(None),
        Some(b"gzip" | b"x-gzip") => Ok(Some(Encoding::Gzip)),
        Some(b"zstd") => Ok(Some(Encoding::Zstd)),
        Some(_) => Err(ApiError::UnsupportedEncoding),
    }
}

/// The trace that a request continues, if it has a `traceparent`.
pub fn caller_context(headers: &HeaderMap) -> Context {
    TraceContextPropagator::new().extract(&HeaderExtractor(headers))
}

impl Uploads {
    pub fn new(max_bytes: u64, max_time: Duration, most_at_once: usize) -> Self {
        let [turns, writers] = [most_at_once; 2].map(Semaphore::new);
        Self { max_bytes, max_time, turns: turns.into(), writers }
    }

    /// Writes an HTTP body to the spool, unpacked. The permit is for a large body, until its answer.
    pub async fn receive(
        self: Arc<Self>,
        intake: &Arc<Intake>,
        headers: &HeaderMap,
        body: Body,
    ) -> Result<(Submission, Option<OwnedSemaphorePermit>), ApiError> {
        let (encoding, key) = (encoding(headers)?, idempotency_key(headers)?);
        let stated = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        let (mut path, mut turn) = self.spool(intake, stated, body).await?;
        if let Some(encoding) = encoding {
            let caller_left = CancellationToken::new();
            let _on_hang_up = caller_left.clone().drop_guard();
            let packed = Packed { encoding, path, caller_left };
            // A task of its own, so that its memory stays counted if the caller hangs up.
            let unpack = tokio::spawn(self.unpack(intake.clone(), packed, turn));
            (path, turn) = unpack.await.map_err(Failure::storage)??;
        }
        let upload = spawn_blocking(|| Upload::new(path, key)).await.map_err(Failure::storage)?;
        Ok((Submission::Json(upload.map_err(Failure::storage)?), turn))
    }

    /// Writes a body to the spool. The permit is for one that proves to be large.
    pub async fn spool(
        &self,
        intake: &Intake,
        stated: Option<u64>,
        body: Body,
    ) -> Result<(TempPath, Option<OwnedSemaphorePermit>), ApiError> {
        self.check_size(stated.unwrap_or(0))?;
        let (path, bytes) = self.write(intake.spool_file()?, body).await?;
        Ok((path, self.turn(bytes).await))
    }

    async fn turn(&self, bytes: u64) -> Option<OwnedSemaphorePermit> {
        let turn = (bytes > LARGE_BODY_BYTES).then(|| self.turns.clone().acquire_owned());
        OptionFuture::from(turn).await.and_then(Result::ok)
    }

    /// A body that is small once unpacked waits for no large one. zstd's decoder touches only as much
    /// of its window as it has written.
    async fn unpack(
        self: Arc<Self>,
        intake: Arc<Intake>,
        packed: Packed,
        turn: Option<OwnedSemaphorePermit>,
    ) -> Result<(TempPath, Option<OwnedSemaphorePermit>), ApiError> {
        let packed = Arc::new(packed);
        let up_to = async |most: u64| {
            let (packed, out) = (packed.clone(), intake.spool_file()?);
            spawn_blocking(move || packed.unpack(out, most)).await.map_err(Failure::storage)?
        };
        if turn.is_none() {
            let _memory = intake.memory_to_unpack_small().await?;
            if let Some(path) = up_to(LARGE_BODY_BYTES.min(self.max_bytes)).await? {
                return Ok((path, None));
            }
        }
        let turn = if turn.is_some() { turn } else { self.turn(u64::MAX).await };
        let is_zstd = packed.encoding == Encoding::Zstd;
        let window = if is_zstd { ZSTD_WINDOW_BYTES.min(self.max_bytes) } else { 0 };
        let _window = intake.memory_to_unpack(window).await?;
        let path = up_to(self.max_bytes).await?;
        Ok((path.ok_or(ApiError::BodyTooLarge(ByteSize(self.max_bytes)))?, turn))
    }

    fn check_size(&self, bytes: u64) -> Result<(), ApiError> {
        if bytes <= self.max_bytes {
            return Ok(());
        }
        Err(ApiError::BodyTooLarge(ByteSize(self.max_bytes)))
    }

    async fn next_data(
        &self,
        body: &mut BodyDataStream,
        time_left: &mut Duration,
    ) -> Result<Option<Bytes>, ApiError> {
        let (start, patience) = (Instant::now(), MAX_SILENCE.min(*time_left));
        let next = timeout(patience, body.next()).await.map_err(|_| {
            ApiError::UploadStalled(match patience == MAX_SILENCE {
                true => format!("no part of the body arrived for {MAX_SILENCE:?}"),
                false => format!("the body did not arrive within {:?}", self.max_time),
            })
        })?;
        *time_left = time_left.saturating_sub(start.elapsed());
        next.transpose().map_err(damaged)
    }

    async fn write(&self, out: NamedTempFile, body: Body) -> Result<(TempPath, u64), ApiError> {
        let (file, path) = out.into_parts();
        let (mut file, mut bytes) = (file, 0);
        // Only the time spent waiting for the sender counts.
        let (mut body, mut time_left) = (body.into_data_stream(), self.max_time);
        while let Some(data) = self.next_data(&mut body, &mut time_left).await? {
            bytes += data.len() as u64;
            self.check_size(bytes)?;
            let writer = (bytes > LARGE_BODY_BYTES).then(|| self.writers.acquire());
            let _writer = OptionFuture::from(writer).await;
            // tokio's own file would keep a buffer for each body.
            let write = spawn_blocking(move || file.write_all(&data).map(|()| file));
            file = write.await.map_err(Failure::storage)?.map_err(Failure::storage)?;
        }
        Ok((path, bytes))
    }
}

/// A compressed body in the spool.
struct Packed {
    encoding: Encoding,
    path: TempPath,
    caller_left: CancellationToken,
}

impl Packed {
    /// `None` if it has more than `most` bytes, or nobody waits for it. It blocks.
    fn unpack(&self, mut out: NamedTempFile, most: u64) -> Result<Option<TempPath>, ApiError> {
        let file = File::open(&self.path).map_err(Failure::storage)?;
        let mut decoder: Box<dyn Read> = match self.encoding {
            Encoding::Gzip => Box::new(MultiGzDecoder::new(file)),
            Encoding::Zstd => Box::new(zstd::Decoder::new(file).map_err(damaged)?),
        };
        let (mut buffer, mut bytes) = (vec![0; BUFFER_BYTES], 0);
        while let count @ 1.. = decoder.read(&mut buffer).map_err(damaged)? {
            bytes += count as u64;
            if bytes > most || self.caller_left.is_cancelled() {
                return Ok(None);
            }
            out.write_all(&buffer[..count]).map_err(Failure::storage)?;
        }
        Ok(Some(out.into_temp_path()))
    }
}
