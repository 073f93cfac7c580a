//! Gets the vanilla proofs of one PoSt from the copies of its sectors, and tells a sector's own fault
//! from other trouble.
//!
//! A sector is faulty only when every copy in the index is missing, damaged or hung, or is on a server
//! that the miner cannot reach either.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, anyhow};
use backon::BackoffBuilder;
use parking_lot::Mutex;
use serde_json::json;
use tokio_util::sync::CancellationToken;
use tracing::{Span, debug_span, field::Empty, info_span, warn};

use super::{Worker, miner::Location, post_call::PostCall, storage::Miss};
use crate::{
    filecoin::{Depth, Kind},
    hosts::{
        readers::{Hangs, Limits, Outcomes, Read, Unread, read_all},
        retries::{pauses, spawn},
    },
};

/// The read timeout is divided by this when a copy that has hung is tried again.
const HUNG_DIVISOR: u32 = 16;
/// Once this many sectors have hung at a server, all its copies get the shortened timeout. Each is
/// still tried, and a partition on a hung server still ends well within its deadline.
const HUNG_SERVER_SECTORS: usize = 64;
/// The least time that a call to the index or a hung server gets, however short the timeouts are.
const LEAST_CALL_TIME: Duration = Duration::from_secs(1);

/// What this PoSt's reads have met at one server.
#[derive(Default)]
struct Server {
    /// The sectors that the server gave no answer for.
    hung: HashSet<u64>,
    unreachable_since: Option<Instant>,
    /// The result of `Storage::is_barrier`, which is asked once the server has been unreachable for the
    /// read timeout.
    is_barrier: Arc<OnceLock<bool>>,
}

/// One sector's read, over all its tries.
struct Search {
    sector: u64,
    depth: Depth,
    /// The locations that are not tried again.
    spent: Vec<(Location, Miss)>,
    /// When the index or a token began to fail.
    outage_since: Option<Instant>,
}

/// Why a try gave no vanilla proof.
enum Setback {
    Passing(Error),
    Final(Unread),
}

type Answer = (Location, Result<Vec<u8>, Miss>);

pub struct Reading {
    pub call: PostCall,
    worker: Arc<Worker>,
    /// Cancelled once the miner no longer waits for the answer.
    abandoned: CancellationToken,
    /// The servers that the reads have met, by their URLs.
    servers: Mutex<HashMap<String, Server>>,
    /// The causes of waits that have been logged.
    logged: Mutex<HashSet<String>>,
}

impl Search {
    /// The sector's error, which says why each of its copies failed.
    fn fault(&self) -> Error {
        let causes: Vec<_> =
            self.spent.iter().map(|(location, miss)| format!("at {location}, {miss}")).collect();
        match causes.is_empty() {
            true => anyhow!("the miner's index has no copy of it"),
            false => anyhow!(causes.join("; ")),
        }
    }

    /// Whether another URL of the same storage has answered.
    fn has_heard_from(&self, storage_id: &str) -> bool {
        (self.spent.iter())
            .any(|(other, miss)| other.storage_id == storage_id && matches!(miss, Miss::Bad(_)))
    }
}

impl Reading {
    pub fn new(worker: Arc<Worker>, call: PostCall, abandoned: CancellationToken) -> Arc<Self> {
        let (servers, logged) = Default::default();
        Arc::new(Self { call, worker, abandoned, servers, logged })
    }

    fn retry_timeout(&self) -> Duration {
        self.worker.settings.retry_timeout(self.call.kind())
    }

    fn read_timeout(&self) -> Duration {
        self.worker.settings.read_timeout(self.call.kind())
    }

    fn with_server<T>(&self, location: &Location, work: impl FnOnce(&mut Server) -> T) -> T {
        work(self.servers.lock().entry(location.url.clone()).or_default())
    }

    pub fn read(self: &Arc<Self>, sectors: &[u64], depth: Depth) -> Result<Outcomes> {
        let (reading, all) = (self.clone(), info_span!("read_sectors", sectors = sectors.len()));
        let read: Read = Arc::new(move |sector| {
            let _all = all.enter();
            let _own = debug_span!("read_sector", sector, storage = Empty).entered();
            let start = Instant::now();
            let outcome = reading.read_sector(sector, depth);
            reading.worker.metrics.time_read(reading.call.kind(), start.elapsed());
            outcome
        });
        let (places, retry_timeout) = (self.worker.settings.parallel_reads, self.retry_timeout());
        read_all(sectors, &read, Limits { places, hangs: Hangs::TimeOut, retry_timeout })
    }

    fn read_sector(self: &Arc<Self>, sector: u64, depth: Depth) -> Result<Vec<u8>, Unread> {
        let mut search = Search { sector, depth, spent: Vec::new(), outage_since: None };
        for pause in pauses().build().take_while(|_| !self.abandoned.is_cancelled()) {
            match self.try_copies(&mut search) {
                Ok(proof) => return Ok(proof),
                Err(Setback::Final(unread)) => return Err(unread),
                Err(Setback::Passing(cause)) => {
                    let cause = format!("{cause:#}");
                    if self.logged.lock().insert(cause.clone()) {
                        warn!(cause, "waiting to read sectors");
                    }
                }
            }
            thread::sleep(pause);
        }
        Err(Unread::Outage(anyhow!("the miner no longer waits for the answer")))
    }

