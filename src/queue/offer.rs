//! Which jobs a replica of a fleet takes, and which it leaves to the others.

use std::time::Duration;

use super::store::{Room, Want};

/// A new job is left to better replicas for a step by one whose provers are all busy, and for two by
/// one that would have to load its key.
pub const STEP: Duration = Duration::from_millis(100);
/// An overdue job is worth a change of keys once it has waited this long.
const STARVED: Duration = Duration::from_mins(10);

/// A key that a replica has.
pub struct OfferedKey {
    pub name: String,
    pub loaded: bool,
    /// The host memory that a job for it could have now.
    pub host_bytes: u64,
}

/// What a replica can do now.
pub struct Offer {
    /// How many provers are in service.
    pub provers: usize,
    pub keys: Vec<OfferedKey>,
}

impl Offer {
    /// A replica holds a job for each prover and one to prepare, not counting those of less urgency.
    /// `held` has the stored urgencies of its jobs.
    pub(super) fn room(self, mut held: Vec<i16>, overdue_before: Option<i64>) -> Room {
        let Self { provers, keys } = self;
        held.sort_by(|a, b| b.cmp(a));
        let busy = u32::from(held.len() >= provers);
        let want = |OfferedKey { name, loaded, host_bytes }: OfferedKey| {
            let cold = if overdue_before.is_some() { STARVED } else { 2 * STEP };
            let patience = busy * STEP + u32::from(!loaded) * cold;
            Want { key: name, loaded, host_bytes, patience }
        };
        let outranked = held.get(provers).filter(|_| overdue_before.is_none());
        Room {
            wants: keys.into_iter().filter(|_| provers > 0).map(want).collect(),
            least_urgency: outranked.map_or(0, |urgency| urgency + 1),
            except: Vec::new(),
            overdue_before,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn room_of(provers: usize, held: &[i16], overdue: bool) -> (i16, Vec<Duration>) {
        let keys =
            [true, false].map(|loaded| OfferedKey { name: String::new(), loaded, host_bytes: 0 });
        let room = Offer { provers, keys: keys.into() }.room(held.into(), overdue.then_some(1));
        (room.least_urgency, room.wants.iter().map(|want| want.patience).collect())
    }

    #[test]
    fn a_full_replica_takes_only_what_overtakes() {
        for (held, least) in [(&[1, 1][..], 0), (&[1, 1, 1], 2), (&[0, 2, 1, 4, 2], 3)] {
            assert_eq!(room_of(2, held, false).0, least);
        }
        assert_eq!(room_of(2, &[3, 3, 3], true).0, 0);
        assert!(room_of(0, &[], false).1.is_empty());
    }

    #[test]
    fn a_loaded_key_counts_for_more_than_an_idle_prover() {
        assert_eq!(room_of(1, &[], false).1, [Duration::ZERO, 2 * STEP]);
        assert_eq!(room_of(1, &[0], false).1, [STEP, 3 * STEP]);
        assert_eq!(room_of(1, &[], true).1, [Duration::ZERO, STARVED]);
    }
}
