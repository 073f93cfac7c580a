//! A 2 KiB sector that upstream really seals, updates and proves storage of. Upstream's verifier
//! judges each proof again here, with inputs that proofd never saw.

use std::{collections::BTreeMap, fs, io::Cursor, path::PathBuf};

use filecoin_proofs_api::{
    PieceInfo, PrivateReplicaInfo, PublicReplicaInfo, RegisteredPoStProof, RegisteredSealProof,
    RegisteredUpdateProof, UnpaddedBytesAmount, post,
    seal::{self, SealPreCommitPhase2Output},
    update,
};
use serde_json::json;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, encode};

const SEAL: RegisteredSealProof = RegisteredSealProof::StackedDrg2KiBV1_1;
const SECTOR: u64 = 7;
const TICKET: [u8; 32] = [3; 32];
const SEED: [u8; 32] = [5; 32];
/// Of miner 1000.
const PROVER: [u8; 32] = {
    let mut id = [0; 32];
    (id[0], id[1]) = (0xe8, 0x07);
    id
};

struct Sector {
    dir: TempDir,
    pieces: [PieceInfo; 1],
    commitments: SealPreCommitPhase2Output,
}

fn stage(dir: &TempDir, name: &str, byte: u8) -> [PieceInfo; 1] {
    let file = fs::File::create(dir.path().join(name)).unwrap();
    [seal::write_and_preprocess(SEAL, Cursor::new([byte; 2032]), file, UnpaddedBytesAmount(2032))
        .unwrap()
        .0]
}

impl Sector {
    fn seal() -> Self {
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
            SECTOR.into(),
            TICKET,
            &pieces,
        )
        .unwrap();
        let commitments = seal::seal_pre_commit_phase2(labels, &cache, &replica).unwrap();
        Self { dir, pieces, commitments }
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }
}

#[test]
fn its_porep_verifies() {
    let sector = Sector::seal();
    let SealPreCommitPhase2Output { comm_r, comm_d, .. } = sector.commitments;
    let (cache, replica) = (sector.path("cache"), sector.path("replica"));
    let vanilla = seal::seal_commit_phase1(
        cache,
        replica,
        PROVER,
        SECTOR.into(),
        TICKET,
        SEED,
        sector.commitments.clone(),
        &sector.pieces,
    );
    let proof = Server::start(&[]).prove(json!({
        "kind": "porep", "registered_proof": SEAL, "miner_id": 1000, "sector_number": SECTOR,
        "vanilla_proof": encode(serde_json::to_vec(&vanilla.unwrap()).unwrap()),
    }));
    let verify = |seed| {
        seal::verify_seal(SEAL, comm_r, comm_d, PROVER, SECTOR.into(), TICKET, seed, &proof)
            .unwrap()
    };
    assert!(verify(SEED) && !verify([6; 32]));
}

#[test]
fn its_update_verifies() {
    const UPDATE: RegisteredUpdateProof = RegisteredUpdateProof::StackedDrg2KiBV1;
    let sector = Sector::seal();
    let [key, key_cache, new, new_cache, data] =
        ["replica", "cache", "new", "new-cache", "data"].map(|name| sector.path(name));
    fs::create_dir(&new_cache).unwrap();
    fs::write(&new, [0; 2048]).unwrap();
    let pieces = stage(&sector.dir, "data", 0x5a);
    let encoded = update::empty_sector_update_encode_into(
        UPDATE, &new, &new_cache, &key, &key_cache, &data, &pieces,
    )
    .unwrap();
    let (old, r_new, d_new) = (sector.commitments.comm_r, encoded.comm_r_new, encoded.comm_d_new);
    let vanilla = update::generate_partition_proofs(
        UPDATE, old, r_new, d_new, &key, &key_cache, &new, &new_cache,
    )
    .unwrap();
    let proof = Server::start(&[]).prove(json!({
        "kind": "snap", "registered_proof": UPDATE, "miner_id": 1000, "sector_number": SECTOR,
        "comm_r_old": hex::encode(old), "comm_r_new": hex::encode(r_new), "comm_d_new": hex::encode(d_new),
        "vanilla_proofs": vanilla.iter().map(|partition| encode(&partition.0)).collect::<Vec<_>>(),
    }));
    assert!(update::verify_empty_sector_update_proof(UPDATE, &proof, old, r_new, d_new).unwrap());
}

#[test]
fn its_window_post_verifies_and_upstream_proves_it_with_our_key() {
    const POST: RegisteredPoStProof = RegisteredPoStProof::StackedDrgWindow2KiBV1_2;
    let (sector, id) = (Sector::seal(), SECTOR.into());
    // The chain's randomness, before and after it loses its top two bits.
    let (drawn, mut randomness) = ([0xff; 32], [0xff; 32]);
    randomness[31] = 0x3f;
    let challenges =
        post::generate_fallback_sector_challenges(POST, &randomness, &[id], PROVER).unwrap();
    let replica = PrivateReplicaInfo::new(
        POST,
        sector.commitments.comm_r,
        sector.path("cache"),
        sector.path("replica"),
    );
    let vanilla =
        post::generate_single_vanilla_proof(POST, id, &replica, &challenges[&id]).unwrap();

    let ours = Server::start(&[]).prove(json!({
        "kind": "window_post", "registered_proof": POST, "miner_id": 1000,
        "randomness": hex::encode(drawn), "vanilla_proofs": [encode(&vanilla)],
    }));
    let upstreams = post::generate_window_post_with_vanilla(POST, &randomness, PROVER, &[vanilla])
        .unwrap()
        .remove(0)
        .1;
    let public = BTreeMap::from([(id, PublicReplicaInfo::new(POST, sector.commitments.comm_r))]);
    for proof in [ours, upstreams] {
        assert!(post::verify_window_post(&randomness, &[(POST, &proof)], &public, PROVER).unwrap());
    }
}
