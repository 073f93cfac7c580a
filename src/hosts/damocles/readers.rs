//! Reads a task's sectors side by side, so that one which hangs holds up no other.
//!
//! A read cannot be interrupted, so each has threads of its own, which are left behind if it hangs.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Error, Result, anyhow};
use backon::BlockingRetryable;
use rayon::ThreadPoolBuilder;

use super::replica::Unread;
use crate::hosts::retries::{Complaint, pauses};

/// How many sectors are read at once, at least. Lotus reads as many.
const LEAST_PLACES: usize = 32;
/// When no read has ended for this long, those under way give up their places.
const STALL_TIME: Duration = Duration::from_secs(1);
/// A read gives up its place after this long, however the others fare.
const PLACE_TIME: Duration = Duration::from_secs(10);

/// A sector's vanilla proof, or why it has none.
pub type Outcome = Result<Vec<u8>, Unread>;
/// Reads the sector of this number.
pub type Read = Arc<dyn Fn(u64) -> Outcome + Send + Sync>;

#[derive(Clone, Copy)]
pub struct Limits {
    /// The unfinished reads have hung once no read has ended for this long. Storage that is only slow
    /// keeps ending some.
    pub read_timeout: Duration,
    /// How long a shortage is waited out.
    pub retry_timeout: Duration,
}

/// Each sector's outcome, none of which is a shortage. The sectors that meet one are read again, fewer
/// at a time, and a shortage that lasts is the error.
pub fn read_all(sectors: &[u64], read: &Read, limits: Limits) -> Result<BTreeMap<u64, Outcome>> {
    let (mut outcomes, mut unread) = (BTreeMap::new(), sectors.to_vec());
    let (mut places, start) = (LEAST_PLACES.max(cores()), Instant::now());
    let round = || {
        let mut shortage = Ok(());
        for (sector, outcome) in read_once(&unread, read, places, limits.read_timeout) {
            match outcome {
                Err(Unread::Shortage(cause)) => shortage = Err(cause),
                outcome => drop(outcomes.insert(sector, outcome)),
            }
        }
        unread.retain(|sector| !outcomes.contains_key(sector));
        places = places.div_ceil(2);
        shortage
    };
    let mut complaint = Complaint::default();
    round
        .retry(pauses())
        .when(|_| start.elapsed() < limits.retry_timeout)
        .notify(|cause: &Error, _| complaint.raise("reading sectors again", cause.root_cause()))
        .call()
        .map_err(|cause| cause.context("the processor lacks the means to read the sectors"))?;
    Ok(outcomes)
}

/// rayon's count, without starting its global pool, which panics if there are no threads to be had.
fn cores() -> usize {
    let asked = std::env::var("RAYON_NUM_THREADS").ok().and_then(|count| count.parse().ok());
    let found = || std::thread::available_parallelism().map_or(1, usize::from);
    asked.filter(|&count| count > 0).unwrap_or_else(found)
}

fn read_once(
    sectors: &[u64],
    read: &Read,
    places: usize,
    read_timeout: Duration,
) -> BTreeMap<u64, Outcome> {
    // Upstream spreads a sector's challenges over the current pool, which a lone sector gains from.
    let threads = (cores().min(places) / sectors.len()).max(1);
    let (tell, ended) = mpsc::channel();
    let start = |sector: u64| {
        let (read, tell) = (read.clone(), tell.clone());
        // A pool's threads outlive it until its work has ended. Without a handler, a panic in one
        // would end the process.
        match ThreadPoolBuilder::new().num_threads(threads).panic_handler(drop).build() {
            Ok(pool) => pool.spawn(move || drop(tell.send((sector, read(sector))))),
            Err(error) => drop(tell.send((sector, Err(Unread::Shortage(error.into()))))),
        }
    };
    // `placed` has the reads that hold a place, and when each began.
    let (mut outcomes, mut placed) = (BTreeMap::new(), HashMap::<u64, Instant>::new());
    let mut waiting = sectors.iter().copied();
    while outcomes.len() < sectors.len() {
        placed.retain(|_, began| began.elapsed() < PLACE_TIME);
        for sector in waiting.by_ref().take(places - placed.len()) {
            placed.insert(sector, Instant::now());
            start(sector);
        }
        let have_all_begun = waiting.len() == 0;
        match ended.recv_timeout(if have_all_begun { read_timeout } else { STALL_TIME }) {
            Ok((sector, outcome)) => {
                placed.remove(&sector);
                outcomes.insert(sector, outcome);
            }
            Err(_) if have_all_begun => break,
            Err(_) => placed.clear(),
        }
    }
    for &sector in sectors {
        let hung = || Err(Unread::Faulty(anyhow!("its files gave no answer in {read_timeout:?}")));
        outcomes.entry(sector).or_insert_with(hung);
    }
    outcomes
}
