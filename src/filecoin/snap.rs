//! SnapDeals: the proof that an empty sector was updated with data.

use anyhow::Result;
use blstrs::Scalar;
use ff::PrimeField;
use filecoin_proofs_api::update;
use rayon::prelude::*;
use serde::{Deserialize, Serialize};
use storage_proofs_update::{
    Challenges, PublicParams,
    constants::{h_default, h_select, hs},
    phi,
};

use super::{
    Circuit, Invalid, ProofType, Statement,
    circuit::snap_params,
    fields,
    gadgets::{
        merkle::{climb, parent, siblings},
        poseidon, sha256,
    },
    invalid::Defect,
    lists::list,
    merkle::{Hash, Node, Path, Shape},
};
use crate::r1cs::Assignment;

#[derive(Clone, Copy)]
pub struct Commitments {
    pub r_old: Node,
    pub r_new: Node,
    pub d_new: Node,
}

impl Commitments {
    /// The seed of the factors that encode the data.
    pub fn phi(d_new: Node, r_old: Node) -> Scalar {
        phi::<filecoin_proofs::DefaultPieceDomain>(&d_new.domain(), &r_old.domain()).into()
    }
}

/// `PartitionProof`. Its apex leaves are a row of the partition's share of tree D.
#[derive(Deserialize, Serialize)]
pub struct Partition {
    pub comm_c: Node,
    #[serde(deserialize_with = "list")]
    pub apex_leaves: Vec<Node>,
    #[serde(deserialize_with = "list")]
    pub challenges: Vec<Challenge>,
}

#[derive(Deserialize, Serialize)]
pub struct Challenge {
    pub r_old: Path,
    pub d_new: Path,
    pub r_new: Path,
}

impl Partition {
    /// The roots of the old and the new tree R, as the first challenge states them.
    fn roots(&self) -> [Scalar; 2] {
        [self.challenges[0].r_old.root.0, self.challenges[0].r_new.root.0]
    }
}

pub struct Snap {
    proof_type: ProofType,
    params: PublicParams,
    commitments: Commitments,
    phi: Scalar,
    partitions: Vec<Partition>,
}

impl Snap {
    pub fn new(
        proof_type: ProofType,
        commitments: Commitments,
        vanilla_proofs: &[Vec<u8>],
    ) -> Result<Self, Invalid> {
        let size = proof_type.circuit.size;
        let (params, data, replica) = (snap_params(size), Shape::data(size), Shape::replica(size));
        Defect::unless(vanilla_proofs.len() == params.partition_count, || {
            format!(
                "vanilla_proofs has {} partitions, but a {size} update has {}",
                vanilla_proofs.len(),
                params.partition_count
            )
        })?;
        let read = |(k, bytes): (usize, &Vec<u8>)| {
            let partition: Partition = fields::binary(bytes)
                .map_err(|why| Invalid::Malformed(format!("vanilla_proofs[{k}] {why}")))?;
            let Partition { comm_c, apex_leaves, challenges } = &partition;
            let fits = |c: &Challenge| {
                c.r_old.fits(&replica) && c.d_new.fits(&data) && c.r_new.fits(&replica)
            };
            let counts = (apex_leaves.len(), challenges.len())
                == (params.apex_leaf_count, params.challenge_count);
            Defect::unless(counts && challenges.iter().all(fits), || {
                format!("vanilla_proofs[{k}] does not have the paths of a {size} sector")
            })?;

            let [r_old, r_new] = partition
                .roots()
                .map(|root| poseidon::hash(&mut Assignment::default(), &[comm_c.0, root]));
            let stated = [
                ("comm_r_old", r_old, commitments.r_old),
                ("comm_r_new", r_new, commitments.r_new),
                ("comm_d_new", challenges[0].d_new.root.0, commitments.d_new),
            ];
            for (name, found, given) in stated {
                Defect::unless(found == given.0, || {
                    format!(
                        "the vanilla proofs do not match the commitments: vanilla_proofs[{k}] has another {name}"
                    )
                })?;
            }
            let answers = |(c, node): (&Challenge, u32)| {
                [&c.r_old, &c.d_new, &c.r_new].iter().all(|path| path.position() == u64::from(node))
            };
            Defect::unless(
                challenges
                    .iter()
                    .zip(Challenges::new(size.nodes(), commitments.r_new.domain(), k))
                    .all(answers),
                || format!("vanilla_proofs[{k}] does not answer the challenges of partition {k}"),
            )?;
            Ok(partition)
        };
        // In two steps, so that the error is the first partition's whichever thread ends first.
        let outcomes: Vec<_> = vanilla_proofs.par_iter().enumerate().map(read).collect();
        let partitions = outcomes.into_iter().collect::<Result<_, Invalid>>()?;
        Ok(Self {
            proof_type,
            params,
            commitments,
            phi: Commitments::phi(commitments.d_new, commitments.r_old),
            partitions,
        })
    }

