//! How a key spends the memory that it is given.
//!
//! With room for everything, every point is resident and a quotient takes three vectors. With less,
//! query H comes first, since every partition reads it while a batch shares one pass over A, B and
//! L. To make room for H, the quotient is made in one vector and a part of another (`lean.rs`).

use serde::{Deserialize, Serialize};

use crate::{
    backend::{Demand, LEAST_SCRATCH_BYTES, MAX_BATCH, twiddle_bytes},
    r1cs::{Mask, Witness},
};

/// The most that a batch of several witnesses takes.
const BATCH_BYTES: u64 = 1 << 30;
const POINT_BYTES: u64 = 96;
/// The parts in which a side lane is divided.
const SIDE_SHARES: u64 = 16;

/// How many witnesses of this size share a pass over the key.
pub fn batch_limit(witness_bytes: u64) -> usize {
    ((BATCH_BYTES / witness_bytes) as usize).clamp(1, MAX_BATCH)
}

/// What decides the memory that a circuit's proofs take. It is known without the key.
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub struct Need {
    /// The larger of the domain and the number of variables, as a power of two.
    pub size: usize,
    /// Of one witness on a prover.
    pub witness_bytes: u64,
    /// Of one witness's file, in the host's memory.
    pub stored_bytes: u64,
    /// The most witnesses in a batch.
    pub batch: usize,
    /// The most that the circuit's matrices take, with any baseline.
    pub matrix_bytes: u64,
}

/// The bytes of a key's points: query H, and the queries A, B and L.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PointBytes {
    pub h: u64,
    pub sums: u64,
}

#[derive(Clone, Copy, Debug)]
pub struct LaneLayout {
    pub demand: Demand,
    /// How many whole witnesses it keeps. With none, it loads slices as it reads them.
    pub slots: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub main: LaneLayout,
    /// For the sums over booleans, so that their points cross the bus while the main lane makes quotients.
    pub side: Option<LaneLayout>,
    /// Into how many parts a lean quotient cuts its second vector. `None` is three whole vectors.
    pub parts: Option<usize>,
    pub resident: PointBytes,
}

impl LaneLayout {
    /// For the sums over wide variables, in this lane's working memory.
    pub fn inner(self) -> Self {
        let eighth = (self.demand.work_bytes - LEAST_SCRATCH_BYTES) / 8 / 1024 * 1024;
        let demand = Demand {
            twiddle_bytes: 0,
            work_bytes: 4 * eighth + LEAST_SCRATCH_BYTES,
            witness_bytes: 2 * eighth,
            piece_bytes: eighth,
        };
        Self { demand, slots: 0 }
    }
}

impl PointBytes {
    pub fn total(self) -> u64 {
        self.h + self.sums
    }
}

impl Need {
    /// `bytes` for each element of the domain.
    fn each(self, bytes: u64) -> u64 {
        bytes * self.size as u64
    }

    /// A word of a mask has up to 64 points, in G2 at most.
    fn least_piece(self) -> u64 {
        (self.each(1) / 2).max(64 * 2 * POINT_BYTES)
    }

    fn main_lane(self, parts: Option<usize>, slots: usize) -> LaneLayout {
        // A sealing circuit's rows are kept as bytes, except in the least memory.
        let is_narrow = self.batch > 1 && parts.is_none_or(|parts| parts <= 2);
        let work_bytes = match parts {
            None => self.each(96) + LEAST_SCRATCH_BYTES,
            Some(parts) => {
                let rows = if is_narrow { self.each(3) } else { 0 };
                self.each(32) + (self.each(32) / parts as u64).max(LEAST_SCRATCH_BYTES) + rows
            }
        };
        let witness_bytes = match slots {
            0 => self.witness_bytes / 16,
            _ => slots as u64 * (self.witness_bytes + Witness::PADDING_BYTES),
        };
        // A lean quotient never leaves the domain. Narrow rows go one level deeper there.
        let twiddle_bytes = twiddle_bytes(self.size) >> u32::from(parts.is_some() && !is_narrow);
        let demand = Demand { twiddle_bytes, work_bytes, witness_bytes, piece_bytes: 0 };
        LaneLayout { demand, slots }
    }

