//! WindowPoSt and WinningPoSt, which share a circuit.

use std::{collections::BTreeMap, fs::File, io::BufReader};

use anyhow::Result;
use bellperson::groth16::{Proof, VerifyingKey, prepare_verifying_key, verify_proof};
use blstrs::{Bls12, Scalar};
use filecoin_proofs::DefaultTreeDomain;
use filecoin_proofs_api::{ApiVersion, PublicReplicaInfo, post};
use serde::{Deserialize, Serialize};
use storage_proofs_post::fallback::{self, PublicParams};

use super::{
    Circuit, Invalid, Kind, ProofType, Statement,
    circuit::post_params,
    fields,
    gadgets::{merkle::open, poseidon},
    invalid::Defect,
    lists::list,
    merkle::{Hash, Node, Path, Shape},
};
use crate::r1cs::Assignment;

/// `FallbackPoStSectorProof`.
#[derive(Deserialize, Serialize)]
pub struct Vanilla {
    pub sector: u64,
    pub comm_r: Node,
    /// Always one.
    #[serde(deserialize_with = "list")]
    pub openings: Vec<Opening>,
}

#[derive(Deserialize, Serialize)]
pub struct Opening {
    #[serde(deserialize_with = "list")]
    pub paths: Vec<Path>,
    pub comm_c: Node,
    pub comm_r_last: Node,
}

impl Vanilla {
    /// Its `comm_r` and its opening, if that has a path of this shape for each of `leaves`. The error
    /// completes a sentence about the vanilla proof.
    pub fn opening(
        self,
        proof_type: ProofType,
        shape: &Shape,
        leaves: &[u64],
    ) -> Result<(Node, Opening), String> {
        let [opening]: [Opening; 1] =
            self.openings.try_into().map_err(|_| "does not hold exactly one sector")?;
        if !opening.paths.iter().all(|path| path.fits(shape)) {
            return Err(format!("does not have the paths of a {} sector", proof_type.circuit.size));
        }
        if !opening.paths.iter().map(Path::position).eq(leaves.iter().copied()) {
            return Err(format!(
                "does not answer the challenges that this randomness gives a {proof_type}"
            ));
        }
        Ok((self.comm_r, opening))
    }
}

struct Sector {
    number: u64,
    /// With what is wrong with it, if it cannot be read or opens the wrong leaves.
    proof: Result<(Node, Opening), String>,
}

pub struct Post {
    proof_type: ProofType,
    params: PublicParams,
    prover_id: [u8; 32],
    randomness: Node,
    /// The number of the first partition.
    first_partition: usize,
    /// In the chain's order: sorted, without repeats.
    sectors: Vec<Sector>,
}

/// The leaves that a sector must open, given its place among all the sectors of the proof.
pub fn challenges(proof_type: ProofType, randomness: Node, sector: u64, place: usize) -> Vec<u64> {
    let (params, config) = (post_params(proof_type), proof_type.post().as_v1_config());
    let leaf = |n: usize| {
        let index =
            fallback::get_challenge_index(config.api_version, place, config.challenge_count, n);
        fallback::generate_leaf_challenge::<DefaultTreeDomain>(
            &params,
            randomness.domain(),
            sector,
            index,
        )
    };
    (0..config.challenge_count).map(leaf).collect()
}

/// The vanilla proofs by sector number. A caller repeats a sector in the place of a skipped one.
fn by_sector(vanilla_proofs: &[Vec<u8>]) -> Result<BTreeMap<u64, (usize, &[u8])>, Invalid> {
    const NUMBER_AND_COMM_R: usize = 40;
    let mut sectors = BTreeMap::new();
    for (index, bytes) in vanilla_proofs.iter().enumerate() {
        let number = fields::binary(bytes)
            .map_err(|why| Invalid::Malformed(format!("vanilla_proofs[{index}] {why}")))?;
        if bytes.get(..NUMBER_AND_COMM_R) == Some(&[0; NUMBER_AND_COMM_R]) {
            let why = format!("vanilla_proofs[{index}] is filled with zeros, and names no sector");
            return Err(Invalid::Malformed(why));
        }
        let (first, first_bytes) = *sectors.entry(number).or_insert((index, &bytes[..]));
        Defect::unless(
            first_bytes.get(..NUMBER_AND_COMM_R) == bytes.get(..NUMBER_AND_COMM_R),
            || {
                format!(
                    "vanilla_proofs[{first}] and [{index}] give sector {number} different commitments"
                )
            },
        )?;
    }
    Ok(sectors)
}

