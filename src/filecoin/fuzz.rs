//! Seeded fuzzing of all that is parsed: no input makes a parser panic, or ask for more memory at
//! once than the input's own size allows. `PROOFD_FUZZ_CASES` sets the cases of each test.

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use super::{Circuit, Kind, ProofType, Request, SectorSize, sample::Sample};
use crate::{
    backend::cpu::Cpu,
    groth16::{KeyFile, Need, Plan, generate},
    r1cs::{Assignment, record, reference::Toy},
};

/// What does not depend on the input, such as the block that shows whether a sector is bad.
const FIXED_BYTES: usize = 128 << 10;

thread_local!(static LARGEST: Cell<usize> = const { Cell::new(0) });

struct Watching;

#[global_allocator]
static ALLOCATOR: Watching = Watching;

fn note(bytes: usize) {
    LARGEST.set(LARGEST.get().max(bytes));
}

#[allow(unsafe_code)]
// SAFETY: every call goes to the system's allocator as it came.
unsafe impl GlobalAlloc for Watching {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        note(layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, bytes: usize) -> *mut u8 {
        note(bytes);
        // SAFETY: the caller's promise.
        unsafe { System.realloc(block, layout, bytes) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(block, layout) }
    }
}

/// Runs a parser. A buffer that doubles as it fills may come to twice the input, and none to more.
fn frugally<T>(input: &[u8], parse: impl FnOnce() -> T) -> T {
    LARGEST.set(0);
    let value = parse();
    assert!(
        LARGEST.get() <= 2 * input.len() + FIXED_BYTES,
        "{} bytes for {}",
        LARGEST.get(),
        input.len()
    );
    value
}

/// Runs seeded cases, each of which says whether its input was still read. Some must be, or the
/// changes would reach nothing past the first check.
fn fuzz(case: impl Fn(&mut ChaCha8Rng) -> bool) {
    let cases = std::env::var("PROOFD_FUZZ_CASES").map_or(400, |cases| cases.parse().unwrap());
    let run = |&seed: &u64| {
        let outcome = catch_unwind(AssertUnwindSafe(|| case(&mut ChaCha8Rng::seed_from_u64(seed))));
        outcome.unwrap_or_else(|_| panic!("in the case with seed {seed}"))
    };
    let read = (0..cases).filter(run).count() as u64;
    assert!(0 < read && read < cases, "{read} of {cases} were read");
}

fn change_bytes(bytes: &mut Vec<u8>, rng: &mut ChaCha8Rng) {
    // Lengths, tags and indices are small numbers, which hashes hardly ever hold.
    let small = |&at: &usize| bytes[at..at + 4].iter().filter(|&&byte| byte == 0).count() >= 3;
    let numbers: Vec<usize> = (0..bytes.len() - 8).filter(small).collect();
    let at = match numbers.choose(rng) {
        Some(&number) if rng.gen_bool(0.6) => number,
        _ => rng.gen_range(0..bytes.len() - 8),
    };
    let edge = *[0, 1, 2, 7, 8, 1 << 16, 1 << 24, 1 << 31, u32::MAX.into(), 1 << 63, u64::MAX]
        .choose(rng)
        .unwrap();
    let end = rng.gen_range(at..bytes.len().min(at + 700));
    match rng.gen_range(0..7) {
        0 => bytes[at] ^= 1 << rng.gen_range(0..8),
        1 | 2 => bytes[at..at + 8].copy_from_slice(&edge.to_le_bytes()),
        3 => bytes[at..at + 4].copy_from_slice(&(edge as u32).to_be_bytes()),
        4 => bytes.truncate(at),
        5 => drop(bytes.drain(at..end)),
        _ => drop(bytes.splice(at..at, bytes[at..end].to_vec())),
    }
}

