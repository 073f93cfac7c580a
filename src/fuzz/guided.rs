//! The same targets under libFuzzer. `load-tests/fuzz` builds this with counters of coverage, and runs it.
#![allow(unsafe_code)]

use std::{
    cell::OnceCell,
    env,
    ffi::{CString, c_char, c_int},
    fs,
    path::Path,
    slice,
};

use clap::ValueEnum;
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

unsafe extern "C" {
    fn LLVMFuzzerRunDriver(
        count: *mut c_int,
        arguments: *mut *const *const c_char,
        run: unsafe extern "C" fn(*const u8, usize) -> c_int,
    ) -> c_int;
    fn LLVMFuzzerMutate(input: *mut u8, size: usize, room: usize) -> usize;
}

thread_local!(static READER: OnceCell<Reader> = const { OnceCell::new() });

/// A panic cannot leave this function, so it aborts, and libFuzzer saves the input.
unsafe extern "C" fn run(input: *const u8, size: usize) -> c_int {
    // SAFETY: libFuzzer lends that many bytes.
    let input = unsafe { slice::from_raw_parts(input, size) };
    READER.with(|read| read.get().unwrap()(input));
    0
}

/// Most changes to the bytes of JSON only break its syntax.
#[unsafe(export_name = "LLVMFuzzerCustomMutator")]
unsafe extern "C" fn mutate(input: *mut u8, size: usize, room: usize, seed: u32) -> usize {
    // SAFETY: libFuzzer lends `room` bytes, of which the first `size` are the input.
    unsafe {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed.into());
        match changed_json(slice::from_raw_parts(input, size), rng) {
            Some(changed) if changed.len() <= room => {
                input.copy_from(changed.as_ptr(), changed.len());
                changed.len()
            }
            _ => LLVMFuzzerMutate(input, size, room),
        }
    }
}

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

#[test]
fn no_input_breaks_the_parser() {
    let [name, corpus, flags] =
        ["TARGET", "CORPUS", "FLAGS"].map(|name| env::var(format!("PROOFD_FUZZ_{name}")).unwrap());
    let Target { seeds, read } = target(&name);
    for (index, seed) in seeds.iter().enumerate() {
        assert!(read(seed));
        fs::write(Path::new(&corpus).join(format!("seed-{index}")), seed).unwrap();
    }
    assert!(READER.with(|reader| reader.set(read).is_ok()));

    let longest = format!("-max_len={}", 2 * seeds.iter().map(Vec::len).max().unwrap());
    let words = ["fuzz", &longest].into_iter().chain(flags.lines());
    let words: Vec<CString> = words.map(|word| CString::new(word).unwrap()).collect();
    let words: Vec<*const c_char> = words.iter().map(|word| word.as_ptr()).collect();
    // SAFETY: the arguments are that many strings, which outlive the call.
    let code = unsafe { LLVMFuzzerRunDriver(&mut (words.len() as _), &mut words.as_ptr(), run) };
    assert_eq!(code, 0);
}
