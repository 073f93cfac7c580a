//! Keys that are loaded for no job: those in `--preload`, and those that a client asks for.

use std::{
    sync::{Arc, Once, OnceLock},
    time::Duration,
};

use bellperson::groth16::Proof;
use blstrs::{Bls12, G1Affine, G2Affine};
use group::prime::PrimeCurveAffine;

use futures_util::future::join_all;
use tokio::{sync::oneshot, task::spawn_blocking, time::sleep};
use tracing::error;

use super::{
    Provers,
    placement::Goal,
    task::{Purpose, Task},
};
use crate::{
    failure::Failure,
    filecoin::{Circuit, Kind, ProofType, Request, Statement, sample::Sample},
    keys::KeyId,
};

const RETRY: Duration = Duration::from_secs(10);

/// A circuit whose first job must find everything warm.
pub struct Preload {
    pub circuit: Circuit,
    sample: OnceLock<Box<dyn Statement>>,
    verifier: Once,
}

impl From<Circuit> for Preload {
    fn from(circuit: Circuit) -> Self {
        Self { circuit, sample: OnceLock::new(), verifier: Once::new() }
    }
}

impl Preload {
    fn sample(&self) -> &dyn Statement {
        let make = || {
            let sectors = (self.circuit.kind == Kind::WindowPost).then_some(1);
            let sample = Sample { sectors, ..Sample::new(ProofType::current(self.circuit), 0) };
            let request = sample.request().expect("every current type has samples");
            Request::parse(&request).expect("a sample is valid").statement
        };
        &**self.sample.get_or_init(make)
    }

    /// Upstream prepares a verifying key at its first use, which takes seconds for a WindowPoSt.
    /// A proof that it rejects serves as well as any.
    fn warm_verifier(&self) {
        self.verifier.call_once(|| {
            let (g1, mut bytes) = (G1Affine::generator(), Vec::new());
            let proof = Proof::<Bls12> { a: g1, b: G2Affine::generator(), c: g1 };
            proof.write(&mut bytes).expect("a vector takes any bytes");
            let _ = self.sample().verify(&bytes.repeat(self.sample().partitions()));
        });
    }
}

impl Provers {
    async fn warm(self: &Arc<Self>, preload: &Arc<Preload>, goal: Goal) -> Result<(), Failure> {
        let (provers, own, circuit) = (self.clone(), preload.clone(), preload.circuit);
        let need = spawn_blocking(move || provers.need(own.sample()));
        let need = need.await.map_err(Failure::prover)??;
        let load = async |derived: bool| {
            let ((reply, result), key) = (oneshot::channel(), KeyId { circuit, derived });
            self.change(|scheduler| {
                scheduler.put(Task::new(key, need, Purpose::Load(goal, reply)))
            });
            result.await.map_err(Failure::prover)?
        };
        let derived = self.keys.has_derived(circuit);
        match load(derived).await {
            // The first job sets the derived key aside, and says why.
            Err(Failure::Key(_)) if derived => load(false).await?,
            outcome => outcome?,
        }
        let (keys, preload) = (self.keys.clone(), preload.clone());
        let warm = spawn_blocking(move || keys.check(circuit).map(|()| preload.warm_verifier()));
        warm.await.map_err(Failure::prover)?.map_err(Failure::key)
    }

    /// Loads every preloaded key that a prover has room for, and again when it may have lost one.
    pub(super) async fn keep_warm(self: Arc<Self>, prover: usize) {
        let rewarm = self.scheduler.lock().slots[prover].rewarm.clone();
        loop {
            rewarm.notified().await;
            for preload in &self.preloads {
                while let Err(failure) = self.warm(preload, Goal::Preload(prover)).await {
                    error!("cannot preload: {failure}");
                    self.scheduler.lock().slots[prover].status.last_fault =
                        Some(failure.to_string());
                    sleep(RETRY).await;
                }
            }
            self.scheduler.lock().slots[prover].finish_preloading();
        }
    }

    /// Returns when the key is on every prover that can hold it and is neither set aside nor paused.
    pub async fn load(self: &Arc<Self>, circuit: Circuit) -> Result<(), Failure> {
        let (keys, preload) = (self.keys.clone(), Arc::new(circuit.into()));
        let inspected = spawn_blocking(move || keys.inspect(circuit)).await;
        inspected.map_err(Failure::prover)?.map_err(Failure::key)?;
        let serving = (0..).zip(self.activities());
        let serving = serving.filter(|(_, prover)| !prover.status.state.is_out());
        let loads = serving.map(|(prover, _)| self.warm(&preload, Goal::Load(prover)));
        join_all(loads).await.into_iter().collect()
    }

    /// Returns when the circuit's keys have left every prover.
    pub async fn evict(&self, circuit: Circuit) {
        self.change(|scheduler| {
            for slot in &mut scheduler.slots {
                slot.mark_for_eviction(|_, key, _| key.circuit == circuit);
            }
        });
        while self.scheduler.lock().slots.iter().any(|slot| slot.is_evicting()) {
            sleep(Duration::from_millis(10)).await;
        }
    }
}
