//! Which jobs a replica takes, and which it leaves in the queue.

use std::time::Duration;

use super::{
    class::Class,
    store::{Room, WantedJobs},
};
use crate::filecoin::Kind;

/// The unit of delay in claiming. A replica leaves a new job to better placed ones for one step if its
/// provers are all busy, and for two if it would have to load the job's key.
pub const STEP: Duration = Duration::from_millis(100);
/// A replica whose provers have all had a fault since their last verified proof leaves a new job to the
/// others for this long.
const DOUBT: Duration = Duration::from_secs(1);
/// An overdue job is worth a change of keys once it has waited this long.
const STARVED: Duration = Duration::from_mins(10);

/// A key that a replica can prove with.
pub struct OfferedKey {
    pub name: String,
    pub kind: Kind,
    pub loaded: bool,
    /// The host memory that a job for this key could have now.
    pub host_bytes: u64,
}

/// What a replica can do now.
pub struct Offer {
    /// How many provers the replica has. `ready` counts those in the ready state.
    pub provers: usize,
    pub ready: usize,
    /// Whether every available prover has had a fault since its last verified proof.
    pub is_in_doubt: bool,
    pub keys: Vec<OfferedKey>,
}

/// Who else could take the jobs that a replica chooses from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rivals {
    None,
    OtherReplicas,
}

impl Offer {
    /// Which jobs the replica would claim now. Of each class, a fleet's replica holds a job for each ready
    /// prover and one to prepare, not counting less urgent jobs. With no rival it counts all its provers,
    /// holds one more job, which is being verified, and has no better replica to wait for. `held` has the
    /// classes and stored urgencies of its jobs.
    pub(super) fn room(
        self,
        held: &[(Class, i16)],
        rivals: Rivals,
        overdue_before: Option<i64>,
    ) -> Room {
        let Self { provers, ready, is_in_doubt, keys } = self;
        let most_held = if rivals == Rivals::None { provers + 2 } else { ready + 1 };
        let want = |OfferedKey { name, kind, loaded, host_bytes }: OfferedKey| {
            let peers = held.iter().filter(|&&(class, _)| class == kind.into());
            let mut urgencies: Vec<i16> = peers.map(|&(_, urgency)| urgency).collect();
            urgencies.sort_by(|a, b| b.cmp(a));
            let outranked = urgencies.get(most_held - 1).filter(|_| overdue_before.is_none());
            let least_urgency = outranked.map_or(0, |urgency| urgency + 1);
            let cold = if overdue_before.is_some() { STARVED } else { 2 * STEP };
            let patience = u32::from(held.len() >= ready) * STEP
                + u32::from(!loaded) * cold
                + u32::from(is_in_doubt) * DOUBT;
            let patience = if rivals == Rivals::None { Duration::ZERO } else { patience };
            WantedJobs { key: name, kind, loaded, host_bytes, least_urgency, patience }
        };
        let wants = keys.into_iter().filter(|_| rivals == Rivals::None || ready > 0).map(want);
        Room { wants: wants.collect(), except: Vec::new(), overdue_before }
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, Rivals::OtherReplicas, *};

    /// The jobs that a replica wants for a loaded PoRep key and an unloaded WindowPoSt key.
    fn wants(
        ready: usize,
        held: &[(Class, i16)],
        rivals: Rivals,
        overdue: bool,
    ) -> Vec<WantedJobs> {
        let keys = [(Kind::Porep, true), (Kind::WindowPost, false)]
            .map(|(kind, loaded)| OfferedKey { name: String::new(), kind, loaded, host_bytes: 0 });
        Offer { provers: 2, ready, is_in_doubt: false, keys: keys.into() }
            .room(held, rivals, overdue.then_some(1))
            .wants
    }

    fn least_urgencies(sealing: &[i16], rivals: Rivals, overdue: bool) -> Vec<i16> {
        let held: Vec<_> = sealing.iter().map(|&urgency| (Sealing, urgency)).collect();
        wants(2, &held, rivals, overdue).iter().map(|want| want.least_urgency).collect()
    }

    #[test]
    fn a_full_replica_takes_only_what_overtakes_or_is_of_another_class() {
        for (held, least) in [(&[1, 1][..], 0), (&[1, 1, 1], 2), (&[0, 2, 1, 4, 2], 3)] {
            assert_eq!(least_urgencies(held, OtherReplicas, false), [least, 0]);
        }
        assert_eq!(least_urgencies(&[3, 3, 3], OtherReplicas, true), [0, 0]);
        assert!(wants(0, &[], OtherReplicas, false).is_empty());
    }

    #[test]
    fn with_no_rival_it_holds_one_more_and_waits_for_nothing() {
        assert_eq!(least_urgencies(&[1; 3], Rivals::None, false), [0, 0]);
        assert_eq!(least_urgencies(&[1; 4], Rivals::None, false), [2, 0]);
        let wants = wants(0, &[(Sealing, 1)], Rivals::None, true);
        assert_eq!(wants.iter().map(|want| want.patience).collect::<Vec<_>>(), [Duration::ZERO; 2]);
    }

    #[test]
    fn a_replica_in_doubt_lets_the_others_go_first() {
        let key = OfferedKey {
            name: String::new(),
            kind: Kind::WinningPost,
            loaded: true,
            host_bytes: 0,
        };
        let offer = Offer { provers: 1, ready: 1, is_in_doubt: true, keys: vec![key] };
        assert_eq!(offer.room(&[], OtherReplicas, None).wants[0].patience, DOUBT);
    }

    #[test]
    fn a_loaded_key_counts_for_more_than_an_idle_prover() {
        let patience = |held: &[(Class, i16)], overdue: bool| -> Vec<_> {
            wants(1, held, OtherReplicas, overdue).iter().map(|want| want.patience).collect()
        };
        assert_eq!(patience(&[], false), [Duration::ZERO, 2 * STEP]);
        assert_eq!(patience(&[(Sealing, 0)], false), [STEP, 3 * STEP]);
        assert_eq!(patience(&[], true), [Duration::ZERO, STARVED]);
    }
}