impl Post {
    pub fn new(
        proof_type: ProofType,
        prover_id: [u8; 32],
        randomness: Node,
        partition: Option<u32>,
        vanilla_proofs: &[Vec<u8>],
    ) -> Result<Self, Invalid> {
        let Circuit { kind, size } = proof_type.circuit;
        let (sectors, per_partition) =
            (by_sector(vanilla_proofs)?, proof_type.post().sector_count());
        let one_partition = partition.is_some() || kind == Kind::WinningPost;
        Defect::unless(!one_partition || sectors.len() <= per_partition, || {
            format!(
                "vanilla_proofs has {} sectors, but a {size} {kind} partition takes {per_partition}",
                sectors.len()
            )
        })?;

        let (first_partition, shape) = (partition.unwrap_or(0) as usize, Shape::replica(size));
        let read = |bytes: &[u8], number: u64, place: usize| {
            let leaves = challenges(proof_type, randomness, number, place);
            fields::binary::<Vanilla>(bytes)?.opening(proof_type, &shape, &leaves)
        };
        let sectors = sectors.into_iter().enumerate().map(|(place, (number, (index, bytes)))| {
            let proof = read(bytes, number, first_partition * per_partition + place);
            Sector { number, proof: proof.map_err(|why| format!("vanilla_proofs[{index}] {why}")) }
        });
        let sectors = sectors.collect();
        let post = Self {
            proof_type,
            params: post_params(proof_type),
            prover_id,
            randomness,
            first_partition,
            sectors,
        };
        if post.sectors.iter().any(|sector| sector.proof.is_err()) {
            // This fails, and names the sectors that only hashing exposes too.
            let _ = (&post as &dyn Statement).witnesses(0..post.partitions(), 0..0)?;
        }
        Ok(post)
    }

    /// A block's sector, commitment, opening and paths. The last sector pads the last partition.
    fn slot(
        &self,
        partition: usize,
        block: usize,
    ) -> Result<(u64, Node, &Opening, &[Path]), Defect> {
        let Sector { number, proof } =
            &self.sectors[(partition * self.blocks() + block).min(self.sectors.len() - 1)];
        let (comm_r, opening) =
            proof.as_ref().map_err(|why| Defect { sector: Some(*number), detail: why.clone() })?;
        let paths = match self.proof_type.circuit.kind {
            Kind::WinningPost => &opening.paths[block..=block],
            _ => &opening.paths[..],
        };
        Ok((*number, *comm_r, opening, paths))
    }

    /// Each block's commitment and challenges, which `new` has held against the randomness.
    fn public_inputs(&self, partition: usize) -> Result<Vec<Scalar>, Defect> {
        let mut inputs = Vec::new();
        for block in 0..self.blocks() {
            let (_, comm_r, _, paths) = self.slot(partition, block)?;
            inputs.push(comm_r.0);
            inputs.extend(paths.iter().map(|path| Scalar::from(path.position())));
        }
        Ok(inputs)
    }

    /// In V1 a sector's challenges depend on its place, and `verify_window_post` can only start
    /// from the first partition. A later one goes to the Groth16 verifier beneath it.
    fn verify_later_partition(&self, proof: &[u8]) -> Result<bool> {
        let file = File::open(self.proof_type.post().cache_verifying_key_path()?)?;
        let key = prepare_verifying_key(&VerifyingKey::<Bls12>::read(BufReader::new(file))?);
        let inputs = self.public_inputs(0).map_err(Invalid::from)?;
        Ok(verify_proof(&key, &Proof::read(proof)?, &inputs)?)
    }
}

impl Statement for Post {
    fn circuit(&self) -> Circuit {
        self.proof_type.circuit
    }

    fn partitions(&self) -> usize {
        self.sectors.len().div_ceil(self.blocks())
    }

    fn blocks(&self) -> usize {
        self.params.sector_count
    }

    fn distinct_blocks(&self, partition: usize) -> usize {
        match self.proof_type.circuit.kind {
            Kind::WinningPost => self.blocks(),
            _ => self.blocks().min(self.sectors.len() - partition * self.blocks()),
        }
    }

    fn head(&self, partition: usize) -> Result<Assignment, Defect> {
        self.public_inputs(partition).map(Assignment::with_inputs)
    }

    fn block(&self, partition: usize, block: usize, z: &mut Assignment) -> Result<(), Defect> {
        let (number, comm_r, opening, paths) = self.slot(partition, block)?;
        let [comm_r_last, comm_c, comm_r] =
            [opening.comm_r_last, opening.comm_c, comm_r].map(|node| z.field(node.0));
        let committed = poseidon::hash(z, &[comm_c, comm_r_last]) == comm_r;
        let mut opened = true;
        for path in paths {
            let leaf = z.field(path.leaf.0);
            opened &= open(z, Hash::Poseidon, leaf, &path.levels) == comm_r_last;
        }
        Defect::unless(committed, || "comm_r is not the hash of comm_c and comm_r_last".into())
            .and(Defect::unless(opened, || "a Merkle path does not lead to comm_r_last".into()))
            .map_err(|fault| Defect { sector: Some(number), ..fault })
    }

    fn verify(&self, proof: &[u8]) -> Result<bool> {
        if self.first_partition > 0 && self.params.api_version < ApiVersion::V1_2_0 {
            return self.verify_later_partition(proof);
        }
        let (proof_type, randomness) = (self.proof_type.post(), self.randomness.bytes());
        let replicas = self.sectors.iter().filter_map(|sector| {
            let (comm_r, _) = sector.proof.as_ref().ok()?;
            Some((sector.number.into(), PublicReplicaInfo::new(proof_type, comm_r.bytes())))
        });
        let replicas = replicas.collect();
        match self.proof_type.circuit.kind {
            Kind::WinningPost => {
                post::verify_winning_post(&randomness, proof, &replicas, self.prover_id)
            }
            _ => post::verify_window_post(
                &randomness,
                &[(proof_type, proof)],
                &replicas,
                self.prover_id,
            ),
        }
    }
}
