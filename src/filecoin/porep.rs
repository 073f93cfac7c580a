//! PoRep's second commit phase: interactive, synthetic and non-interactive.

use anyhow::Result;
use blstrs::Scalar;
use filecoin_proofs::{DRG_DEGREE, DefaultPieceHasher, DefaultTreeHasher, EXP_DEGREE, parameters};
use filecoin_proofs_api::{
    ApiFeature, RegisteredAggregationProof, RegisteredSealProof,
    seal::{self, SealCommitPhase2Output},
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use storage_proofs_core::compound_proof::CompoundProof;
use storage_proofs_porep::stacked::{self, StackedCompound, TOTAL_PARENTS};

use super::{
    Circuit, Invalid, ProofType, Statement,
    circuit::{Tree, with_tree},
    gadgets::{
        merkle::open,
        poseidon,
        sha256::{self, Word},
    },
    invalid::Defect,
    lists::{List, list, one_entry},
    merkle::{Hash, Node, Path, Shape},
};
use crate::r1cs::Assignment;

/// Upstream's aggregation blocks rayon's threads on channels, so two at once can starve its pool.
static AGGREGATION: Mutex<()> = Mutex::new(());

/// `SealCommitPhase1Output`, with a `C` for each challenge.
#[derive(Deserialize, Serialize)]
#[serde(bound(deserialize = "C: Deserialize<'de>"))]
pub struct Input<C = Challenge> {
    pub registered_proof: RegisteredSealProof,
    #[serde(deserialize_with = "one_entry")]
    pub vanilla_proofs: Partitions<C>,
    pub comm_r: Node,
    pub comm_d: Node,
    pub replica_id: Node,
    pub seed: [u8; 32],
    pub ticket: [u8; 32],
}

/// One entry, named after the sector size, that holds each partition's challenges.
pub type Partitions<C> = std::collections::BTreeMap<String, List<List<C>, MOST_PARTITIONS>>;

/// Above a non-interactive PoRep's.
const MOST_PARTITIONS: usize = 256;

#[derive(Deserialize, Serialize)]
pub struct Challenge {
    pub comm_d_proofs: Path,
    pub comm_r_last_proof: Path,
    pub replica_column_proofs: Columns,
    /// These two repeat the columns' labels, and the circuit does not read them.
    #[serde(skip_deserializing)]
    pub labeling_proofs: Vec<Labeling>,
    #[serde(skip_deserializing)]
    pub encoding_proof: Labeling,
}

#[derive(Deserialize, Serialize)]
pub struct Columns {
    pub c_x: ColumnPath,
    #[serde(deserialize_with = "list")]
    pub drg_parents: Vec<ColumnPath>,
    #[serde(deserialize_with = "list")]
    pub exp_parents: Vec<ColumnPath>,
}

#[derive(Deserialize, Serialize)]
pub struct ColumnPath {
    pub column: Column,
    pub inclusion_proof: Path,
}

/// A node's label in each layer.
#[derive(Deserialize, Serialize)]
pub struct Column {
    pub index: u32,
    #[serde(deserialize_with = "list")]
    pub rows: Vec<Node>,
    #[serde(default)]
    pub _h: (),
}

#[derive(Clone, Default, Serialize)]
pub struct Labeling {
    pub parents: Vec<Node>,
    pub layer_index: u32,
    pub node: u64,
}

impl Challenge {
    fn parents(&self) -> impl Iterator<Item = &ColumnPath> {
        self.replica_column_proofs.drg_parents.iter().chain(&self.replica_column_proofs.exp_parents)
    }

    fn fits(&self, data: &Shape, replica: &Shape, layers: usize) -> bool {
        let Columns { c_x, drg_parents, exp_parents } = &self.replica_column_proofs;
        (drg_parents.len(), exp_parents.len()) == (DRG_DEGREE, EXP_DEGREE)
            && self.comm_d_proofs.fits(data)
            && self.comm_r_last_proof.fits(replica)
            && self
                .parents()
                .chain([c_x])
                .all(|path| path.inclusion_proof.fits(replica) && path.column.rows.len() == layers)
    }

    /// The leaves that it opens, in the order of its public inputs.
    fn positions(&self) -> impl Iterator<Item = u64> {
        let node = self.comm_d_proofs.position();
        let parents = self.parents().map(|parent| parent.inclusion_proof.position());
        let last = [
            node,
            self.comm_r_last_proof.position(),
            self.replica_column_proofs.c_x.inclusion_proof.position(),
        ];
        [node].into_iter().chain(parents).chain(last)
    }
}

pub struct Porep {
    proof_type: ProofType,
    prover_id: [u8; 32],
    sector: u64,
    /// Its partitions have moved to `partitions`.
    input: Input,
    partitions: Vec<Vec<Challenge>>,
    public_inputs: Vec<Vec<Scalar>>,
    /// Whether a non-interactive PoRep ends as its partitions' proofs, as the other types always do.
    pub circuit_proofs: bool,
}

pub fn replica_id(
    proof_type: ProofType,
    prover_id: &[u8; 32],
    sector: u64,
    ticket: &[u8; 32],
    comm_d: Node,
) -> Node {
    let porep_id = proof_type.seal().as_v1_config().porep_id;
    Node(
        stacked::generate_replica_id::<DefaultTreeHasher, _>(
            prover_id,
            sector,
            ticket,
            comm_d.bytes(),
            &porep_id,
        )
        .into(),
    )
}

impl Input {
    /// Upstream's view of the claim.
    pub fn claim(
        &self,
    ) -> stacked::PublicInputs<
        filecoin_proofs::DefaultTreeDomain,
        filecoin_proofs::DefaultPieceDomain,
    > {
        let tau = stacked::Tau { comm_d: self.comm_d.domain(), comm_r: self.comm_r.domain() };
        stacked::PublicInputs {
            replica_id: self.replica_id.domain(),
            seed: Some(self.seed),
            tau: Some(tau),
            k: None,
        }
    }
}

fn public_inputs<T: Tree>(input: &Input) -> Result<Vec<Vec<Scalar>>> {
    let params = parameters::public_params::<T>(&input.registered_proof.as_v1_config())?;
    (0..input.registered_proof.partitions().into())
        .map(|k| {
            StackedCompound::<T, DefaultPieceHasher>::generate_public_inputs(
                &input.claim(),
                &params,
                Some(k),
            )
        })
        .collect()
}

impl Porep {
    pub fn new(
        proof_type: ProofType,
        prover_id: [u8; 32],
        sector: u64,
        mut input: Input,
    ) -> Result<Self, Invalid> {
        Defect::unless(input.registered_proof == proof_type.seal(), || {
            format!(
                "registered_proof is {proof_type}, which differs from the vanilla proof's {:?}",
                input.registered_proof
            )
        })?;
        Defect::unless(
            replica_id(proof_type, &prover_id, sector, &input.ticket, input.comm_d)
                == input.replica_id,
            || "miner_id and sector_number do not give the vanilla proof's replica id".into(),
        )?;

        let size = proof_type.circuit.size;
        let inconsistent =
            |error: anyhow::Error| Invalid::Inconsistent(format!("vanilla_proof: {error}"));
        let setup =
            parameters::setup_params(&proof_type.seal().as_v1_config()).map_err(inconsistent)?;
        let public_inputs = with_tree!(size, public_inputs(&input)).map_err(inconsistent)?;
        let partitions =
            input.vanilla_proofs.pop_first().into_iter().flat_map(|(_, List(all))| all);
        let partitions: Vec<_> = partitions.map(|List(challenges)| challenges).collect();
        let challenges = setup.challenges.num_challenges_per_partition();
        Defect::unless(
            partitions.len() == public_inputs.len()
                && partitions.iter().all(|p| p.len() == challenges),
            || {
                format!(
                    "vanilla_proof does not hold {} partitions of {challenges} challenges",
                    public_inputs.len()
                )
            },
        )?;

        let (data, replica) = (Shape::data(size), Shape::replica(size));
        for (k, (partition, inputs)) in partitions.iter().zip(&public_inputs).enumerate() {
            Defect::unless(
                partition.iter().all(|challenge| challenge.fits(&data, &replica, setup.num_layers)),
                || {
                    format!(
                        "partition {k} of vanilla_proof does not have the paths and columns of a {size} sector"
                    )
                },
            )?;
            // The inputs are the replica id, two commitments, and then the leaves to open.
            let opened = partition.iter().flat_map(Challenge::positions).map(Scalar::from);
            Defect::unless(opened.eq(inputs[3..].iter().copied()), || {
                format!(
                    "the vanilla proof does not answer the seed's challenges: partition {k} opens other nodes"
                )
            })?;
        }
        Ok(Self {
            proof_type,
            prover_id,
            sector,
            input,
            partitions,
            public_inputs,
            circuit_proofs: false,
        })
    }

    fn is_non_interactive(&self) -> bool {
        self.input.registered_proof.feature_enabled(ApiFeature::NonInteractivePoRep)
    }

    /// The roots of trees C and R, as a partition's first challenge states them.
    fn roots(&self, partition: usize) -> [Scalar; 2] {
        let first = &self.partitions[partition][0];
        [first.replica_column_proofs.c_x.inclusion_proof.root.0, first.comm_r_last_proof.root.0]
    }
}

/// The parents' labels that a layer's label hashes: the same layer's of the DRG parents and, above
/// the first layer, the layer below's of the expander parents.
pub fn parent_labels<'a>(
    columns: impl Iterator<Item = &'a [Node]>,
    layer: usize,
) -> impl Iterator<Item = Node> {
    columns
        .enumerate()
        .filter_map(move |(i, rows)| Some(rows[layer.checked_sub(usize::from(i >= DRG_DEGREE))?]))
}

