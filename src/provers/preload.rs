//! Keys that are loaded for no job: those in `--preload`, and those that a client asks for.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use bellperson::groth16::Proof;
use blstrs::{Bls12, G1Affine, G2Affine};
use group::prime::PrimeCurveAffine;

use futures_util::future::join_all;
use tokio::{
    sync::{OnceCell, oneshot},
    time::{sleep, timeout},
};
use tracing::error;

use super::{
    Provers,
    placement::Goal,
    task::{Purpose, Task},
};
use crate::{
    filecoin::{Circuit, Kind, ProofType, Request, Statement, sample::Sample},
    health::{Dependency, Fault, compute},
    keys::KeyId,
};

const RETRY: Duration = Duration::from_secs(10);
/// How often a key that found no room is retried, since other programs free memory unannounced.
const ROOM_PERIOD: Duration = Duration::from_secs(2);

/// A circuit whose first job must find everything warm.
pub struct Preload {
    pub circuit: Circuit,
    sample: OnceLock<Arc<dyn Statement>>,
    verifier: OnceCell<()>,
}

impl From<Circuit> for Preload {
    fn from(circuit: Circuit) -> Self {
        Self { circuit, sample: OnceLock::new(), verifier: OnceCell::new() }
    }
}

impl Preload {
    pub fn sample(&self) -> Arc<dyn Statement> {
        let make = || {
            let sectors = (self.circuit.kind == Kind::WindowPost).then_some(1);
            let sample = Sample { sectors, ..Sample::new(ProofType::current(self.circuit), 0) };
            let request = sample.request().expect("every current type has samples");
            Request::parse(&request).expect("a sample is valid").statement.into()
        };
        self.sample.get_or_init(make).clone()
    }
}

impl Provers {
    /// Runs the verifier once, since upstream prepares a verifying key at its first use, which takes
    /// seconds for a WindowPoSt. A proof that it rejects serves as well as any.
    async fn warm_verifier(&self, sample: Arc<dyn Statement>) {
        let (g1, mut bytes) = (G1Affine::generator(), Vec::new());
        let proof = Proof::<Bls12> { a: g1, b: G2Affine::generator(), c: g1 };
        proof.write(&mut bytes).expect("a vector takes any bytes");
        let proofs = bytes.repeat(sample.partitions());
        let _ = self.keys.verify(sample, proofs, None).await;
    }

    async fn warm(self: &Arc<Self>, preload: &Arc<Preload>, goal: Goal) -> Result<(), Fault> {
        let (provers, own, circuit) = (self.clone(), preload.clone(), preload.circuit);
        let need =
            compute(move || provers.need(&*own.sample()).expect("a sample is valid")).await?;
        let load = async |key: KeyId| {
            let (reply, result) = oneshot::channel();
            let may_generate = self.keys.states.may_generate(circuit);
            let task = Task::new(key, need, may_generate, Purpose::Load(goal, reply));
            self.change(|scheduler| scheduler.put(task));
            result.await.map_err(|error| Dependency::Prover.fault(error))?
        };
        // If the derived key does not load, the first job sets it aside, and says why.
        let load_either = async {
            let mut outcome = Ok(());
            for key in self.keys.states.choices(circuit) {
                outcome = load(key).await;
                if !outcome.as_ref().is_err_and(|fault| fault.dependency == Dependency::Key) {
                    break;
                }
            }
            outcome
        };
        tokio::select! {
            biased;
            fault = self.unloadable(circuit) => return Err(fault),
            loaded = load_either => {
                loaded.map_err(|fault| self.keys.states.with_remedy(circuit, fault))?
            }
        }
        preload.verifier.get_or_init(|| self.warm_verifier(preload.sample())).await;
        Ok(())
    }

    /// Loads a key on a prover if there is free room for it, and says whether there was.
    async fn preload_on(
        self: &Arc<Self>,
        prover: usize,
        preload: &Arc<Preload>,
    ) -> Result<bool, Fault> {
        let circuit = preload.circuit;
        self.warm(preload, Goal::Preload(prover)).await.inspect_err(|fault| {
            if fault.dependency == Dependency::Key && self.keys.can_load(circuit) {
                self.keys.states.note_fault(circuit, fault);
            }
        })?;
        Ok(self.holds(prover, circuit))
    }

    /// Like [`Self::preload_on`], but returns `false` once the prover is out of service, rather than wait
    /// for it.
    pub async fn preload(
        self: &Arc<Self>,
        prover: usize,
        preload: &Arc<Preload>,
    ) -> Result<bool, Fault> {
        let taken_out = async {
            while !self.activities()[prover].status.state.is_out() {
                sleep(ROOM_PERIOD / 8).await;
            }
        };
        tokio::select! {
            loaded = self.preload_on(prover, preload) => loaded,
            () = taken_out => Ok(false),
        }
    }

    /// Loads every preloaded key that a prover has room for, and does so again whenever it may have lost one.
    /// A key that does not load, or has no room, holds up no other and is tried again.
    pub(super) async fn keep_warm(self: Arc<Self>, prover: usize) {
        let (rewarm, mut pause) =
            (self.scheduler.lock().slots[prover].rewarm.clone(), Duration::MAX);
        loop {
            let _ = timeout(pause, rewarm.notified()).await;
            let (mut has_failed, mut lacks_room) = (false, false);
            for preload in &self.preloads {
                let loaded = self.preload_on(prover, preload).await;
                lacks_room |= loaded == Ok(false);
                has_failed |=
                    loaded.inspect_err(|fault| error!("cannot preload: {fault}")).is_err();
            }
            pause = match (has_failed, lacks_room) {
                (true, _) => RETRY,
                (false, true) => ROOM_PERIOD,
                (false, false) => Duration::MAX,
            };
            self.scheduler.lock().slots[prover].finish_preloading();
        }
    }

    /// The circuits in `--preload`.
    pub fn preloaded(&self) -> impl Iterator<Item = Circuit> {
        self.preloads.iter().map(|preload| preload.circuit)
    }

    /// Loads a circuit's key, and returns when it is on every prover that can hold it and is not out of
    /// service.
    pub async fn load(self: &Arc<Self>, circuit: Circuit) -> Result<(), Fault> {
        self.keys.survey().await;
        let (preload, serving) = (Arc::new(circuit.into()), (0..).zip(self.activities()));
        let serving = serving.filter(|(_, prover)| !prover.status.state.is_out());
        let loads = serving.map(|(prover, _)| self.warm(&preload, Goal::Load(prover)));
        join_all(loads).await.into_iter().collect()
    }

    /// Evicts a circuit's keys, and returns when they have left every prover.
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
