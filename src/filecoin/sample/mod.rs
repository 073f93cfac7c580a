//! Valid requests of any size, made without sealing a sector.
//!
//! A vanilla proof opens only a few leaves, so only those need to be consistent: the rest of each
//! tree is random, or repeats.

mod porep;
mod post;
mod snap;
pub(super) mod tree;

use anyhow::Result;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Binary, Kind, ProofType, RequestBody, lists::List, merkle::Node, request::Text};

const MINER: u64 = 1000;

#[derive(Clone, Copy)]
pub struct Sample {
    pub proof_type: ProofType,
    /// The same seed gives the same request.
    pub seed: u64,
    /// For a WindowPoSt: how many sectors, if not one full partition.
    pub sectors: Option<usize>,
    /// For a WindowPoSt: the one partition to prove.
    pub partition_index: Option<u32>,
    /// For a PoRep or an update: whether the sector's data is all zeros, as a committed-capacity
    /// sector's is.
    pub empty: bool,
}

fn random_node(rng: &mut impl Rng) -> Node {
    Node::truncated(rng.r#gen())
}

impl Sample {
    pub fn new(proof_type: ProofType, seed: u64) -> Self {
        Self { proof_type, seed, sectors: None, partition_index: None, empty: false }
    }

    /// A leaf of tree D.
    fn data_node(self, rng: &mut impl Rng) -> Node {
        if self.empty { Node::truncated([0; 32]) } else { random_node(rng) }
    }

    /// The JSON body of a request.
    pub fn request(self) -> Result<Vec<u8>> {
        let rng = &mut ChaCha8Rng::seed_from_u64(self.seed);
        let kind = self.proof_type.circuit.kind;
        let mut body = RequestBody {
            miner_id: MINER.into(),
            partition_index: self.partition_index.map(Into::into),
            ..RequestBody::new(kind, self.proof_type)
        };
        let hex = |node: Node| Some(hex::encode(node.bytes()));
        match kind {
            Kind::Porep => {
                let sector = rng.gen_range(1..1 << 20);
                let input =
                    porep::input(self, super::fields::prover_id(&body.miner_id)?, sector, rng)?;
                body.sector_number = Some(sector.into());
                body.vanilla_proof = Some(Text::base64_of(&serde_json::to_vec(&input)?));
            }
            Kind::Snap => {
                let (commitments, partitions) = snap::update(self, rng);
                body.sector_number = Some(rng.gen_range(1..1 << 20).into());
                body.comm_r_old = hex(commitments.r_old);
                body.comm_r_new = hex(commitments.r_new);
                body.comm_d_new = hex(commitments.d_new);
                body.vanilla_proofs = Some(serialized(&partitions)?);
            }
            Kind::WindowPost | Kind::WinningPost => {
                let randomness = random_node(rng);
                body.randomness = hex(randomness);
                body.vanilla_proofs = Some(serialized(&post::sectors(self, randomness, rng))?);
            }
        }
        Ok(body.to_json())
    }
}

fn serialized(proofs: &[impl serde::Serialize]) -> Result<List<Binary<'static>>> {
    proofs
        .iter()
        .map(|proof| Ok(Binary::Base64(Text::base64_of(&bincode::serialize(proof)?))))
        .collect()
}
