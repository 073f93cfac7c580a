//! Receives a request's body, within limits of size and time.

use std::{
    io::{self, Read},
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    body::{Body as Stream, BodyDataStream, Bytes},
    http::{HeaderMap, header},
};
use bytesize::ByteSize;
use flate2::read::MultiGzDecoder;
use futures_util::StreamExt;
use opentelemetry::{Context, propagation::TextMapPropagator};
use opentelemetry_http::HeaderExtractor;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use tokio::{runtime::Handle, time::timeout};
use tokio_util::sync::CancellationToken;

use super::error::ApiError;
use crate::{
    filecoin::Request,
    health::{Dependency, Fault, compute},
    pipeline::{Arriving, Body, Format, Intake, LARGE_BODY_BYTES, Submission, UploadPermit},
    queue::{Class, RepeatRule},
};

const MAX_SILENCE: Duration = Duration::from_secs(60);
const MAX_KEY_BYTES: usize = 255;
const BUFFER_BYTES: usize = 64 << 10;
/// The most that zstd's decoder takes, by default, for a frame's window.
const ZSTD_WINDOW_BYTES: u64 = 128 << 20;

pub struct Uploads {
    /// The size limit of a body, after decompression.
    max_bytes: u64,
    max_time: Duration,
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
    pub fn new(max_bytes: u64, max_time: Duration) -> Self {
        Self { max_bytes, max_time }
    }

    /// Receives an HTTP body, and unpacks it.
    pub async fn receive(
        self: Arc<Self>,
        intake: &Arc<Intake>,
        headers: &HeaderMap,
        stream: Stream,
    ) -> Result<Submission, ApiError> {
        let (encoding, idempotency_key) = (encoding(headers)?, idempotency_key(headers)?);
        let stated = headers
            .get(header::CONTENT_LENGTH)
            .and_then(|length| length.to_str().ok()?.parse().ok());
        let body = self.gather(intake.new_body(Request::kind_of_head), stated, stream).await?;
        let (body, permit) = match encoding {
            None => (body, None),
            Some(encoding) => {
                let caller_left = CancellationToken::new();
                let _on_hang_up = caller_left.clone().drop_guard();
                // Spawned, so that the unpacking's memory stays counted if the caller hangs up.
                let unpack = tokio::spawn(
                    self.unpack(intake.clone(), Packed { encoding, body, caller_left }),
                );
                unpack.await.map_err(|error| Dependency::Host.fault(error))??
            }
        };
        let format = Format::Json { idempotency_key };
        Ok(Submission { body, format, repeats: RepeatRule::Always, is_patient: false, permit })
    }

    /// Reads the whole of `stream` into `body`. `stated` is the length that the sender has declared, if any.
    pub async fn gather(
        &self,
        mut body: Arriving,
        stated: Option<u64>,
        stream: Stream,
    ) -> Result<Body, ApiError> {
        self.check_size(stated.unwrap_or(0))?;
        // Only the time spent waiting for the sender counts.
        let (mut stream, mut time_left) = (stream.into_data_stream(), self.max_time);
        while let Some(data) = self.next_data(&mut stream, &mut time_left).await? {
            self.check_size(body.len() + data.len() as u64)?;
            body.append(data).await?;
        }
        Ok(body.finish())
    }

    /// Decompresses a body. One that turns out small waits for no large one. A large one's start says
    /// whether it waits among sealing's or the PoSts'. zstd's decoder touches only as much of its window
    /// as it has written.
    async fn unpack(
        self: Arc<Self>,
        intake: Arc<Intake>,
        packed: Packed,
    ) -> Result<(Body, Option<UploadPermit>), ApiError> {
        let packed = Arc::new(packed);
        let up_to = async |most: u64| {
            let (packed, out) = (packed.clone(), intake.new_body(Request::kind_of_head));
            compute(move || packed.unpack(out, most)).await?
        };
        let room = intake.room_to_unpack_start(packed.body.class()).await?;
        let class = match up_to(LARGE_BODY_BYTES.min(self.max_bytes)).await? {
            Unpacked::Whole(body) => return Ok((body, None)),
            Unpacked::Start(class) => class.min(Class::Window),
        };
        drop(room);
        let is_zstd = packed.encoding == Encoding::Zstd;
        let window = if is_zstd { ZSTD_WINDOW_BYTES.min(self.max_bytes) } else { 0 };
        let (permit, _window) = intake.room_to_unpack(class, window).await?;
        match up_to(self.max_bytes).await? {
            Unpacked::Whole(body) => Ok((body, Some(permit))),
            Unpacked::Start(_) => Err(ApiError::BodyTooLarge(ByteSize(self.max_bytes))),
        }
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
}

/// A compressed body.
struct Packed {
    encoding: Encoding,
    body: Body,
    caller_left: CancellationToken,
}

enum Unpacked {
    Whole(Body),
    /// Unpacking stopped early, at the size limit or because the caller has left. Holds the class that
    /// the start suggests.
    Start(Class),
}

impl Packed {
    /// Decompresses at most `most` bytes into `out`. Blocks.
    fn unpack(&self, mut out: Arriving, most: u64) -> Result<Unpacked, ApiError> {
        let unreadable =
            |error: io::Error| error.downcast::<Fault>().map_or_else(damaged, ApiError::from);
        let mut decoder: Box<dyn Read> = match self.encoding {
            Encoding::Gzip => Box::new(MultiGzDecoder::new(self.body.reader())),
            Encoding::Zstd => Box::new(zstd::Decoder::new(self.body.reader()).map_err(unreadable)?),
        };
        let mut buffer = vec![0; BUFFER_BYTES];
        while let count @ 1.. = decoder.read(&mut buffer).map_err(unreadable)? {
            if out.len() + count as u64 > most || self.caller_left.is_cancelled() {
                return Ok(Unpacked::Start(out.class()));
            }
            Handle::current().block_on(out.append(Bytes::copy_from_slice(&buffer[..count])))?;
        }
        Ok(Unpacked::Whole(out.finish()))
    }
}
