//! Reads a PoSt's sectors side by side, so that one which hangs holds up no other.
//!
//! Each read has threads of its own, and one of a number of places. A read that is slow gives up its
//! place to the next sector, and goes on.

use std::{
    collections::{BTreeMap, HashMap},
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result, anyhow};
use backon::BlockingRetryable;
use rayon::ThreadPoolBuilder;
use rustix::io::Errno;

use super::retries::{Complaint, pauses};

/// When no read has ended for this long, those under way give up their places.
const STALL_TIME: Duration = Duration::from_secs(1);
/// A read gives up its place after this long, however the others fare.
const PLACE_TIME: Duration = Duration::from_secs(10);
/// With [`Hangs::TimeOut`], how many reads may be under way for each place.
const READS_PER_PLACE: usize = 4;
/// The error numbers that say what a process lacks, and nothing about the file that it was reading. A
/// lack of memory is a shortage too, but does not always have a number.
const SHORTAGES: [Errno; 5] =
    [Errno::MFILE, Errno::NFILE, Errno::NOBUFS, Errno::AGAIN, Errno::INTR];

/// Why a sector gave no vanilla proof.
pub enum Unread {
    /// The sector's files are missing, damaged or hung.
    Faulty(Error),
    /// A process lacked open files, memory or threads.
    Shortage(Error),
    /// Trouble that says nothing about the sector, and that the read has waited out in vain.
    Outage(Error),
}

/// Reads the vanilla proof of the sector of this number.
pub type Read = Arc<dyn Fn(u64) -> Result<Vec<u8>, Unread> + Send + Sync>;
/// By sector number: the vanilla proof, or why the sector is faulty.
pub type Outcomes = BTreeMap<u64, Result<Vec<u8>>>;

/// What becomes of a read whose storage gives no answer.
#[derive(Clone, Copy)]
pub enum Hangs {
    /// For upstream's reads of files, which cannot be interrupted. Once no read has ended for this
    /// long, the unfinished sectors count as faulty, and their threads are left behind. Storage that is
    /// only slow keeps ending some reads.
    AreLeftAfter(Duration),
    /// For requests to a server. Each ends by itself, so the number under way can be bounded.
    TimeOut,
}

#[derive(Clone, Copy)]
pub struct Limits {
    /// How many sectors are read at once while storage answers.
    pub places: usize,
    pub hangs: Hangs,
    /// How long a shortage is waited out.
    pub retry_timeout: Duration,
}

/// The default for `--read-timeout`, which follows `--retry-timeout` within bounds.
pub fn default_read_timeout(retry_timeout: Duration) -> Duration {
    retry_timeout.clamp(Duration::from_secs(10), Duration::from_mins(2))
}

/// Whether this process lacked open files, memory or threads.
pub fn is_shortage(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::OutOfMemory
        || Errno::from_io_error(error).is_some_and(|number| SHORTAGES.contains(&number))
}

/// Reads every sector. Those that meet a shortage are read again, fewer at a time. Fails for a shortage
/// that lasts, or at the first outage.
pub fn read_all(sectors: &[u64], read: &Read, mut limits: Limits) -> Result<Outcomes> {
    let (mut outcomes, mut unread) = (Outcomes::new(), sectors.to_vec());
    let retry_timeout = limits.retry_timeout;
    // The outer error is a shortage.
    let round = || {
        let shortage = match read_once(&unread, read, limits, &mut outcomes) {
            Ok(shortage) => shortage,
            Err(outage) => return Ok(Err(outage)),
        };
        unread.retain(|sector| !outcomes.contains_key(sector));
        limits.places = limits.places.div_ceil(2);
        shortage.map_or(Ok(Ok(())), Err)
    };
    let (mut complaint, mut first_shortage) = (Complaint::default(), None);
    round
        .retry(pauses())
        .when(|_| first_shortage.get_or_insert_with(Instant::now).elapsed() < retry_timeout)
        .notify(|cause: &Error, _| complaint.raise("reading sectors again", cause.root_cause()))
        .call()
        .map_err(|cause| cause.context("a shortage keeps the sectors from being read"))??;
    Ok(outcomes)
}

/// The number of threads that rayon would use, found without starting its global pool, which panics if
/// there are no threads to be had.
pub fn cores() -> usize {
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let found = || thread::available_parallelism().map_or(1, usize::from);
    asked.filter(|&count| count > 0).unwrap_or_else(found)
}

/// Reads each sector once and adds it to `outcomes`, but for those that meet a shortage. Returns the
/// last shortage, or fails at the first outage.
fn read_once(
    sectors: &[u64],
    read: &Read,
    Limits { places, hangs, .. }: Limits,
    outcomes: &mut Outcomes,
) -> Result<Option<Error>> {
    let (most, patience) = match hangs {
        Hangs::AreLeftAfter(time) => (usize::MAX, time),
        Hangs::TimeOut => (READS_PER_PLACE * places, Duration::MAX),
    };
    let threads = (cores().min(places) / sectors.len().max(1)).max(1);
    let (tell, ended) = mpsc::channel();
    let start = |sector: u64| {
        let (read, own_tell) = (read.clone(), tell.clone());
        // Libraries panic when they cannot start a thread.
        let panicked = |_| Err(Unread::Shortage(anyhow!("a read has panicked")));
        let work = move || catch_unwind(AssertUnwindSafe(|| read(sector))).unwrap_or_else(panicked);
        let report = move || drop(own_tell.send((sector, work())));
        let started = match hangs {
            // Upstream spreads a sector's challenges over the current pool, which a lone sector gains
            // from. A pool's threads outlive it until its work has ended.
            Hangs::AreLeftAfter(_) => {
                let pool = ThreadPoolBuilder::new().num_threads(threads).build();
                pool.map(|pool| pool.spawn(report)).map_err(Error::from)
            }
            Hangs::TimeOut => thread::Builder::new().spawn(report).map(drop).map_err(Error::from),
        };
        if let Err(error) = started {
            drop(tell.send((sector, Err(Unread::Shortage(error)))));
        }
    };
    // `under_way` has when each read began, for as long as it holds a place.
    let mut under_way = HashMap::<u64, Option<Instant>>::new();
    let (mut waiting, mut shortage) = (sectors.iter().copied(), None);
    while waiting.len() + under_way.len() > 0 {
        let is_placed = |began: &&Instant| began.elapsed() < PLACE_TIME;
        let placed = under_way.values().flatten().filter(is_placed).count();
        for sector in waiting.by_ref().take((places - placed).min(most - under_way.len())) {
            under_way.insert(sector, Some(Instant::now()));
            start(sector);
        }
        let have_all_begun = waiting.len() == 0;
        match ended.recv_timeout(if have_all_begun { patience } else { STALL_TIME }) {
            Ok((sector, outcome)) => {
                under_way.remove(&sector);
                match outcome {
                    Ok(proof) => drop(outcomes.insert(sector, Ok(proof))),
                    Err(Unread::Faulty(cause)) => drop(outcomes.insert(sector, Err(cause))),
                    Err(Unread::Shortage(cause)) => shortage = Some(cause),
                    Err(Unread::Outage(cause)) => return Err(cause),
                }
            }
            Err(_) if have_all_begun => break,
            Err(_) => under_way.values_mut().for_each(|began| *began = None),
        }
    }
    let hung = |sector| (sector, Err(anyhow!("its files gave no answer in {patience:?}")));
    outcomes.extend(under_way.into_keys().map(hung));
    Ok(shortage)
}
