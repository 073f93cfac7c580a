//! A server that has each key at its CID, and the retries that it takes to get bytes from it.

use std::{io::Read, ops::Range, thread, time::Duration};

use anyhow::{Context, Error, Result, anyhow, ensure};
use reqwest::{
    StatusCode, Url,
    blocking::{Client, Response},
    header::{CONTENT_RANGE, CONTENT_TYPE, RANGE},
};

use crate::{outbound, progress::Meter, secrets::masked_url};

/// The pause before a retry. It doubles with each failure, so the default eight take about a minute.
const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Asking for a file's size is retried only briefly, so that a wrong address is reported at once.
const RETRIES_FOR_SIZE: u32 = 2;

/// Stands for the size, and so the end, of a file whose size is unknown.
pub const UNKNOWN: u64 = u64::MAX;

/// The limits at which a fetch gives up on a gateway.
pub struct Patience {
    /// How long a connection may be silent before it is made again.
    pub stall_timeout: Duration,
    /// How often a connection may fail without getting further.
    pub retries: u32,
}

/// A gateway's fault. Any other error of a fetch is this machine's own.
#[derive(Debug, thiserror::Error)]
pub enum GatewayError {
    #[error("{0:#}")]
    Unavailable(Error),
    /// The bytes that the gateway sent do not have the manifest's digest.
    #[error("{0:#}")]
    WrongBytes(Error),
}

pub struct Gateway {
    client: Client,
    url: String,
    /// The URL as messages show it, without any password.
    pub name: String,
    retries: u32,
}

enum Fault {
    Passing(Error),
    /// Another try would do no better.
    Lasting(Error),
}

fn passing(error: impl Into<Error>) -> Fault {
    Fault::Passing(error.into())
}

struct Answer {
    /// Where the body starts in the file. `None` if the range was ignored.
    start: Option<u64>,
    size: Option<u64>,
    body: Response,
}

/// Parses a `Content-Range` of `bytes FIRST-LAST/SIZE` into the first byte and the file's size.
fn content_range(text: &str) -> Option<(u64, Option<u64>)> {
    let (span, size) = text.strip_prefix("bytes ")?.split_once('/')?;
    Some((span.split_once('-')?.0.parse().ok()?, size.parse().ok()))
}

/// A part of a file to get.
pub struct Transfer<'a> {
    pub cid: &'a str,
    pub size: u64,
    pub span: Range<u64>,
    pub meter: &'a Meter,
    /// Stores received bytes at their offset in the file.
    pub write: &'a dyn Fn(&[u8], u64) -> Result<()>,
}

impl Gateway {
    pub fn new(url: &str, patience: &Patience) -> Result<Self> {
        let name = masked_url(url);
        let parsed = Url::parse(url)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"))
            .with_context(|| format!("the gateway {name:?} is not an http:// or https:// URL"))?;
        outbound::check_proxies(parsed.scheme())?;
        ensure!(!patience.stall_timeout.is_zero(), "--stall-timeout must be more than zero");
        // A blocking client's timeout applies to the response's head, and then to each read.
        let client = outbound::client(None).timeout(patience.stall_timeout).referer(false);
        Ok(Self {
            client: client.build()?,
            url: url.trim_end_matches('/').into(),
            name,
            retries: patience.retries,
        })
    }