fn change_json(value: &mut Value, rng: &mut ChaCha8Rng) {
    let deeper = rng.gen_bool(0.85);
    match value {
        Value::Array(items) if !items.is_empty() => match (rng.gen_range(0..items.len()), deeper) {
            (at, true) => change_json(&mut items[at], rng),
            (at, false) if rng.r#gen() => items.push(items[at].clone()),
            (at, false) => items.truncate(at),
        },
        Value::Object(fields) if deeper => {
            let largest =
                fields.keys().position(|name| name == "vanilla_proofs").filter(|_| rng.r#gen());
            let at = largest.unwrap_or(rng.gen_range(0..fields.len()));
            change_json(fields.values_mut().nth(at).unwrap(), rng)
        }
        _ => {
            let number = json!(rng.gen_range(0..20));
            let others = json!([
                number,
                number,
                number,
                -1,
                0.5,
                u32::MAX,
                u64::MAX,
                null,
                "",
                "f0",
                [],
                {},
                vec![0; 9000]
            ]);
            *value = others.as_array().unwrap().choose(rng).unwrap().clone();
        }
    }
}

fn fuzz_requests(kind: Kind) {
    let sample = Sample::new(ProofType::current(Circuit { kind, size: SectorSize::KiB2 }), 0);
    let clean = sample.request().unwrap();
    // What is computed once for the process is no part of any input's cost.
    Request::parse(&clean).unwrap().statement.need().unwrap();
    fuzz(|rng| {
        let mut request: Value = serde_json::from_slice(&clean).unwrap();
        let text = request
            .pointer_mut(if kind == Kind::Porep { "/vanilla_proof" } else { "/vanilla_proofs/0" })
            .unwrap();
        let mut vanilla = BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap();
        let layer = rng.gen_range(0..8);
        if layer > 2 && kind == Kind::Porep {
            let mut input = serde_json::from_slice(&vanilla).unwrap();
            change_json(&mut input, rng);
            vanilla = input.to_string().into();
        } else if layer > 1 {
            change_bytes(&mut vanilla, rng);
        }
        *text = BASE64_STANDARD.encode(vanilla).into();
        if layer == 1 {
            change_json(&mut request, rng);
        }
        let mut body = request.to_string().into_bytes();
        if layer == 0 {
            change_bytes(&mut body, rng);
        }
        let parsed = frugally(&body, || Request::parse(&body));
        assert!(parsed.as_ref().err().is_none_or(|error| error.to_string().len() < 1000));
        parsed.is_ok_and(|Request { statement, .. }| {
            let _ = statement.block(
                0,
                rng.gen_range(0..statement.blocks()),
                &mut Assignment::default(),
            );
            statement.head(0).is_ok()
        })
    });
}

#[test]
fn poreps() {
    fuzz_requests(Kind::Porep);
}

#[test]
fn snaps() {
    fuzz_requests(Kind::Snap);
}

#[test]
fn posts() {
    fuzz_requests(Kind::WindowPost);
    fuzz_requests(Kind::WinningPost);
}

#[test]
fn keys() {
    let (cpu, matrices) =
        (Cpu::new(0).unwrap(), Arc::new(record(Toy { seed: 1, blocks: 1 }, 1).unwrap()));
    let [public, derived] = [(); 2].map(|()| NamedTempFile::new().unwrap());
    generate(&cpu, &matrices, ChaCha8Rng::seed_from_u64(0), &mut public.as_file()).unwrap();
    let plan = || Plan::new(KeyFile::open(public.path())?, matrices.clone());
    plan().unwrap().derive(&cpu, derived.as_file(), derived.path(), drop).unwrap();
    let clean = [&public, &derived].map(|file| fs::read(file).unwrap());
    fuzz(|rng| {
        let (mut files, changed) = (clean.clone(), rng.gen_range(0..2));
        change_bytes(&mut files[changed], rng);
        fs::write(&public, &files[0]).unwrap();
        fs::write(&derived, &files[1]).unwrap();
        let opened = frugally(&files[changed], || {
            if changed == 0 { plan() } else { plan()?.with_derived(derived.path()) }
        });
        let need = Need { size: 0, witness_bytes: 0, batch: 1, matrix_bytes: 0 };
        opened.and_then(|plan| plan.load(&cpu, plan.lay_out(need, u64::MAX).unwrap().0)).is_ok()
    });
}