    /// One bit set, for the number of a node's high bits that choose its factor.
    fn h_select(&self) -> u64 {
        h_select(self.params.sector_nodes, h_default(self.params.sector_nodes))
    }

    /// The levels of tree D below a partition's share of it.
    fn share_height(&self) -> usize {
        self.params.challenge_bit_len - self.params.partition_bit_len
    }
}

impl Statement for Snap {
    fn circuit(&self) -> Circuit {
        self.proof_type.circuit
    }

    fn partitions(&self) -> usize {
        self.partitions.len()
    }

    fn blocks(&self) -> usize {
        self.params.challenge_count
    }

    fn head(&self, k: usize) -> Result<Assignment, Defect> {
        let (partition, Commitments { r_old, r_new, d_new }) =
            (&self.partitions[k], self.commitments);
        let selector = k as u64 | self.h_select() << self.params.partition_bit_len;
        let mut assignment = Assignment::with_inputs([selector.into(), r_old.0, d_new.0, r_new.0]);
        let z = &mut assignment;
        z.field(selector.into());
        z.bits(
            selector,
            (self.params.partition_bit_len + hs(self.params.sector_nodes).len()) as u32,
        );
        for value in [(k as u64).into(), r_old.0, d_new.0, r_new.0] {
            z.field(value);
        }
        poseidon::draw(z, [d_new.0, r_old.0]);

        let comm_c = z.field(partition.comm_c.0);
        let roots = partition.roots().map(|root| z.field(root));
        let mut row: Vec<Scalar> =
            partition.apex_leaves.iter().map(|leaf| z.field(leaf.0)).collect();
        let above = &partition.challenges[0].d_new.levels[self.share_height()..];
        siblings(z, above);
        for root in roots {
            poseidon::hash(z, &[comm_c, root]);
        }
        while row.len() > 1 {
            row = row.chunks(2).map(|pair| parent(z, Hash::Sha256, pair)).collect();
        }
        Defect::unless(climb(z, Hash::Sha256, row[0], above) == d_new.0, || {
            format!("vanilla_proofs[{k}] is damaged: its apex leaves do not lead to comm_d_new")
        })?;

        // The challenges are cut from these digests' bits.
        let digests = self.blocks().div_ceil(Scalar::CAPACITY as usize / self.share_height());
        for index in k * digests..(k + 1) * digests {
            let index = z.field((index as u64).into());
            let digest = poseidon::draw(z, [r_new.0, index]);
            sha256::decompose(z, digest);
        }
        Ok(assignment)
    }

    fn block(&self, k: usize, block: usize, z: &mut Assignment) -> Result<(), Defect> {
        let (partition, nodes) = (&self.partitions[k], self.params.sector_nodes);
        let Challenge { r_old, d_new, r_new } = &partition.challenges[block];
        let node = d_new.position();
        let high_bits = |h: usize| Scalar::from(node >> (self.params.challenge_bit_len - h));
        for (option, h) in hs(nodes).into_iter().enumerate() {
            let candidate = z.field(high_bits(h));
            z.field(candidate * Scalar::from(self.h_select() >> option & 1));
        }
        let high = z.field(high_bits(h_default(nodes)));
        let rho = poseidon::draw(z, [self.phi, high]);

        let [old, data] = [r_old, d_new].map(|path| z.field(path.leaf.0));
        let encoded = z.field(data * rho);
        let new = z.field(old + encoded);
        let roots = [(old, r_old), (new, r_new)].map(|(leaf, path)| {
            siblings(z, &path.levels);
            climb(z, Hash::Poseidon, leaf, &path.levels)
        });

        // Halves the apex leaves by the node's bits, from the highest, down to the one above it.
        let height = self.share_height() - self.params.apex_leaf_bit_len;
        let mut apex = &partition.apex_leaves[..];
        while apex.len() > 1 {
            let (low, high) = apex.split_at(apex.len() / 2);
            apex = if (node >> height) as usize & low.len() == 0 { low } else { high };
            apex.iter().for_each(|leaf| _ = z.field(leaf.0));
        }
        siblings(z, &d_new.levels[..height]);
        let reached = climb(z, Hash::Sha256, data, &d_new.levels[..height]);
        Defect::unless(roots == partition.roots() && reached == apex[0].0, || {
            format!(
                "vanilla_proofs[{k}] is damaged: the paths of challenge {block} do not lead to the commitments"
            )
        })
    }

    fn verify(&self, proof: &[u8]) -> Result<bool> {
        let Commitments { r_old, r_new, d_new } = self.commitments;
        update::verify_empty_sector_update_proof(
            self.proof_type.update(),
            proof,
            r_old.bytes(),
            r_new.bytes(),
            d_new.bytes(),
        )
    }
}
