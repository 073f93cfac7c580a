//! Every kind and version. A job succeeds only once upstream's verifier has accepted its proof.

use serde_json::{Value, json};

use crate::support::{Server, decode, sample};

#[track_caller]
fn assert_within_capacity(prover: &Value) {
    let [peak, capacity] =
        ["peak_reserved_bytes", "capacity_bytes"].map(|field| prover[field].as_u64().unwrap());
    assert!(0 < peak && peak <= capacity, "{prover}");
}

/// `sealed.rs` proves the current version, and `command_line.rs` the synthetic one.
#[test]
#[ignore = "it takes a minute of one core: run it on a GPU"]
fn the_first_porep_proves() {
    assert_eq!(Server::start(&[]).prove(sample("--registered-proof StackedDrg2KiBV1")).len(), 192);
}

#[test]
#[ignore = "13 partitions take 12 minutes of one core: run it on a GPU"]
fn a_non_interactive_porep_comes_back_aggregated() {
    let server = Server::start(&[]);
    let request = sample("--registered-proof StackedDrg2KiBV1_2_Feat_NonInteractivePoRep");
    let job = server.ended(&server.post(request));
    assert_eq!(job["progress"], json!({"partitions_done": 13, "partitions": 13}), "{job}");
    let aggregate = bellperson::groth16::aggregate::AggregateProof::<blstrs::Bls12>::read(
        &decode(&job["proof"])[..],
    );
    assert_eq!(aggregate.unwrap().tmipp.gipa.nproofs, 16);
}

#[test]
fn window_posts_prove_whole_or_by_partition_in_both_versions() {
    let server = Server::start(&[]);
    for number in [5, 10] {
        let flags = format!("--kind window_post --registered-proof {number}");
        assert_eq!(server.prove(sample(&format!("{flags} --sectors 5"))).len(), 3 * 192);
        assert_eq!(server.prove(sample(&format!("{flags} --partition-index 0"))).len(), 192);
        assert_eq!(
            server.prove(sample(&format!("{flags} --partition-index 3 --sectors 1"))).len(),
            192
        );
    }
}

#[test]
fn sectors_may_be_unsorted_and_repeated() {
    let mut request = sample("--kind window_post --registered-proof 5 --sectors 4");
    let sectors = request["vanilla_proofs"].as_array_mut().unwrap();
    sectors.reverse();
    sectors.push(sectors[1].clone());
    assert_eq!(Server::start(&[]).prove(request).len(), 2 * 192);
}

#[test]
fn a_request_proves_in_the_forms_that_clients_write_and_is_blinded_afresh() {
    let (server, clean) = (Server::start(&[]), sample("--kind winning_post"));
    let mut other = clean.clone();
    other["registered_proof"] = 0.into();
    other["miner_id"] = "f01000".into();
    other["randomness"] =
        format!("0x{}", clean["randomness"].as_str().unwrap().to_uppercase()).into();
    other["priority"] = "low".into();
    other["deadline"] = "2030-01-01T00:00:00+02:00".into();
    let saved = format!("\u{feff}{other:#}\n").replace('\n', "\r\n");
    let (first, second) = (server.prove(clean), server.prove(saved));
    // A, B and C all differ.
    assert!(
        [0..48, 48..144, 144..192].into_iter().all(|point| first[point.clone()] != second[point])
    );
}

#[test]
fn several_provers_share_one_jobs_partitions() {
    let server = Server::start(&["--devices=0,0"]);
    assert_eq!(server.prove(sample("--kind window_post --sectors 24")).len(), 12 * 192);
    let provers = &server.get("/status").body["provers"];
    assert!(
        [0, 1].iter().all(|&i| provers[i]["resident_keys"] == json!(["2KiB WindowPoSt"])),
        "{provers}"
    );
}

#[test]
fn two_kinds_prove_in_turn_within_a_small_budget() {
    let server = Server::start(&["--backend=cpu", "--memory-limit=150MiB"]);
    for kind in ["window_post", "winning_post", "window_post"] {
        server.prove(sample(&format!("--kind {kind}")));
        let prover = server.prover(0);
        assert_within_capacity(&prover);
    }
}

#[test]
fn keys_are_evicted_or_refused_within_a_small_budget() {
    let limited = |bytes: u64| {
        Server::start(&["--backend=cpu", "--devices=0", &format!("--gpu-memory-limit={bytes}")])
    };
    let window = |size: &str| sample(&format!("--kind window_post --sector-size {size}"));
    let refusal = limited(1 << 20).refuses(window("8MiB"), "job_too_large", "of memory on CPU");
    let mut words = refusal["detail"].as_str().unwrap().split([' ', '(']);
    let needed: u64 = words.find_map(|word| word.parse().ok()).unwrap();

    // The larger key fits beside WinningPoSt's reserve, and the two keys together do not.
    let server = limited(needed * 3 / 2);
    for size in ["2KiB", "8MiB", "2KiB"] {
        server.prove(window(size));
        let prover = server.prover(0);
        assert_eq!(prover["resident_keys"], json!([format!("{size} WindowPoSt")]));
        assert_within_capacity(&prover);
    }
    let tiny = Server::start(&["--backend=cpu", "--memory-limit=32MiB"]);
    assert_eq!(tiny.prove(sample("--kind winning_post")).len(), 192);
    tiny.refuses(
        sample("--kind window_post --sectors 100"),
        "job_too_large",
        "bytes) of host memory",
    );
}
