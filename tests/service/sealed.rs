//! A 2 KiB sector that upstream really seals, updates and proves storage of. Upstream's verifier
//! judges each proof again here, with inputs that proofd never saw.
//!
//! A PoRep and a SnapDeals take a CPU long, so those that are proved here also serve as the tests of
//! the Lotus worker with real proofs. The PoRep's job serves the damocles processor too.

use std::collections::BTreeMap;

use cid::{Cid, multihash::Multihash};
use filecoin_proofs_api::{
    PrivateReplicaInfo, PublicReplicaInfo, RegisteredPoStProof, post,
    seal::{self, SealPreCommitPhase2Output},
    update,
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    damocles::Processor,
    lotus_miner::Miner,
    sector::{PROVER, SEAL, Sector, TICKET, UPDATE},
    support::{Server, decode, encode},
};

const SECTOR: u64 = 7;
const SEED: [u8; 32] = [5; 32];

/// The proof that a Lotus miner gets for a call with these parameters after the sector.
fn through_lotus(server: &Server, method: &str, params: &[Value]) -> Vec<u8> {
    let (miner, data) = (Miner::start(), TempDir::new().unwrap());
    let worker = miner.joined_by(&mut miner.worker_command(&server.url, data.path()));
    let sector = json!({"ID": {"Miner": 1000, "Number": SECTOR}, "ProofType": 5});
    let (_, result) = miner.result_of(&worker.call(method, [&[sector], params].concat().into()));
    assert_eq!(result[2], Value::Null);
    decode(&result[1])
}

/// A commitment as Lotus writes it, with the codec and hash of a replica or of unsealed data.
pub fn cid(commitment: [u8; 32], is_sealed: bool) -> Value {
    let (codec, hash) = if is_sealed { (0xf102, 0xb401) } else { (0xf101, 0x1012) };
    json!({"/": Cid::new_v1(codec, Multihash::wrap(hash, &commitment).unwrap()).to_string()})
}

#[test]
fn its_porep_verifies() {
    let sector = Sector::seal(SECTOR);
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
    let (server, c1out) = (Server::start(&[]), serde_json::to_string(&vanilla.unwrap()).unwrap());
    let proof = through_lotus(&server, "SealCommit2", &[encode(&c1out)]);

    // The same request finds the same job. A `Value` would put the fields of `c1out` in another order.
    let task = format!(
        r#"{{"c1out":{c1out},"prover_id":{PROVER:?},"sector_id":{SECTOR},"miner_id":1000}}"#
    );
    assert_eq!(Processor::start("c2", &server.url, &[]).process(task), Ok(json!({"proof": proof})));
    let jobs = server.get("/proofs?request_id=s-t01000-7&sector_number=7").body["jobs"].take();
    assert_eq!(jobs.as_array().unwrap().len(), 1);

    let verify = |seed| {
        seal::verify_seal(SEAL, comm_r, comm_d, PROVER, SECTOR.into(), TICKET, seed, &proof)
            .unwrap()
    };
    assert!(verify(SEED) && !verify([6; 32]));
}

#[test]
fn its_update_verifies() {
    let sector = Sector::seal(SECTOR);
    let [key, key_cache, new, new_cache] =
        ["replica", "cache", "new", "new-cache"].map(|name| sector.path(name));
    let encoded = sector.update();
    let (old, r_new, d_new) = (sector.commitments.comm_r, encoded.comm_r_new, encoded.comm_d_new);
    let vanilla = update::generate_partition_proofs(
        UPDATE, old, r_new, d_new, &key, &key_cache, &new, &new_cache,
    )
    .unwrap();
    let (server, partitions) = (Server::start(&[]), vanilla.iter().map(|partition| &partition.0));

    let encoded = partitions.map(encode).collect();
    let params = [cid(old, true), cid(r_new, true), cid(d_new, false), encoded];
    let proof = through_lotus(&server, "ProveReplicaUpdate2", &params);
    assert!(update::verify_empty_sector_update_proof(UPDATE, &proof, old, r_new, d_new).unwrap());
}

#[test]
fn its_window_post_verifies_and_upstream_proves_it_with_our_key() {
    const POST: RegisteredPoStProof = RegisteredPoStProof::StackedDrgWindow2KiBV1_2;
    let (sector, id) = (Sector::seal(SECTOR), SECTOR.into());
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
