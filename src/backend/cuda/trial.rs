//! Times both ways to add a pass's points, on inputs that the card makes up.
//!
//! Every size goes by the card's multiprocessors, so all cards run chains of one length, and a small
//! card gives little memory. Those chains are shorter than a full pass's, and so a little slower. On an
//! H200 they take 0.78 of `Xyzz`'s time in G1. In a PoRep's MSM over H they take 0.71 with 16 GiB to
//! work in, and 0.80 with 4 GiB.

use std::time::Duration;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;

use super::{
    Cuda,
    abi::{ENTRY_BYTES, Points, TRIAL_BUCKET_ENTRIES},
    chains::Chaining,
    sort::{Pass, Sorted},
    stream::{Grid, launch},
};
use crate::backend::{Curve, Demand, DeviceBackend, LaneBackend};

/// For each multiprocessor. The points are over four times any card's L2 cache.
const POINT_BYTES: usize = 3 << 20;
const G1_ENTRIES: usize = 1 << 17;
const SCRATCH_BYTES: usize = 4 << 20;
/// With the entries and the buckets.
const WORK_BYTES: usize = POINT_BYTES + SCRATCH_BYTES + (3 << 19);

/// An idle card takes a while to raise its clocks.
const WARM_UP: Duration = Duration::from_millis(200);
const ROUNDS: usize = 3;
/// A method's times differ by less than this factor on a card that has no other work.
const STEADY: f64 = 1.1;

/// The shortest and the longest time of each method, in seconds.
pub struct Times {
    chains: [f64; 2],
    xyzz: [f64; 2],
}

impl Times {
    fn of(rounds: &[[Duration; 2]]) -> Self {
        let [chains, xyzz] = [0, 1].map(|method| {
            let times = rounds.iter().map(|round| round[method].as_secs_f64());
            [times.clone().fold(f64::INFINITY, f64::min), times.fold(0.0, f64::max)]
        });
        Self { chains, xyzz }
    }

    pub fn ratio(&self) -> f64 {
        self.chains[0] / self.xyzz[0]
    }

    /// The faster method, if it won every round or nothing disturbed the card.
    pub fn winner(&self) -> Result<Chaining> {
        let Self { chains, xyzz } = self;
        let is_clear = chains[1] < xyzz[0] || xyzz[1] < chains[0];
        if !is_clear && [chains, xyzz].iter().any(|[least, most]| *most > STEADY * least) {
            bail!("other work on the card disturbed the timing");
        }
        Ok(if self.ratio() < 1.0 { Chaining::WhenLarge } else { Chaining::Never })
    }
}

impl Cuda {
    /// A lane with the memory for [`Self::trial`].
    pub(super) fn trial_lane(&self) -> Result<Self> {
        let work_bytes = (WORK_BYTES * self.card.multiprocessors) as u64;
        ensure!(
            self.memory().allowance_for_another(work_bytes) >= work_bytes,
            "a timing needs {} of the card",
            ByteSize(work_bytes)
        );
        self.lane(Demand { work_bytes, ..Demand::default() })
    }

    fn timed(&self, work: impl FnOnce() -> Result<()>) -> Result<Duration> {
        let start = self.mark()?;
        work()?;
        let time = self.between(&start, &self.mark()?)?;
        ensure!(!time.is_zero(), "the driver measures no time");
        Ok(time)
    }

    pub(super) fn trial<C: Curve>(&self) -> Result<Times> {
        let multiprocessors = self.card.multiprocessors;
        let n = G1_ENTRIES / C::LANES * multiprocessors;
        let coordinates = self.work(POINT_BYTES * multiprocessors)?;
        let (entries, count) = (self.work(ENTRY_BYTES * n)?, self.work(4)?);
        let points = Points::at(coordinates.address());
        let sorted = Sorted { entries: entries.address(), count: count.address(), capacity: n };
        self.timed(|| {
            let [elements, choices] = [48, C::BYTES].map(|bytes| coordinates.bytes() / bytes);
            let [first, second] = [elements, n].map(|threads| Grid::of(threads, 256));
            let [elements, choices, n] = [elements, choices, n].map(|count| count as u32);
            let Sorted { entries, count, .. } = sorted;
            // SAFETY: the buffers hold that many elements and entries.
            unsafe {
                launch!(self.stream, "trial_coordinates", first, points.key, elements)?;
                launch!(self.stream, "trial_entries", second, entries, count, n, choices)
            }
        })?;

        let bits = (G1_ENTRIES / C::LANES / TRIAL_BUCKET_ENTRIES).ilog2();
        let pass = Pass {
            digits: 0,
            n,
            point_of: 0,
            windows: 1,
            rows: multiprocessors as u32,
            bits,
            totals_only: true,
            scratch_bytes: SCRATCH_BYTES * multiprocessors,
        };
        let round = || {
            let chains = self.timed(|| self.add_chains::<C>((sorted, points), &pass).map(drop))?;
            let xyzz = self.timed(|| self.accumulate::<C>((sorted, points), &pass).map(drop))?;
            anyhow::Ok([chains, xyzz])
        };
        let mut warmed = Duration::ZERO;
        while warmed < WARM_UP {
            warmed += round()?.iter().sum::<Duration>();
        }
        Ok(Times::of(&(0..ROUNDS).map(|_| round()).collect::<Result<Vec<_>>>()?))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_method_wins_by_every_round_or_on_a_steady_card() {
        let winner = |rounds: [[u64; 2]; 3]| {
            Times::of(&rounds.map(|round| round.map(Duration::from_millis))).winner().ok()
        };
        assert_eq!(winner([[70, 100], [95, 180], [71, 101]]), Some(Chaining::WhenLarge));
        assert_eq!(winner([[170, 100], [195, 160], [171, 101]]), Some(Chaining::Never));
        assert_eq!(winner([[101, 100], [99, 102], [103, 101]]), Some(Chaining::WhenLarge));
        assert_eq!(winner([[100, 100], [100, 100], [100, 100]]), Some(Chaining::Never));
        assert_eq!(winner([[70, 100], [140, 100], [70, 101]]), None);
    }
}