/// Allocates the parents' bits and the hash that labels `node` in a layer, counted from zero.
pub fn label(
    z: &mut Assignment,
    replica_id: Node,
    layer: usize,
    node: u64,
    parents: impl Iterator<Item = Node>,
) -> Scalar {
    let parents: Vec<[Word; 8]> = parents.map(|parent| sha256::decompose(z, parent.0)).collect();
    let mut message = sha256::words(replica_id.0).to_vec();
    message.push(Word::constant(layer as u32 + 1));
    message.extend([node >> 32, node].map(|half| Word::with_variables(half as u32, !0)));
    message.resize(16, Word::constant(0));
    message.extend(parents.iter().cycle().take(TOTAL_PARENTS).flatten());
    // After the first, each block has two parents. The last has one, and the padding.
    let (repeating, period) = (1..=TOTAL_PARENTS / 2, parents.len() / 2);
    sha256::hash_repeating(z, message, |block| match repeating.contains(&block) {
        true => 1 + (block - 1) % period,
        false => block,
    })
}

impl Statement for Porep {
    fn circuit(&self) -> Circuit {
        self.proof_type.circuit
    }

    fn partitions(&self) -> usize {
        self.partitions.len()
    }

    fn blocks(&self) -> usize {
        self.partitions[0].len()
    }