    /// Asks the index, and then each location that is not spent.
    fn try_copies(self: &Arc<Self>, search: &mut Search) -> Result<Vec<u8>, Setback> {
        let (sector, began) = (&self.call.sectors[&search.sector], Instant::now());
        let (id, limit) = (self.call.sector_id(search.sector), self.retry_timeout());
        let found = self.worker.miner.find(id, sector.challenge.update, limit.max(LEAST_CALL_TIME));
        let mut locations = found.map_err(|error| {
            self.outage(search, began, Error::from(error).context("cannot ask the miner's index"))
        })?;
        locations.retain(|location| search.spent.iter().all(|(spent, _)| spent != location));
        locations.sort_by_cached_key(|location| {
            self.with_server(location, |at| (at.hung.len(), at.unreachable_since.is_some()))
        });

        let mut unsettled = Vec::new();
        for (location, answer) in self.answers(search.sector, locations) {
            let checked =
                answer.and_then(|proof| match sector.expected.check(&proof, search.depth) {
                    Ok(()) => Ok(proof),
                    Err(why) => Err(Miss::Bad(format!("its vanilla proof {why}"))),
                });
            match checked {
                Ok(proof) => {
                    Span::current().record("storage", location.to_string());
                    return Ok(proof);
                }
                Err(miss @ (Miss::Bad(_) | Miss::Hung(_))) => search.spent.push((location, miss)),
                Err(miss) => unsettled.push((location, miss)),
            }
        }
        if !unsettled.iter().any(|(_, miss)| matches!(miss, Miss::Refused)) {
            search.outage_since = None;
        }
        let setbacks = unsettled.into_iter().filter_map(|(at, miss)| self.judge(search, at, miss));
        // A location that may yet answer takes precedence over one whose failure is final.
        let setback = setbacks.min_by_key(|setback| matches!(setback, Setback::Final(_)));
        Err(setback.unwrap_or_else(|| Setback::Final(Unread::Faulty(search.fault()))))
    }

    /// Asks each location for a sector's vanilla proof. A WinningPoSt asks all at once, since it has no
    /// time to wait for one copy before it asks the next.
    fn answers(
        self: &Arc<Self>,
        sector: u64,
        locations: Vec<Location>,
    ) -> Box<dyn Iterator<Item = Answer> + '_> {
        if self.call.kind() == Kind::WindowPost || locations.len() == 1 {
            return Box::new(locations.into_iter().map(move |location| self.ask(sector, location)));
        }
        let (tell, answers) = mpsc::channel();
        for location in locations {
            let (reading, tell) = (self.clone(), tell.clone());
            spawn("copy", move || drop(tell.send(reading.ask(sector, location))));
        }
        Box::new(answers.into_iter())
    }

    fn ask(&self, sector: u64, location: Location) -> Answer {
        let PostCall { miner_id, proof_type, sectors, .. } = &self.call;
        let request = json!({
            "Miner": miner_id, "Sector": sectors[&sector].challenge, "ProofType": proof_type.number(),
        });
        let is_hung = self.with_server(&location, |Server { hung, .. }| {
            hung.contains(&sector) || hung.len() >= HUNG_SERVER_SECTORS
        });
        let limit = self.read_timeout() / if is_hung { HUNG_DIVISOR } else { 1 };
        let limit = limit.max(LEAST_CALL_TIME);
        let (Worker { storage, miner, .. }, began) = (&*self.worker, Instant::now());
        let answer = storage.vanilla_proof(miner, &location, &request.to_string(), limit);
        self.with_server(&location, |server| match answer {
            Err(Miss::Hung(_)) => _ = server.hung.insert(sector),
            Err(Miss::Unreachable(_)) => _ = server.unreachable_since.get_or_insert(began),
            _ => server.unreachable_since = None,
        });
        (location, answer)
    }

    /// Decides what follows from a miss that says nothing of the copy itself. `None` if the location is
    /// now spent.
    fn judge(&self, search: &mut Search, location: Location, miss: Miss) -> Option<Setback> {
        let Worker { storage, miner, .. } = &*self.worker;
        let cause = anyhow!("at {location}, {miss}");
        let setback = match miss {
            Miss::Shortage(_) => Setback::Final(Unread::Shortage(cause)),
            Miss::Refused => self.outage(search, Instant::now(), cause),
            _ => {
                let (since, is_barrier) =
                    self.with_server(&location, |at| (at.unreachable_since, at.is_barrier.clone()));
                if since.is_none_or(|since| since.elapsed() < self.read_timeout()) {
                    return Some(Setback::Passing(cause));
                }
                if search.has_heard_from(&location.storage_id)
                    || !is_barrier.get_or_init(|| storage.is_barrier(miner, &location))
                {
                    search.spent.push((location, miss));
                    return None;
                }
                let context = "the miner can reach storage that the worker cannot";
                Setback::Final(Unread::Outage(cause.context(context)))
            }
        };
        if matches!(setback, Setback::Final(Unread::Outage(_))) {
            storage.note_barrier(location);
        }
        Some(setback)
    }

    /// Treats trouble of the index or a token as passing, until it has lasted for the retry timeout.
    fn outage(&self, search: &mut Search, began: Instant, cause: Error) -> Setback {
        match search.outage_since.get_or_insert(began).elapsed() < self.retry_timeout() {
            true => Setback::Passing(cause),
            false => Setback::Final(Unread::Outage(cause)),
        }
    }
}