    /// `extra` bytes larger than the least.
    fn side_lane(self, extra: u64) -> LaneLayout {
        let share = ((self.each(3) / 2).max(192 << 10) + extra) / SIDE_SHARES;
        let demand = Demand {
            twiddle_bytes: 0,
            work_bytes: 3 * share + LEAST_SCRATCH_BYTES,
            witness_bytes: share,
            piece_bytes: 6 * share,
        };
        LaneLayout { demand, slots: 0 }
    }

    /// Working memory in which an MSM takes its largest passes.
    fn ample_work(self) -> u64 {
        self.each(160).max(self.each(2048).min(3 << 30)) + LEAST_SCRATCH_BYTES
    }

    /// The ways to prove with streamed points, from the fastest: the parts, the main lane's slots,
    /// and the memory for points below which the next way is better.
    fn ways(self, h_bytes: u64) -> Vec<(Option<usize>, usize, u64)> {
        let (fair, least) = (self.each(8).max(2 * self.least_piece()), 2 * self.least_piece());
        if self.batch > 1 {
            let most_of_h = (h_bytes / 10 * 9).max(least);
            return vec![
                (None, 2, h_bytes),
                (Some(1), 2, most_of_h),
                (Some(2), 2, fair),
                (Some(4), 2, least),
            ];
        }
        // A witness in slices is uploaded again for each pass over the rows.
        let sliced = usize::from(self.witness_bytes <= BATCH_BYTES / 2);
        let whole = [(None, 1, 2 * fair), (Some(1), 1, fair), (Some(2), 1, fair)];
        [&whole[..], &[(Some(2), sliced, fair), (Some(4), sliced, least)]].concat()
    }

    /// What a key takes besides its lanes and its points.
    pub fn fixed_bytes(self) -> u64 {
        self.matrix_bytes + 4 * Mask::bytes(self.size)
    }

    /// The least room for a key's lanes and points.
    fn least_room(self) -> u64 {
        let (parts, slots, points) = *self.ways(0).last().expect("there is a way");
        let side = if self.batch > 1 { self.side_lane(0).demand.bytes() } else { 0 };
        self.main_lane(parts, slots).demand.bytes() + side + points
    }

    /// The least memory in which the circuit proves.
    pub fn least_bytes(self) -> u64 {
        self.fixed_bytes() + self.least_room()
    }

    /// More than any key of the circuit has use for: it has at most three points in G1 and one in G2
    /// for each element of the domain.
    pub fn most_bytes(self) -> u64 {
        let demand = self.main_lane(None, self.batch + 1).demand;
        let lane = Demand { work_bytes: self.ample_work(), ..demand }.bytes();
        self.fixed_bytes() + lane + self.each(5 * POINT_BYTES)
    }

    /// About how much of a key is not resident in `bytes`, if it proves in that at all.
    pub fn streamed_bytes(self, points: PointBytes, bytes: u64) -> Option<u64> {
        let layout = Layout::within(self, points, bytes.checked_sub(self.fixed_bytes())?)?;
        Some(points.total() - layout.resident.total())
    }
}

impl Layout {
    /// The fastest in `room` bytes, if the circuit proves in that.
    pub fn within(need: Need, points: PointBytes, room: u64) -> Option<Self> {
        let mut main = need.main_lane(None, need.batch + 1);
        if let Some(spare) = room.checked_sub(main.demand.bytes() + points.total()) {
            main.demand.work_bytes = need.ample_work().min(main.demand.work_bytes + spare);
            return Some(Self { main, side: None, parts: None, resident: points });
        }
        need.ways(points.h).into_iter().find_map(|(parts, slots, wanted)| {
            let side = (need.batch > 1).then(|| need.side_lane(0));
            let main = need.main_lane(parts, slots);
            let bare = Self { main, side, parts, resident: PointBytes::default() };
            let left = room.checked_sub(bare.bytes()).filter(|&left| left >= wanted)?;
            Some(match side {
                Some(_) => bare.caching_h(need, points, left),
                None => bare.streaming(need, points, left),
            })
        })
    }