    fn head(&self, partition: usize) -> Result<Assignment, Defect> {
        let Input { replica_id, comm_d, comm_r, .. } = self.input;
        let [comm_c, comm_r_last] = self.roots(partition);
        let mut z = Assignment::with_inputs(self.public_inputs[partition].iter().copied());
        z.field(replica_id.0);
        sha256::decompose(&mut z, replica_id.0);
        for value in [comm_d.0, comm_r.0, comm_r_last, comm_c] {
            z.field(value);
        }
        Defect::unless(poseidon::hash(&mut z, &[comm_c, comm_r_last]) == comm_r.0, || {
            format!(
                "the vanilla proof's comm_r is not the hash of partition {partition}'s tree roots"
            )
        })?;
        Ok(z)
    }

    fn block(&self, partition: usize, block: usize, z: &mut Assignment) -> Result<(), Defect> {
        let challenge = &self.partitions[partition][block];
        let [comm_c, comm_r_last] = self.roots(partition);
        let mut broken = Vec::new();
        let mut reach = |what: &'static str, found: Scalar, root: Scalar| {
            broken.extend((found != root).then_some(what))
        };

        let data = z.field(challenge.comm_d_proofs.leaf.0);
        reach(
            "comm_d",
            open(z, Hash::Sha256, data, &challenge.comm_d_proofs.levels),
            self.input.comm_d.0,
        );
        for parent in challenge.parents() {
            let column: Vec<Scalar> = parent.column.rows.iter().map(|row| z.field(row.0)).collect();
            let leaf = poseidon::hash(z, &column);
            reach(
                "comm_c from a parent",
                open(z, Hash::Poseidon, leaf, &parent.inclusion_proof.levels),
                comm_c,
            );
        }

        let (node, own) =
            (challenge.comm_d_proofs.position(), &challenge.replica_column_proofs.c_x);
        z.bits(node, 64);
        let labels = (0..own.column.rows.len()).map(|layer| {
            let columns = challenge.parents().map(|parent| &parent.column.rows[..]);
            label(z, self.input.replica_id, layer, node, parent_labels(columns, layer))
        });
        let labels: Vec<Scalar> = labels.collect();
        let encoded = z.field(labels[labels.len() - 1] + data);
        reach(
            "comm_r_last",
            open(z, Hash::Poseidon, encoded, &challenge.comm_r_last_proof.levels),
            comm_r_last,
        );
        let leaf = poseidon::hash(z, &labels);
        reach("comm_c", open(z, Hash::Poseidon, leaf, &own.inclusion_proof.levels), comm_c);

        Defect::unless(broken.is_empty(), || {
            format!(
                "vanilla_proof is damaged: challenge {block} of partition {partition} does not lead to {}",
                broken[0]
            )
        })
    }

    fn aggregates(&self) -> bool {
        self.is_non_interactive() && !self.circuit_proofs
    }

    fn finish(&self, proof: Vec<u8>) -> Result<Vec<u8>> {
        if !self.aggregates() {
            return Ok(proof);
        }
        let Input { registered_proof, comm_r, seed, .. } = self.input;
        let _alone = AGGREGATION.lock();
        let (version, outputs) =
            (RegisteredAggregationProof::SnarkPackV2, [SealCommitPhase2Output { proof }]);
        seal::aggregate_seal_commit_proofs(
            registered_proof,
            version,
            &[comm_r.bytes()],
            &[seed],
            &outputs,
        )
    }

    fn verify(&self, proof: &[u8]) -> Result<bool> {
        let Input { registered_proof, comm_r, comm_d, seed, ticket, .. } = self.input;
        if self.is_non_interactive() && self.circuit_proofs {
            // For this type, `verify_seal` reads only an aggregate.
            return seal::verify_batch_seal(
                registered_proof,
                &[comm_r.bytes()],
                &[comm_d.bytes()],
                &[self.prover_id],
                &[self.sector.into()],
                &[ticket],
                &[seed],
                &[proof],
            );
        }
        let _alone = self.aggregates().then(|| AGGREGATION.lock());
        seal::verify_seal(
            registered_proof,
            comm_r.bytes(),
            comm_d.bytes(),
            self.prover_id,
            self.sector.into(),
            ticket,
            seed,
            proof,
        )
    }
}
