//! The canary: a sample WinningPoSt that each prover makes periodically with each WinningPoSt key, so
//! that a bad key or GPU shows before it loses a block. It also keeps those keys loaded.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tracing::{Instrument, debug_span};
use uuid::Uuid;

use super::{
    resources::{Resources, Threads, Ticket},
    retries::Proving,
};
use crate::{
    failure::JobError,
    filecoin::{Circuit, Kind},
    health::{Dependency, Fault},
    provers::Preload,
};

const LOOK_PERIOD: Duration = Duration::from_secs(1);
/// The pause after a failed canary. It doubles with each consecutive failure, up to the canary's interval.
const RETRY: Duration = Duration::from_secs(15);

/// A prover's last canary with one key.
struct Last {
    ended: Instant,
    /// How many canaries in a row have failed, including this one.
    failures: u32,
    /// The process id of the worker that made this canary, and how often the keys' files had changed by then.
    made_with: (Option<u32>, u64),
}

pub struct Canary {
    resources: Arc<Resources>,
    interval: Duration,
    is_first_round: AtomicBool,
}

impl Canary {
    /// Starts the canary on every prover, unless `interval` is zero.
    pub fn start(resources: Arc<Resources>, interval: Duration) -> Arc<Self> {
        let is_on = !interval.is_zero();
        let canary = Arc::new(Self { resources, interval, is_first_round: is_on.into() });
        for prover in (0..canary.resources.provers.count()).filter(|_| is_on) {
            tokio::spawn(canary.clone().run(prover));
        }
        canary
    }

    /// Whether no prover has yet tried the keys that were here at the start.
    pub fn is_first_round(&self) -> bool {
        self.is_first_round.load(Relaxed)
    }

    /// Makes one prover's canaries, forever. Each prover has its own loop, so one that hangs holds up no
    /// other.
    async fn run(self: Arc<Self>, prover: usize) {
        // One id for all of a key's canaries makes them one strike, so that a bad key sets no prover aside.
        let circuits = Circuit::all().filter(|circuit| circuit.kind == Kind::WinningPost);
        let mut keys: Vec<_> =
            circuits.map(|circuit| (Arc::new(circuit.into()), Uuid::new_v4(), None)).collect();
        loop {
            let is_serving = self.resources.provers.serving_worker(prover).is_some();
            // Largest first, so that the network's sector sizes get the memory before the others.
            for (preload, id, last) in keys.iter_mut().rev() {
                self.attend(*id, prover, preload, last).await;
            }
            self.is_first_round.fetch_and(!is_serving, Relaxed);
            sleep(LOOK_PERIOD).await;
        }
    }

    /// Makes a canary if one is due, and tells the provers its outcome.
    async fn attend(
        &self,
        id: Uuid,
        prover: usize,
        preload: &Arc<Preload>,
        last: &mut Option<Last>,
    ) {
        let (provers, circuit) = (&self.resources.provers, preload.circuit);
        let states = &provers.keys.states;
        if states.verifying_digest(circuit).is_none() || states.fault_in_use(circuit).is_some() {
            return;
        }
        let is_loaded = provers.holds(prover, circuit);
        let worker = provers.serving_worker(prover);
        if worker.is_none() {
            return;
        }
        if !is_loaded && !provers.keys.can_load(circuit) {
            // The status of the key or of its disk already reports this fault.
            return provers.note_canary(prover, circuit, None);
        }
        let made_with = (worker, states.changes());
        let is_due = last.as_ref().is_none_or(|last| match last.failures.checked_sub(1) {
            None => {
                last.ended.elapsed() >= self.interval || !is_loaded || last.made_with != made_with
            }
            Some(doublings) => {
                last.ended.elapsed() >= self.interval.min(RETRY * (1 << doublings.min(16)))
                    || last.made_with.1 != made_with.1
            }
        });
        if !is_due {
            return;
        }
        let outcome =
            self.prove(id, prover, preload, is_loaded).instrument(debug_span!("canary", prover));
        if let Some(outcome) = outcome.await.transpose() {
            let before = last.as_ref().map_or(0, |last| last.failures);
            let failures = if outcome.is_ok() { 0 } else { before + 1 };
            *last = Some(Last { ended: Instant::now(), failures, made_with });
            provers.note_canary(prover, circuit, outcome.err());
        }
    }

    /// Proves and verifies one canary. Returns `None` if the prover has no room for the key, or has left
    /// service.
    async fn prove(
        &self,
        id: Uuid,
        prover: usize,
        preload: &Arc<Preload>,
        is_loaded: bool,
    ) -> Result<Option<()>, Fault> {
        let (resources, threads) = (&*self.resources, &Threads::default());
        let provers = &resources.provers;
        if !is_loaded && !provers.preload(prover, preload).await? {
            return Ok(None);
        }
        let own = preload.clone();
        let statement = threads.run(move || own.sample()).await?;
        let proving = Proving { resources, ticket: &Ticket::of_canary(id, prover), threads };
        let outcome = tokio::select! {
            proof = proving.verified_proof(statement) => proof.map(|_| Some(())),
            _ = provers.held_up(id) => Ok(None),
        };
        provers.sweep();
        provers.forget(id);
        outcome.map_err(|error| match error {
            JobError::Fault(fault) => fault,
            JobError::Failure(failure) => Dependency::Prover.fault(failure),
        })
    }
}