    /// Asks for a span of a file. A stall, a cut, and a status of 408, 429 or 5xx are worth a retry.
    fn get(&self, cid: &str, span: Range<u64>) -> Result<Answer, Fault> {
        let last = if span.end == UNKNOWN { String::new() } else { (span.end - 1).to_string() };
        let request = self.client.get(format!("{}/{cid}", self.url));
        let body = request.header(RANGE, format!("bytes={}-{last}", span.start)).send();
        // The URL may hold a secret.
        let body = body.map_err(|error| passing(error.without_url()))?;
        let header = |name| body.headers().get(name).and_then(|value| value.to_str().ok());
        let status = body.status();
        let refusal = || anyhow!("it answers {status} for {cid}");
        match status {
            StatusCode::OK
                if header(CONTENT_TYPE).is_some_and(|it| it.starts_with("text/html")) =>
            {
                Err(self.lasting(anyhow!("it answers with a web page for {cid}")))
            }
            StatusCode::OK => Ok(Answer { start: None, size: body.content_length(), body }),
            StatusCode::PARTIAL_CONTENT => {
                let range = header(CONTENT_RANGE).and_then(content_range);
                let range = range.filter(|(start, _)| *start == span.start);
                let (start, size) =
                    range.ok_or_else(|| passing(anyhow!("it sends another range")))?;
                Ok(Answer { start: Some(start), size, body })
            }
            StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => Err(passing(refusal())),
            status if status.is_server_error() => Err(passing(refusal())),
            _ => Err(self.lasting(refusal())),
        }
    }

    fn unavailable(&self, error: Error) -> Error {
        let error = error.context(format!("the gateway {} failed", self.name));
        GatewayError::Unavailable(error).into()
    }

    fn lasting(&self, error: Error) -> Fault {
        Fault::Lasting(self.unavailable(error))
    }

    /// Repeats an attempt until it has failed more than `retries` times without moving `at` further.
    fn persist<T>(
        &self,
        retries: u32,
        meter: &Meter,
        mut at: u64,
        mut attempt: impl FnMut(&mut u64) -> Result<T, Fault>,
    ) -> Result<T> {
        let (mut furthest, mut failures) = (at, 0);
        loop {
            let error = match attempt(&mut at) {
                Ok(value) => return Ok(value),
                Err(Fault::Lasting(error)) => return Err(error),
                Err(Fault::Passing(error)) => error,
            };
            (furthest, failures) = if at > furthest { (at, 0) } else { (furthest, failures + 1) };
            if failures > retries {
                return Err(self.unavailable(error));
            }
            meter.warn(&format!("trying {} again from byte {at}: {error:#}", self.name));
            thread::sleep((FIRST_PAUSE * (1 << failures.min(16) >> 1)).min(LONGEST_PAUSE));
        }
    }

    pub fn size(&self, cid: &str) -> Result<u64> {
        let meter = Meter::new("connecting".into(), 0, None);
        let ask = |_: &mut u64| self.get(cid, 0..1).map(|answer| answer.size.unwrap_or(UNKNOWN));
        self.persist(self.retries.min(RETRIES_FOR_SIZE), &meter, 0, ask)
    }

    /// Downloads a span of a file, with retries, and returns the offset at which the bytes ended. Returns
    /// `None`, with the span unfinished, if the gateway ignores ranges and the span is not the whole file.
    pub fn copy(&self, transfer: Transfer) -> Result<Option<u64>> {
        let Transfer { cid, size, span, meter, write } = transfer;
        let mut buffer = vec![0; 256 << 10];
        self.persist(self.retries, meter, span.start, |at| {
            let answer = self.get(cid, *at..span.end)?;
            if let Some(stated) = answer.size.filter(|&stated| size != UNKNOWN && stated != size) {
                return Err(self.lasting(anyhow!("it has {stated} bytes for {cid}, not {size}")));
            }
            if answer.start.is_none() {
                if span != (0..size) {
                    return Ok(None);
                }
                meter.rewind();
                *at = 0;
            }
            let mut body = answer.body.take(span.end - *at);
            while let count @ 1.. = body.read(&mut buffer).map_err(passing)? {
                write(&buffer[..count], *at).map_err(Fault::Lasting)?;
                meter.add(count as u64);
                *at += count as u64;
            }
            match *at == span.end || size == UNKNOWN {
                true => Ok(Some(*at)),
                false => Err(passing(anyhow!("its answer ends early"))),
            }
        })
    }
}
