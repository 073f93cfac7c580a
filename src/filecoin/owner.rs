//! Whose sector a C1 output is for.
//!
//! The output does not say, but its replica id is a hash of the miner, the sector's number and values
//! that it does state. So either number can be found from the other by trying each in turn.

use filecoin_proofs::{DefaultTreeDomain, DefaultTreeHasher};
use filecoin_proofs_api::RegisteredSealProof;
use rayon::prelude::*;
use serde::Deserialize;
use storage_proofs_porep::stacked::generate_replica_id;

use super::{Invalid, fields::prover_id_of, merkle::Node};

/// Numbers below this are tried, which takes a core a few seconds.
const SEARCHED: u64 = if cfg!(test) { 1 << 12 } else { 1 << 24 };

/// The miner of `lotus-bench`.
const USUAL_MINER: u64 = 1000;

/// What is known of a sector.
#[derive(Clone, Copy, Default)]
pub struct Owner {
    pub miner_id: Option<u64>,
    pub sector_number: Option<u64>,
}

/// The fields of `SealCommitPhase1Output` that bear on its replica id.
#[derive(Deserialize)]
pub struct Replica {
    pub registered_proof: RegisteredSealProof,
    replica_id: Node,
    comm_d: Node,
    ticket: [u8; 32],
}

impl Replica {
    /// The miner and the sector's number.
    pub fn owner(&self, known: Owner) -> Result<(u64, u64), Invalid> {
        let porep_id = self.registered_proof.as_v1_config().porep_id;
        let (expected, comm_d) =
            (self.replica_id.domain::<DefaultTreeDomain>(), self.comm_d.bytes());
        let fits = |&(miner, sector): &(u64, u64)| {
            let prover = prover_id_of(miner);
            generate_replica_id::<DefaultTreeHasher, _>(
                &prover,
                sector,
                &self.ticket,
                comm_d,
                &porep_id,
            ) == expected
        };
        let numbers = || (0..SEARCHED).into_par_iter();
        let miner_of = |sector: u64| numbers().map(|miner| (miner, sector)).find_any(fits);
        let sector_of = |miner: u64| numbers().map(|sector| (miner, sector)).find_any(fits);
        let found = match (known.miner_id, known.sector_number) {
            (Some(miner), Some(sector)) => Some((miner, sector)).filter(fits).ok_or_else(|| {
                let actual = miner_of(sector).map(|(miner, _)| format!(", but of miner f0{miner}'s"));
                format!("miner f0{miner}'s sector {sector}{}", actual.unwrap_or_default())
            }),
            (None, Some(sector)) => miner_of(sector).ok_or_else(|| {
                format!("sector {sector} of any miner below f0{SEARCHED}: give --miner-id")
            }),
            (Some(miner), None) => sector_of(miner).ok_or_else(|| {
                format!(
                    "any sector below {SEARCHED} of miner f0{miner}: check --miner-id, or give --sector-number too"
                )
            }),
            (None, None) => sector_of(USUAL_MINER).ok_or_else(|| {
                format!(
                    "a sector of the default miner, t0{USUAL_MINER}, and the file names no other: give --miner-id or --sector-number"
                )
            }),
        };
        found.map_err(|whose| {
            Invalid::Inconsistent(format!("the replica id is not that of {whose}"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filecoin::{Kind, ProofType, porep};

    fn owner(of: (u64, u64), miner_id: Option<u64>, sector_number: Option<u64>) -> String {
        let proof_type = ProofType::find(Kind::Porep, "StackedDrg32GiBV1_1").unwrap();
        let (comm_d, ticket) = (Node::truncated([3; 32]), [5; 32]);
        let replica_id = porep::replica_id(proof_type, &prover_id_of(of.0), of.1, &ticket, comm_d);
        let replica = Replica { registered_proof: proof_type.seal(), replica_id, comm_d, ticket };
        let found = replica.owner(Owner { miner_id, sector_number });
        found.map_or_else(|error| error.to_string(), |found| format!("{found:?}"))
    }

    #[test]
    fn either_number_gives_the_other() {
        assert_eq!(owner((1000, 0), None, None), "(1000, 0)");
        assert_eq!(owner((4095, 77), None, Some(77)), "(4095, 77)");
        assert_eq!(owner((9_000_000_000, 4095), Some(9_000_000_000), None), "(9000000000, 4095)");
        assert_eq!(
            owner((1 << 40, 1 << 50), Some(1 << 40), Some(1 << 50)),
            format!("{:?}", (1u64 << 40, 1u64 << 50))
        );
    }

    #[test]
    fn what_cannot_be_found_is_asked_for() {
        assert!(owner((1001, 7), None, None).ends_with("give --miner-id or --sector-number"));
        assert!(owner((4096, 7), None, Some(7)).ends_with("below f04096: give --miner-id"));
        assert!(owner((1001, 4096), Some(1001), None).ends_with("give --sector-number too"));
        assert!(
            owner((1001, 7), Some(5), Some(7)).ends_with("f05's sector 7, but of miner f01001's")
        );
        assert!(owner((1001, 7), Some(1001), Some(8)).ends_with("miner f01001's sector 8"));
    }
}
