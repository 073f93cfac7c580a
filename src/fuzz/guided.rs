//! The same targets under libFuzzer. `load-tests/fuzz` builds this with counters of coverage, and runs it.
//! libFuzzer's `main` then takes the place of the test harness's.

use std::{cell::OnceCell, env, fs, path::Path};

use clap::ValueEnum;
use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::{
    Reader, Target, changed_json,
    keys::{ToyKey, aggregation_keys},
    requests::{bodies, saved_files, vanilla_proofs},
};
use crate::{
    api::grpc,
    filecoin::{Kind, ProofType},
};

thread_local!(static READER: OnceCell<Reader> = const { OnceCell::new() });

fuzz_target!(init: prepare(), |input: &[u8]| {
    READER.with(|read| read.get().unwrap()(input));
});

// Most changes to the bytes of JSON only break its syntax.
fuzz_mutator!(|buffer: &mut [u8], size: usize, room: usize, seed: u32| {
    match changed_json(&buffer[..size], &mut ChaCha8Rng::seed_from_u64(seed.into())) {
        Some(changed) if changed.len() <= room => {
            buffer[..changed.len()].copy_from_slice(&changed);
            changed.len()
        }
        _ => fuzzer_mutate(buffer, size, room),
    }
});

fn target(name: &str) -> Target {
    let toy = |blocks: &str| ToyKey::new(blocks.parse().unwrap());
    match name.split_once(':').unwrap_or((name, "0")) {
        ("body", _) => bodies(),
        ("grpc", _) => grpc::fuzz::submissions(),
        ("saved", _) => saved_files(),
        ("key", blocks) => toy(blocks).public_keys(),
        ("derived", blocks) => toy(blocks).derived_keys(),
        ("unfinished", blocks) => toy(blocks).unfinished_keys(),
        ("aggregation", _) => aggregation_keys(),
        (kind, proof_type) => {
            let kind = Kind::from_str(kind, false).unwrap();
            vanilla_proofs(ProofType::find(kind, proof_type).unwrap())
        }
    }
}

/// Chooses the target, and adds its seeds to the corpus.
fn prepare() {
    let [name, corpus] =
        ["TARGET", "CORPUS"].map(|name| env::var(format!("PROOFD_FUZZ_{name}")).unwrap());
    let Target { seeds, read } = target(&name);
    for (index, seed) in seeds.iter().enumerate() {
        assert!(read(seed));
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
    assert!(READER.with(|reader| reader.set(read).is_ok()));
}
