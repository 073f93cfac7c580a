//! The library's API, as another crate uses it.

use std::{fs, sync::LazyLock};

use proofd::{Device, ErrorKind, Keys, Prover};

use crate::support::{PARAMS, decode, encode, generate, sample};

fn prover(keys: Keys, memory_limit: u64) -> Prover {
    LazyLock::force(&PARAMS);
    Prover::open(keys, Device::Cpu { memory_limit }).unwrap()
}

#[test]
fn one_prover_proves_different_requests_in_turn() {
    let mut prover = prover(Keys::Development, 1 << 30);
    for (flags, partitions) in [("--sectors 3", 2), ("--seed 1", 1)] {
        let request = sample(&format!("--kind window_post {flags}")).to_string();
        assert_eq!(prover.prove(request.as_bytes()).unwrap().len(), 192 * partitions);
    }
}

#[test]
fn an_error_says_what_it_is_about() {
    let sound = sample("--kind window_post");
    let (mut damaged, mut bytes) = (sound.clone(), decode(&sound["vanilla_proofs"][0]));
    bytes[8] ^= 1;
    damaged["vanilla_proofs"][0] = encode(bytes);
    for (mut prover, request, kind, cause) in [
        (prover(Keys::Development, 1 << 30), "{".into(), ErrorKind::Request, "ends early"),
        (prover(Keys::Development, 1 << 30), damaged.to_string(), ErrorKind::Request, "sector"),
        (prover(Keys::Development, 1 << 20), sound.to_string(), ErrorKind::Device, "needs"),
        (prover(Keys::Network, 1 << 30), sound.to_string(), ErrorKind::Key, "not the network's"),
    ] {
        let error = prover.prove(request.as_bytes()).unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(cause), "{error:?}");
    }
    let missing = Prover::open(Keys::Network, Device::Gpu { number: 99, memory_limit: None });
    assert_eq!(missing.unwrap_err().kind(), ErrorKind::Device);
}

#[test]
fn a_damaged_derived_key_gives_way_to_the_public_one() {
    // No other test minds such a file beside this key: a service falls back from it too.
    let (size, mut prover) = ("--sector-size=8MiB", prover(Keys::Development, 1 << 30));
    let [public] = generate(&PARAMS, &["--kind=window_post", size]).try_into().unwrap();
    fs::write(public.with_extension("derived"), "damaged").unwrap();
    let request = sample(&format!("--kind window_post {size}")).to_string();
    assert_eq!(prover.prove(request.as_bytes()).unwrap().len(), 192);
    fs::remove_file(public.with_extension("derived")).unwrap();
}

#[test]
fn a_derived_key_proves_without_its_public_one() {
    // No other test has a key of this size. The first run leaves only the derived key to later ones.
    let (size, mut prover) = ("--sector-size=512MiB", prover(Keys::Development, 1 << 30));
    let derived = generate(&PARAMS, &["--kind=window_post", size, "--derived"]).pop().unwrap();
    let [public, vk] = ["params", "vk"].map(|extension| derived.with_extension(extension));
    let _ = (fs::remove_file(&public), fs::remove_file(vk));
    let request = sample(&format!("--kind window_post {size}")).to_string();
    assert_eq!(prover.prove(request.as_bytes()).unwrap().len(), 192);
    assert!(!public.exists());
}
