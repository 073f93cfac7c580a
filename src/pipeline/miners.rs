//! Each miner's proofs and time on the provers, for the metrics.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::identity::Identity;
use crate::{
    filecoin::Kind,
    queue::{Job, JobStatus},
};

/// How many miners get metrics of their own. Each takes up to eight series in Prometheus, so later ones
/// are counted together.
const MOST_MINERS: usize = 200;
/// A sealing job adds its miner only while fewer than this many are listed. A proof market brings sealing
/// for any number of strangers, and the other places are kept for miners that make PoSts, which are the
/// provider's own.
const MOST_SEALING_MINERS: usize = 100;

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub proofs: u64,
    /// The provers' time on the jobs, including those that failed or were cancelled.
    pub prove_ms: u64,
}

#[derive(Default)]
struct Tallies {
    named: HashMap<u64, HashMap<Kind, Tally>>,
    /// The combined tallies of the miners beyond the limit, and of SnapDeals that name no miner.
    others: HashMap<Kind, Tally>,
}

#[derive(Default)]
pub struct MinerCounts(Mutex<Tallies>);

impl MinerCounts {
    /// Counts a job that has ended.
    pub fn count(&self, job: &Job) {
        let Tallies { named, others } = &mut *self.0.lock();
        let is_sealing = !job.kind.is_post();
        let has_room = named.len() < if is_sealing { MOST_SEALING_MINERS } else { MOST_MINERS };
        let kinds = match job.miner().filter(|miner| has_room || named.contains_key(miner)) {
            Some(miner) => named.entry(miner).or_default(),
            None => others,
        };
        let tally = kinds.entry(job.kind).or_default();
        tally.proofs += u64::from(job.status() == JobStatus::Succeeded);
        tally.prove_ms += job.timings.prove_ms;
    }

    /// The tallies that `identity` may see, each with its miner's ID address or `other`.
    pub fn seen_by(&self, identity: &Identity) -> Vec<(String, Kind, Tally)> {
        let Tallies { named, others } = &*self.0.lock();
        let all = named.iter().map(|(&miner, kinds)| (Some(miner), kinds)).chain([(None, others)]);
        let tallies =
            all.filter(|&(miner, _)| identity.covers(miner)).flat_map(|(miner, kinds)| {
                let label = miner.map_or("other".into(), |miner| format!("f0{miner}"));
                kinds.iter().map(move |(&kind, &tally)| (label.clone(), kind, tally))
            });
        tallies.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{filecoin::Priority, queue::JobState};

    #[test]
    fn a_crowd_of_sealing_miners_is_bounded_and_leaves_room_for_posts() {
        let counts = MinerCounts::default();
        let end = |kind: Kind, miner_id: u64, state: JobState| {
            let mut job = Job { miner_id, state, ..Job::blank(kind, Priority::Normal, 1) };
            job.timings.prove_ms = 10;
            counts.count(&job);
        };
        (1..=1000).for_each(|miner| end(Kind::Porep, miner, JobState::Succeeded(Vec::new())));
        end(Kind::WindowPost, 5000, JobState::Succeeded(Vec::new()));
        end(Kind::Porep, 5000, JobState::Cancelled);

        let all = counts.seen_by(&Identity::UNNAMED);
        let of = |miner: &str, kind: Kind| {
            let (.., tally) = all.iter().find(|row| (&*row.0, row.1) == (miner, kind)).unwrap();
            (tally.proofs, tally.prove_ms)
        };
        assert_eq!(all.len(), MOST_SEALING_MINERS + 3);
        assert_eq!(of("other", Kind::Porep), (900, 9000));
        assert_eq!([of("f05000", Kind::WindowPost), of("f05000", Kind::Porep)], [(1, 10), (0, 10)]);

        let limited = Identity { miners: Some(vec![7]), ..Identity::UNNAMED };
        let seen: Vec<_> = counts.seen_by(&limited).into_iter().map(|row| row.0).collect();
        assert_eq!(seen, ["f07"]);
    }
}
