//! A 2 KiB sector of miner 1000 that upstream really seals.

use std::{fs, io::Cursor, path::PathBuf};

use filecoin_proofs::EmptySectorUpdateEncoded;
use filecoin_proofs_api::{
    PieceInfo, RegisteredSealProof, RegisteredUpdateProof, UnpaddedBytesAmount,
    seal::{self, SealPreCommitPhase2Output},
    update,
};
use tempfile::TempDir;

use crate::support::PARAMS;

pub const SEAL: RegisteredSealProof = RegisteredSealProof::StackedDrg2KiBV1_1;
pub const UPDATE: RegisteredUpdateProof = RegisteredUpdateProof::StackedDrg2KiBV1;
pub const TICKET: [u8; 32] = [3; 32];
pub const PROVER: [u8; 32] = {
    let mut id = [0; 32];
    (id[0], id[1]) = (0xe8, 0x07);
    id
};

/// Its folder holds `cache` and `replica`.
pub struct Sector {
    pub number: u64,
    pub dir: TempDir,
    pub pieces: [PieceInfo; 1],
    pub commitments: SealPreCommitPhase2Output,
}

/// Writes a sector's worth of this byte, padded, to a new file.
fn stage(dir: &TempDir, name: &str, byte: u8) -> [PieceInfo; 1] {
    let file = fs::File::create(dir.path().join(name)).unwrap();
    [seal::write_and_preprocess(SEAL, Cursor::new([byte; 2032]), file, UnpaddedBytesAmount(2032))
        .unwrap()
        .0]
}

impl Sector {
    pub fn seal(number: u64) -> Self {
        std::sync::LazyLock::force(&PARAMS);
        let dir = TempDir::new().unwrap();
        let [cache, staged, replica] =
            ["cache", "staged", "replica"].map(|name| dir.path().join(name));
        fs::create_dir(&cache).unwrap();
        fs::write(&replica, []).unwrap();
        let pieces = stage(&dir, "staged", 0);
        let labels = seal::seal_pre_commit_phase1(
            SEAL,
            &cache,
            staged,
            &replica,
            PROVER,
            number.into(),
            TICKET,
            &pieces,
        )
        .unwrap();
        let commitments = seal::seal_pre_commit_phase2(labels, &cache, &replica).unwrap();
        Self { number, dir, pieces, commitments }
    }

    /// Updates it with data, as SnapDeals does. That adds `new-cache` and `new` to its folder.
    pub fn update(&self) -> EmptySectorUpdateEncoded {
        let [key, key_cache, new, new_cache, data] =
            ["replica", "cache", "new", "new-cache", "data"].map(|name| self.path(name));
        fs::create_dir(&new_cache).unwrap();
        fs::write(&new, [0; 2048]).unwrap();
        let pieces = stage(&self.dir, "data", 0x5a);
        update::empty_sector_update_encode_into(
            UPDATE, &new, &new_cache, &key, &key_cache, &data, &pieces,
        )
        .unwrap()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}
