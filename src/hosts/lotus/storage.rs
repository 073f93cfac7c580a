//! A client of the servers that hold a miner's sectors: `lotus-miner` and its `lotus-worker`s. Every
//! call blocks.

use std::{collections::HashSet, time::Duration};

use anyhow::{Result, bail};
use parking_lot::Mutex;
use ureq::{
    Agent, RequestBuilder, Timeout,
    http::{StatusCode, header},
};

use super::{
    agent::agent,
    miner::{Location, Miner, PROBE_TIME},
};
use crate::hosts::readers::is_shortage;

const CONNECT_TIME: Duration = Duration::from_secs(5);
/// The largest vanilla proof, of a 64 GiB WinningPoSt, has under 200 kB.
const MOST_ANSWER_BYTES: u64 = 1 << 20;
/// How much of a server's error is kept.
const SHOWN_CHARS: usize = 400;
/// Go's and Rust's texts for the errors that say what a server lacks, and nothing about the sector.
const SHORTAGES: [&str; 4] = [
    "too many open files",
    "cannot allocate memory",
    "resource temporarily unavailable",
    "no buffer space available",
];

/// Why one location gave no vanilla proof.
#[derive(Debug, thiserror::Error)]
pub enum Miss {
    /// The server has answered, and its copy is missing or damaged.
    #[error("{0}")]
    Bad(String),
    #[error("it gave no answer in {0:?}")]
    Hung(Duration),
    /// Nothing answers there as Lotus does.
    #[error("it cannot be reached: {0}")]
    Unreachable(String),
    #[error("it refuses the miner's token")]
    Refused,
    /// The server or the worker lacked open files, memory or threads.
    #[error("{0}")]
    Shortage(String),
}

pub struct Storage {
    agent: Agent,
    /// The locations that the worker could not use, and that have therefore failed a PoSt.
    barriers: Mutex<HashSet<Location>>,
}

impl Default for Storage {
    fn default() -> Self {
        Self { agent: agent(), barriers: Mutex::default() }
    }
}

fn prepared<B>(request: RequestBuilder<B>, miner: &Miner, limit: Duration) -> RequestBuilder<B> {
    let request = request.header(header::AUTHORIZATION, format!("Bearer {}", miner.token()));
    // Lookup and connection time out first, so that an unreachable server is not taken for one that hangs.
    let to_reach = Some(CONNECT_TIME.min(limit / 3));
    let config = request.config().timeout_resolve(to_reach).timeout_connect(to_reach);
    config.timeout_global(Some(limit)).build()
}

fn miss_of(error: ureq::Error, limit: Duration) -> Miss {
    match error {
        ureq::Error::Timeout(Timeout::Global) => Miss::Hung(limit),
        ureq::Error::Io(cause) if is_shortage(&cause) => Miss::Shortage(cause.to_string()),
        ureq::Error::BodyExceedsLimit(_) => Miss::Bad("its answer is too long".into()),
        other => Miss::Unreachable(other.to_string()),
    }
}

impl Storage {
    /// Asks a location for one sector's vanilla proof. `request` is the JSON of Lotus's
    /// `SingleVanillaParams`.
    pub fn vanilla_proof(
        &self,
        miner: &Miner,
        location: &Location,
        request: &str,
        limit: Duration,
    ) -> Result<Vec<u8>, Miss> {
        let post = self.agent.post(format!("{}/vanilla/single", location.url));
        let answer = prepared(post, miner, limit).content_type("application/json").send(request);
        let (head, body) = answer.map_err(|error| miss_of(error, limit))?.into_parts();
        let body = body.into_with_config().limit(MOST_ANSWER_BYTES).read_to_vec();
        let mut body = body.map_err(|error| miss_of(error, limit))?;
        match head.status {
            StatusCode::OK => {
                body.shrink_to_fit();
                Ok(body)
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => Err(Miss::Refused),
            StatusCode::INTERNAL_SERVER_ERROR | StatusCode::NOT_FOUND => {
                let text = String::from_utf8_lossy(&body).replace(miner.token(), "***");
                let (lower, cause) =
                    (text.to_lowercase(), format!("it answers: {:.SHOWN_CHARS$}", text.trim()));
                let is_shortage = SHORTAGES.iter().any(|words| lower.contains(words));
                Err(if is_shortage { Miss::Shortage(cause) } else { Miss::Bad(cause) })
            }
            other => Err(Miss::Unreachable(format!("it answers {other}"))),
        }
    }

    /// Whether the trouble with a location is the worker's own: its token is refused there, or only the
    /// miner can reach it, as from behind a firewall.
    pub fn is_barrier(&self, miner: &Miner, location: &Location) -> bool {
        let id: String =
            url::form_urlencoded::byte_serialize(location.storage_id.as_bytes()).collect();
        let stat = self.agent.get(format!("{}/stat/{id}", location.url));
        match prepared(stat, miner, 2 * PROBE_TIME).call().map(|answer| answer.status()) {
            Ok(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => true,
            Ok(StatusCode::OK | StatusCode::INTERNAL_SERVER_ERROR) => false,
            _ => miner.reaches(location),
        }
    }

    /// Keeps the worker from asking for PoSts while this location is a barrier.
    pub fn note_barrier(&self, location: Location) {
        self.barriers.lock().insert(location);
    }

    /// Fails while a noted barrier lasts.
    pub fn check_barriers(&self, miner: &Miner) -> Result<()> {
        let noted = self.barriers.lock().clone();
        for location in noted {
            if self.is_barrier(miner, &location) {
                bail!(
                    "the worker cannot read {location}, so the miner is left to prove for itself"
                );
            }
            self.barriers.lock().remove(&location);
        }
        Ok(())
    }
}