    /// Gives `left` bytes to query H, and what H leaves of them to the sums.
    fn caching_h(mut self, need: Need, points: PointBytes, left: u64) -> Self {
        if let Some(spare) = left.checked_sub(points.h) {
            let extra = spare.min(need.each(13));
            self.side = Some(need.side_lane(extra / SIDE_SHARES * SIDE_SHARES));
            self.resident = PointBytes { h: points.h, sums: points.sums.min(spare - extra) };
            return self;
        }
        // The last two pieces of one partition serve the next, so the pieces cost no room. They are
        // as large as they can be while they are equal, because a larger MSM is a faster one.
        let (kept, missing) = (left / POINT_BYTES, (points.h - left).div_ceil(POINT_BYTES));
        let piece = missing.div_ceil(missing.div_ceil(kept / 2));
        let piece = piece.max(need.least_piece() / POINT_BYTES);
        self.main.demand.piece_bytes = piece * POINT_BYTES;
        self.resident.h = (kept - 2 * piece) * POINT_BYTES;
        self
    }

    /// Gives `left` bytes to two pieces, and then to resident points.
    fn streaming(mut self, need: Need, points: PointBytes, left: u64) -> Self {
        self.main.demand.piece_bytes = (left / 2).min(need.each(16).max(need.least_piece()));
        let left = left - 2 * self.main.demand.piece_bytes;
        let h = points.h.min(left);
        Self { resident: PointBytes { h, sums: points.sums.min(left - h) }, ..self }
    }

    pub fn bytes(&self) -> u64 {
        let side = self.side.map_or(0, |side| side.demand.bytes());
        self.main.demand.bytes() + side + self.resident.total()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;
    const POREP: Need = Need { size: 1 << 27, witness_bytes: 95_000_000, ..SMALL };
    const WINDOW: Need = Need { size: 1 << 27, witness_bytes: 4_050_000_000, batch: 1, ..SMALL };
    const SMALL: Need = Need {
        size: 1 << 12,
        witness_bytes: 100_000,
        stored_bytes: 0,
        batch: MAX_BATCH,
        matrix_bytes: 0,
    };

    fn points(need: Need) -> PointBytes {
        PointBytes { h: need.size as u64 / 33 * 32 * POINT_BYTES, sums: need.each(232) }
    }

    #[test]
    fn a_layout_exists_from_the_least_room_up_and_keeps_within_it() {
        for need in [POREP, WINDOW, SMALL, Need { batch: 1, ..SMALL }] {
            let (least, points) = (need.least_room(), points(need));
            assert!(Layout::within(need, points, least / 3).is_none());
            for room in (least..need.most_bytes()).step_by((need.most_bytes() / 997) as usize) {
                let layout = Layout::within(need, points, room).unwrap();
                assert!(layout.bytes() <= room, "{layout:?} in {room}");
                let streams = |lane: LaneLayout| lane.demand.piece_bytes >= 64 * 2 * POINT_BYTES;
                assert!(layout.resident.h == points.h || streams(layout.main));
                let inner = layout.main.inner();
                assert!(inner.demand.bytes() <= layout.main.demand.work_bytes && streams(inner));
                let sums_lane = layout.side.unwrap_or(layout.main);
                assert!(layout.resident.sums == points.sums || streams(sums_lane));
            }
            let ample = Layout::within(need, points, need.most_bytes()).unwrap();
            assert!(ample.resident == points && ample.parts.is_none() && ample.side.is_none());
        }
    }

    #[test]
    fn query_h_comes_before_a_third_vector_and_the_sums() {
        let within = |gib: u64| Layout::within(POREP, points(POREP), gib * GIB).unwrap();
        assert_eq!([27, 21, 14, 6].map(|gib| within(gib).parts), [None, Some(1), Some(2), Some(4)]);
        assert_eq!(within(21).resident, PointBytes { h: points(POREP).h, sums: 0 });
    }

    #[test]
    fn a_dense_witness_is_sliced_only_when_it_must_be() {
        let slots =
            |gib: u64| Layout::within(WINDOW, points(WINDOW), gib * GIB).unwrap().main.slots;
        assert_eq!([70, 14, 8].map(slots), [2, 1, 0]);
    }
}
