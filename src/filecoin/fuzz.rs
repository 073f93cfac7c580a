//! Fuzzing of all that is parsed: no input makes a parser panic, or ask for more memory at once than
//! the input's own size allows. The tests here are seeded, and `PROOFD_FUZZ_CASES` sets their cases.

#[cfg(fuzzing)]
mod guided;

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::{Cell, RefCell},
    fs,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Arc,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use rand::{Rng, SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use tempfile::{NamedTempFile, TempDir};

use super::{Circuit, Kind, Owner, ProofType, Request, SectorSize, c1, fields, sample::Sample};
use crate::{
    backend::cpu::Cpu,
    groth16::{DERIVE_STEPS, KeyFile, Need, Plan, generate},
    keys::KeyFolder,
    r1cs::{Assignment, Matrices, record, reference::Toy},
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

/// Parses an input, and says whether it was read.
type Reader = Box<dyn Fn(&[u8]) -> bool>;

/// A parser, and sound inputs for it.
struct Target {
    seeds: Vec<Vec<u8>>,
    read: Reader,
}

impl Target {
    fn new(seeds: Vec<Vec<u8>>, read: impl Fn(&[u8]) -> bool + 'static) -> Self {
        Self { seeds, read: Box::new(read) }
    }

    /// Runs seeded cases. Some must still be read, or the changes would reach nothing past the first check.
    fn fuzz(self) {
        assert!(self.seeds.iter().all(|seed| (self.read)(seed)));
        let cases = std::env::var("PROOFD_FUZZ_CASES").map_or(400, |cases| cases.parse().unwrap());
        let run = |&seed: &u64| {
            let rng = &mut ChaCha8Rng::seed_from_u64(seed);
            let mut input = self.seeds.choose(rng).unwrap().clone();
            match changed_json(&input, rng) {
                Some(changed) => input = changed,
                None => change_bytes(&mut input, rng),
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| (self.read)(&input)));
            outcome.unwrap_or_else(|_| panic!("in the case with seed {seed}"))
        };
        let read = (0..cases).filter(run).count() as u64;
        assert!(0 < read && read < cases, "{read} of {cases} were read");
    }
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
        Value::Object(fields) if deeper && !fields.is_empty() => {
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

/// Half of the time, if the input is JSON, the same with one value changed.
fn changed_json(input: &[u8], rng: &mut ChaCha8Rng) -> Option<Vec<u8>> {
    let mut value = rng.r#gen::<bool>().then(|| serde_json::from_slice(input).ok())??;
    change_json(&mut value, rng);
    Some(value.to_string().into())
}

fn smallest(kind: Kind) -> ProofType {
    ProofType::current(Circuit { kind, size: SectorSize::KiB2 })
}

fn sample(proof_type: ProofType) -> Value {
    let sectors = (proof_type.circuit.kind == Kind::WindowPost).then_some(2);
    let request = Sample { sectors, ..Sample::new(proof_type, 0) }.request().unwrap();
    // What is computed once for the process is no part of any input's cost.
    Request::parse(&request).unwrap().statement.need().unwrap();
    serde_json::from_slice(&request).unwrap()
}

fn read_request(body: &[u8]) -> bool {
    let parsed = frugally(body, || Request::parse(body));
    assert!(parsed.as_ref().err().is_none_or(|error| error.to_string().len() < 1000));
    parsed.is_ok_and(|Request { statement, .. }| {
        let block = body.iter().map(|&byte| usize::from(byte)).sum::<usize>() % statement.blocks();
        let _ = statement.block(0, block, &mut Assignment::default());
        statement.head(0).is_ok()
    })
}

/// Requests of every kind, with every optional field.
fn bodies() -> Target {
    let seed = |&kind: &Kind| {
        let mut request = sample(smallest(kind));
        request["priority"] = json!("low");
        request["deadline"] = json!("2030-01-01T00:00:00Z");
        request["request_id"] = json!("a");
        match kind {
            Kind::Porep => request["circuit_proofs"] = json!(true),
            Kind::Snap => {
                let bytes = hex::decode(request["comm_r_new"].as_str().unwrap()).unwrap();
                request["comm_r_new"] = json!(fields::replica_cid(bytes.try_into().unwrap()));
            }
            Kind::WindowPost => request["partition_index"] = json!(0),
            Kind::WinningPost => request["miner_id"] = json!("f01000"),
        }
        request.to_string().into()
    };
    Target::new(Kind::value_variants().iter().map(seed).collect(), read_request)
}

/// The bytes of a request's first vanilla proof, which changes to their base64 would hardly reach.
fn vanilla_proofs(proof_type: ProofType) -> Target {
    let request = sample(proof_type);
    let text = request["vanilla_proof"].as_str().or(request["vanilla_proofs"][0].as_str()).unwrap();
    let body = request.to_string();
    let [before, after] = <[&str; 2]>::from(body.split_once(text).unwrap()).map(String::from);
    Target::new(vec![BASE64_STANDARD.decode(text).unwrap()], move |bytes| {
        read_request([&*before, &BASE64_STANDARD.encode(bytes), &after].concat().as_bytes())
    })
}

/// The three sorts of file that `proofd prove` takes.
fn saved_files() -> Target {
    let request = sample(smallest(Kind::Porep));
    let (sector, text) = (&request["sector_number"], request["vanilla_proof"].as_str().unwrap());
    let bare: Value = serde_json::from_slice(&BASE64_STANDARD.decode(text).unwrap()).unwrap();
    // Nothing here reads the paths, and most changes would land in them.
    let mut bare = bare.as_object().unwrap().clone();
    bare.remove("vanilla_proofs");
    let output = BASE64_STANDARD.encode(json!(bare).to_string());
    let files = [
        json!({"kind": "porep", "miner_id": 1000, "sector_number": sector}),
        json!({"SectorNum": sector, "Phase1Out": output}),
        json!(bare),
    ];
    let owner = Owner { miner_id: None, sector_number: sector.as_u64() };
    Target::new(files.map(|file| file.to_string().into()).into(), move |file| {
        c1::as_request("it", file.into(), owner).is_ok()
    })
}

/// A key of the toy circuit, and a file for its derived key.
struct ToyKey {
    cpu: Cpu,
    matrices: Arc<Matrices>,
    public: NamedTempFile,
    derived: NamedTempFile,
}

impl ToyKey {
    fn new(blocks: usize) -> Self {
        let (cpu, matrices) = (Cpu::new(0).unwrap(), record(Toy { seed: 1, blocks }, 1).unwrap());
        let [public, derived] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        generate(&cpu, &matrices, ChaCha8Rng::seed_from_u64(0), &mut public.as_file()).unwrap();
        Self { cpu, matrices: matrices.into(), public, derived }
    }

    fn plan(&self) -> anyhow::Result<Plan> {
        Plan::new(KeyFile::open(self.public.path())?, self.matrices.clone())
    }

    fn derive(&self, done: impl Fn(u8)) -> anyhow::Result<()> {
        self.plan()?.derive(&self.cpu, self.derived.as_file(), self.derived.path(), done)
    }

    fn loads(&self, plan: anyhow::Result<Plan>) -> bool {
        let need = Need { size: 0, witness_bytes: 0, batch: 1, matrix_bytes: 0 };
        plan.and_then(|plan| plan.load(&self.cpu, plan.lay_out(need, u64::MAX).unwrap().0)).is_ok()
    }

    fn public_keys(self) -> Target {
        Target::new(vec![fs::read(&self.public).unwrap()], move |bytes| {
            fs::write(&self.public, bytes).unwrap();
            self.loads(frugally(bytes, || self.plan()))
        })
    }

    fn derived_keys(self) -> Target {
        self.derive(drop).unwrap();
        Target::new(vec![fs::read(&self.derived).unwrap()], move |bytes| {
            fs::write(&self.derived, bytes).unwrap();
            self.loads(frugally(bytes, || self.plan()?.with_derived(self.derived.path())))
        })
    }

    /// The files that a derivation leaves when it is cut off.
    fn unfinished_keys(self) -> Target {
        let seeds = RefCell::new(Vec::new());
        self.derive(|_| seeds.borrow_mut().push(fs::read(&self.derived).unwrap())).unwrap();
        Target::new(seeds.take(), move |bytes| {
            fs::write(&self.derived, bytes).unwrap();
            self.derive(|steps| assert!(steps <= DERIVE_STEPS)).is_ok()
                && self.loads(Ok(self.plan().unwrap().with_derived(self.derived.path()).unwrap()))
        })
    }
}

fn aggregation_keys() -> Target {
    let dir = TempDir::new().unwrap();
    let check = |dir: &TempDir| KeyFolder::at(dir.path().into(), true).ensure_srs();
    check(&dir).unwrap();
    let path = fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
    Target::new(vec![fs::read(&path).unwrap()], move |bytes| {
        fs::write(&path, bytes).unwrap();
        frugally(bytes, || check(&dir)).is_ok()
    })
}

#[test]
fn requests() {
    bodies().fuzz();
    saved_files().fuzz();
}

#[test]
fn poreps() {
    vanilla_proofs(smallest(Kind::Porep)).fuzz();
}

#[test]
fn snaps() {
    vanilla_proofs(smallest(Kind::Snap)).fuzz();
}

#[test]
fn posts() {
    vanilla_proofs(smallest(Kind::WindowPost)).fuzz();
    vanilla_proofs(smallest(Kind::WinningPost)).fuzz();
}

#[test]
fn keys() {
    ToyKey::new(1).public_keys().fuzz();
    ToyKey::new(1).derived_keys().fuzz();
    ToyKey::new(0).unfinished_keys().fuzz();
    aggregation_keys().fuzz();
}
