//! Upstream's circuits: the names of their keys, and their matrices.

use anyhow::Result;
use blstrs::Scalar;
use clap::ValueEnum;
use ff::PrimeField;
use filecoin_proofs::{DefaultPieceHasher, parameters};
use storage_proofs_core::{
    compound_proof::CompoundProof, merkle::MerkleTreeTrait, parameter_cache::CacheableParameters,
};
use storage_proofs_porep::stacked::{Challenges, StackedCompound};
use storage_proofs_post::fallback::{self, FallbackPoStCompound};
use storage_proofs_update::{
    EmptySectorUpdateCircuit, EmptySectorUpdateCompound, constants::TreeRHasher,
};

use super::{Circuit, Kind, ProofType, SectorSize};
use crate::r1cs::{self, Matrices, Prefix};

/// Calls a function that is generic over the shape of a sector's trees C and R.
macro_rules! with_tree {
    ($size:expr, $function:ident($($argument:expr),*)) => {
        match $size {
            $crate::filecoin::SectorSize::GiB32 => $function::<filecoin_proofs::SectorShape32GiB>($($argument),*),
            $crate::filecoin::SectorSize::GiB64 => $function::<filecoin_proofs::SectorShape64GiB>($($argument),*),
            _ => $function::<filecoin_proofs::SectorShapeBase>($($argument),*),
        }
    };
}
pub(super) use with_tree;

pub trait Tree: MerkleTreeTrait<Hasher = TreeRHasher> + 'static {}
impl<T: MerkleTreeTrait<Hasher = TreeRHasher> + 'static> Tree for T {}

/// How a PoSt's circuit sees it. A WinningPoSt is its one sector many times, with a challenge each.
pub(super) fn post_params(proof_type: ProofType) -> fallback::PublicParams {
    let config = proof_type.post().as_v1_config();
    let params = match proof_type.circuit.kind {
        Kind::WinningPost => {
            parameters::winning_post_public_params::<filecoin_proofs::SectorShapeBase>(&config)
        }
        _ => parameters::window_post_public_params::<filecoin_proofs::SectorShapeBase>(&config),
    };
    params.expect("a registered PoSt type has parameters")
}

pub(super) fn snap_params(size: SectorSize) -> storage_proofs_update::PublicParams {
    storage_proofs_update::PublicParams::from_sector_size(size.bytes())
}

/// Synthesises one challenge. The others differ only in which bits of which digest they read.
pub(super) fn snap_matrices<T: Tree>(circuit: EmptySectorUpdateCircuit<T>) -> Result<Matrices> {
    let params = &circuit.pub_params;
    let (count, bits) =
        (params.challenge_count, params.challenge_bit_len - params.partition_bit_len);
    let per_digest = Scalar::CAPACITY as usize / bits;
    let namespace = |challenge: usize| format!("get_challenge_high_bits (c_index={challenge})");
    let prefix = Prefix::record(circuit, Some(&namespace(1)))?;
    let first_bit = |challenge: usize| {
        let digest = prefix.first_private(&format!("digest_{}_bits", challenge / per_digest))?;
        Ok(digest + challenge % per_digest * bits)
    };
    let first_bits: Vec<usize> = (0..count).map(first_bit).collect::<Result<_>>()?;
    prefix.repeated(&namespace(0), count, |challenge, variable| {
        let bit = variable.checked_sub(first_bits[0]).filter(|&bit| bit < bits);
        bit.map_or(variable, |bit| first_bits[challenge] + bit)
    })
}

impl Circuit {
    pub fn all() -> impl Iterator<Item = Self> {
        Kind::value_variants().iter().flat_map(|&kind| {
            SectorSize::value_variants().iter().map(move |&size| Self { kind, size })
        })
    }

    /// Upstream's name for the key, without its version and extension.
    pub fn identifier(self) -> Result<String> {
        // `RegisteredUpdateProof::circuit_identifier` gives the PoRep's name.
        fn snap<T: Tree>(size: SectorSize) -> String {
            EmptySectorUpdateCompound::<T>::cache_identifier(&snap_params(size))
        }
        match self.kind {
            Kind::Porep => ProofType::current(self).seal().circuit_identifier(),
            Kind::Snap => Ok(with_tree!(self.size, snap(self.size))),
            Kind::WindowPost | Kind::WinningPost => {
                ProofType::current(self).post().circuit_identifier()
            }
        }
    }

    pub fn matrices(self) -> Result<Matrices> {
        fn record<T: Tree>(circuit: Circuit) -> Result<Matrices> {
            let proof_type = ProofType::current(circuit);
            Ok(match circuit.kind {
                Kind::Porep => {
                    let mut params =
                        parameters::public_params::<T>(&proof_type.seal().as_v1_config())?;
                    let challenges = params.challenges.num_challenges_per_partition();
                    params.challenges = Challenges::new_interactive(1);
                    r1cs::record(
                        StackedCompound::<T, DefaultPieceHasher>::blank_circuit(&params),
                        challenges,
                    )?
                }
                Kind::Snap => snap_matrices(EmptySectorUpdateCompound::<T>::blank_circuit(
                    &snap_params(circuit.size),
                ))?,
                Kind::WindowPost | Kind::WinningPost => {
                    let params = post_params(proof_type);
                    let one_sector = fallback::PublicParams { sector_count: 1, ..params };
                    r1cs::record(
                        FallbackPoStCompound::<T>::blank_circuit(&one_sector),
                        params.sector_count,
                    )?
                }
            })
        }
        with_tree!(self.size, record(self))
    }
}
