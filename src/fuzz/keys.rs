//! Key files.

use std::{cell::RefCell, fs, sync::Arc};

use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use tempfile::{NamedTempFile, TempDir};

use super::{Target, frugally};
use crate::{
    backend::cpu::Cpu,
    groth16::{DERIVE_STEPS, KeyFile, Need, Plan, generate},
    keys::KeyFolder,
    r1cs::{Matrices, record, reference::Mixer},
};

/// A key of the toy circuit, and a file for its derived key.
pub struct ToyKey {
    cpu: Cpu,
    circuit: Mixer,
    matrices: Arc<Matrices>,
    public: NamedTempFile,
    derived: NamedTempFile,
}

impl ToyKey {
    pub fn new(blocks: usize) -> Self {
        let circuit = Mixer { seed: 1, blocks };
        let (cpu, matrices) = (Cpu::new(0).unwrap(), record(circuit, 1).unwrap());
        let [public, derived] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        generate(&cpu, &matrices, ChaCha8Rng::seed_from_u64(0), &mut public.as_file()).unwrap();
        Self { cpu, circuit, matrices: matrices.into(), public, derived }
    }

    fn plan(&self) -> anyhow::Result<Plan> {
        Plan::new(KeyFile::open(self.public.path())?, self.matrices.clone())
    }

    fn derive(&self, done: impl Fn(u8)) -> anyhow::Result<()> {
        let out = (self.derived.as_file(), self.derived.path());
        self.plan()?.derive(&self.cpu, self.circuit.hints(), out, done)
    }

    fn derived_plan(&self) -> anyhow::Result<Plan> {
        Plan::derived(self.derived.path(), None, self.matrices.clone())
    }

    fn loads(&self, plan: anyhow::Result<Plan>) -> bool {
        let need = Need { size: 0, witness_bytes: 0, stored_bytes: 0, batch: 1, matrix_bytes: 0 };
        plan.and_then(|plan| plan.load(&self.cpu, plan.lay_out(need, u64::MAX).unwrap().0)).is_ok()
    }

    pub fn public_keys(self) -> Target {
        Target::new(vec![fs::read(&self.public).unwrap()], move |bytes| {
            fs::write(&self.public, bytes).unwrap();
            self.loads(frugally(bytes, || self.plan()))
        })
    }

    pub fn derived_keys(self) -> Target {
        self.derive(drop).unwrap();
        Target::new(vec![fs::read(&self.derived).unwrap()], move |bytes| {
            fs::write(&self.derived, bytes).unwrap();
            self.loads(frugally(bytes, || self.derived_plan()))
        })
    }

    /// The files that a derivation leaves when it is cut off.
    pub fn unfinished_keys(self) -> Target {
        let seeds = RefCell::new(Vec::new());
        self.derive(|_| seeds.borrow_mut().push(fs::read(&self.derived).unwrap())).unwrap();
        Target::new(seeds.take(), move |bytes| {
            fs::write(&self.derived, bytes).unwrap();
            self.derive(|steps| assert!(steps <= DERIVE_STEPS)).is_ok()
                && self.loads(Ok(self.derived_plan().unwrap()))
        })
    }
}

pub fn aggregation_keys() -> Target {
    let dir = TempDir::new().unwrap();
    let keys = KeyFolder::at(dir.path().into(), true);
    keys.generate_srs().unwrap();
    let path = fs::read_dir(&dir).unwrap().next().unwrap().unwrap().path();
    Target::new(vec![fs::read(&path).unwrap()], move |bytes| {
        fs::write(&path, bytes).unwrap();
        let _until_the_target_is_dropped = &dir;
        frugally(bytes, || keys.read_srs()).is_ok()
    })
}

#[test]
fn keys() {
    ToyKey::new(1).public_keys().fuzz();
    ToyKey::new(1).derived_keys().fuzz();
    ToyKey::new(0).unfinished_keys().fuzz();
    aggregation_keys().fuzz();
}
