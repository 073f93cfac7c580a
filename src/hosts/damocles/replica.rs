//! Makes one sector's vanilla proof from its files, and tells their faults from the process's trouble.

use std::{fs, io, iter, panic, path::PathBuf};

use anyhow::{Context, Error, Result, anyhow, ensure};
use blstrs::Scalar;
use filecoin_hashers::{Domain, HashFunction, poseidon::PoseidonFunction};
use filecoin_proofs::{StoreConfig, with_shape};
use filecoin_proofs_api::{PrivateReplicaInfo, post};
use serde::Deserialize;
use storage_proofs_core::{
    cache_key::CacheKey,
    merkle::get_base_tree_count,
    settings::SETTINGS,
    util::{NODE_SIZE, default_rows_to_discard},
};
use storage_proofs_porep::stacked::PersistentAux;

use crate::{
    filecoin::{ProofType, SectorSize},
    hosts::readers::{self, Unread},
};

/// The arity of a replica's base trees.
const ARITY: usize = 8;

/// Fails if any of upstream's settings is bad. Upstream reads them when it first needs one, and panics
/// then on a bad one. Amid a task, that would look like damage to every sector.
pub fn check_upstream_settings() -> Result<()> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let read = panic::catch_unwind(|| SETTINGS.rows_to_discard);
    panic::set_hook(hook);
    read.map(drop).map_err(|cause| {
        let cause = cause.downcast_ref::<String>().map_or("", String::as_str);
        anyhow!("a FIL_PROOFS_* variable or rust-fil-proofs.config.toml is wrong: {cause}")
    })
}

#[derive(Clone, Deserialize)]
pub struct SealedSector {
    pub sector_id: u64,
    comm_r: [u8; 32],
    cache_dir: PathBuf,
    sealed_file: PathBuf,
}

/// A sector's trees were made with another `FIL_PROOFS_ROWS_TO_DISCARD` than this process has.
#[derive(Debug, thiserror::Error)]
#[error("the trees in {cache_dir:?} need FIL_PROOFS_ROWS_TO_DISCARD={found}, and it is {expected}")]
pub struct OtherRows {
    cache_dir: PathBuf,
    found: usize,
    expected: usize,
}

fn is_shortage(error: &Error) -> bool {
    error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>()).any(readers::is_shortage)
}

/// How many base trees a replica has. Each is one file.
fn tree_count(size: SectorSize) -> usize {
    with_shape!(size.bytes(), get_base_tree_count)
}

/// How many rows above the leaves are left out of a base tree's file of this length.
fn discarded_rows(leaves: usize, file_bytes: u64) -> Option<usize> {
    let rows = iter::successors(Some(leaves / ARITY), |&row| (row > 1).then_some(row / ARITY));
    let rows: Vec<usize> = rows.collect();
    let bytes_without = |count: usize| (NODE_SIZE * rows[count..].iter().sum::<usize>()) as u64;
    (0..rows.len()).find(|&count| bytes_without(count) == file_bytes)
}

impl SealedSector {
    /// Makes the sector's vanilla proof for the challenged `leaves`. Blocks for as long as the sector's
    /// storage does, and so do the current rayon pool's threads.
    pub fn vanilla_proof(&self, proof_type: ProofType, leaves: &[u64]) -> Result<Vec<u8>, Unread> {
        let blame = |error| match is_shortage(&error) {
            true => Unread::Shortage(error),
            false => Unread::Faulty(error),
        };
        let size = proof_type.circuit.size;
        self.check_commitment().map_err(blame)?;
        let tree_bytes = self.check_trees(size).map_err(blame)?;
        self.generate(proof_type, leaves).map_err(|error| {
            let tree_leaves = size.nodes() / tree_count(size);
            let expected = default_rows_to_discard(tree_leaves, ARITY);
            match discarded_rows(tree_leaves, tree_bytes) {
                Some(found) if found != expected && !is_shortage(&error) => {
                    let cache_dir = self.cache_dir.clone();
                    Unread::Faulty(OtherRows { cache_dir, found, expected }.into())
                }
                _ => blame(error),
            }
        })
    }

    fn generate(&self, proof_type: ProofType, leaves: &[u64]) -> Result<Vec<u8>> {
        let (cache, sealed) = (self.cache_dir.clone(), self.sealed_file.clone());
        // Upstream's own check of the sealed file would hide the cause of a failure.
        fs::metadata(&sealed).with_context(|| format!("cannot read {sealed:?}"))?;
        // Upstream's error does not always name the file, and it panics on some damage.
        let generate = || {
            let (proof_type, id) = (proof_type.post(), self.sector_id.into());
            let replica = PrivateReplicaInfo::new(proof_type, self.comm_r, cache, sealed);
            post::generate_single_vanilla_proof(proof_type, id, &replica, leaves)
        };
        let proof = panic::catch_unwind(generate).unwrap_or_else(|_| Err(anyhow!("it is damaged")));
        proof.with_context(|| format!("in {:?} or {:?}", self.sealed_file, self.cache_dir))
    }

    /// Checks that the roots in `p_aux` hash to `comm_r`. Upstream's vanilla proof only checks the
    /// files against those roots, and checking the rest here lets one answer list every faulty sector.
    fn check_commitment(&self) -> Result<()> {
        let path = self.cache_dir.join(CacheKey::PAux.to_string());
        let bytes = fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
        let PersistentAux::<Scalar> { comm_c, comm_r_last } =
            bincode::deserialize(&bytes).with_context(|| format!("{path:?} is damaged"))?;
        ensure!(
            PoseidonFunction::hash2(&comm_c.into(), &comm_r_last.into()).into_bytes()
                == self.comm_r,
            "comm_r is not the hash of the roots in {path:?}"
        );
        Ok(())
    }

    /// Checks that every base tree has its file, since upstream would create a missing one. Returns the
    /// length of the last file.
    fn check_trees(&self, size: SectorSize) -> Result<u64> {
        let (name, count) = (CacheKey::CommRLastTree.to_string(), tree_count(size));
        (0..count).try_fold(0, |_, index| {
            let name = if count == 1 { name.clone() } else { format!("{name}-{index}") };
            let path = StoreConfig::data_path(&self.cache_dir, &name);
            Ok(fs::metadata(&path).with_context(|| format!("cannot read {path:?}"))?.len())
        })
    }
}
