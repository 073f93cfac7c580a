//! What keeps a circuit from being proved here now. Claims, readiness and jobs' setbacks all depend on this.

use std::time::Duration;

use bytesize::ByteSize;
use tokio::time::sleep;
use uuid::Uuid;

use super::{ProverState, Provers, scheduler::Scheduler, slot::Slot};
use crate::{
    filecoin::Circuit,
    health::{Dependency, Fault},
    keys::KeyId,
};

const LOOK_PERIOD: Duration = Duration::from_millis(200);

/// Says why a prover is not available.
fn absence(slot: &Slot) -> Fault {
    let status = slot.activity().status;
    let what = match status.state {
        ProverState::Pausing | ProverState::Paused => "is paused",
        ProverState::SetAside => "is set aside",
        ProverState::AwaitingMemory => "waits for other programs to free its GPU's memory",
        ProverState::Preloading | ProverState::Ready | ProverState::Restarting => "has no worker",
    };
    let fault = status.last_fault.map(|fault| format!(": {fault}")).unwrap_or_default();
    let name = status.name;
    Dependency::Prover.fault(format_args!("{name} {what}, and no other prover can stand in{fault}"))
}

impl Provers {
    /// The circuit's keys that are loaded, and whose proofs do not wait for the disk.
    fn usable_copies(&self, scheduler: &Scheduler, circuit: Circuit) -> Vec<KeyId> {
        let disk_has_fault = self.keys.disk.fault().is_some();
        let is_usable = |key: &KeyId| {
            scheduler.slots.iter().any(|slot| {
                slot.in_service()
                    && slot.residency(*key).is_some()
                    && !(disk_has_fault && slot.silent_streams().any(|task| task.key == *key))
            })
        };
        [true, false]
            .map(|derived| KeyId { circuit, derived })
            .into_iter()
            .filter(is_usable)
            .collect()
    }

    /// The keys to try for a proof, in order. While the keys' files cannot be read, only loaded keys are
    /// returned.
    pub fn choices(&self, circuit: Circuit) -> Result<Vec<KeyId>, Fault> {
        if let Some(fault) = self.keys.states.fault_in_use(circuit) {
            return Err(fault);
        }
        let Some(fault) = self.keys.load_fault(circuit) else {
            return Ok(self.keys.states.choices(circuit));
        };
        Some(self.usable_copies(&self.scheduler.lock(), circuit))
            .filter(|keys| !keys.is_empty())
            .ok_or(fault)
    }

    /// A fault if every prover has started, and none has the memory that an earlier job of the circuit
    /// needed.
    pub fn size_fault(&self, circuit: Circuit) -> Option<Fault> {
        let scheduler = self.scheduler.lock();
        let too_large = scheduler.check(circuit, *scheduler.needs.get(&circuit)?).err()?;
        Some(Dependency::Prover.fault(format_args!("no prover can hold it: {too_large}")))
    }

    fn prover_fault(&self, circuit: Circuit) -> Option<Fault> {
        if let Some(fault) = self.size_fault(circuit) {
            return Some(fault);
        }
        let scheduler = self.scheduler.lock();
        if let Some(fault) = scheduler.priority_lock.fault(circuit.kind) {
            return Some(fault);
        }
        let need = scheduler.needs.get(&circuit);
        let is_capable = |slot: &&Slot| need.is_none_or(|&need| slot.can_hold(circuit, need));
        if scheduler.slots.iter().filter(is_capable).any(Slot::is_available) {
            return None;
        }
        let is_crowded = |slot: &&Slot| {
            slot.is_available() && need.is_some_and(|&need| slot.is_large_enough(circuit, need))
        };
        if let Some(slot) = scheduler.slots.iter().find(is_crowded) {
            let (name, others) = (&slot.status.name, ByteSize(slot.memory.others.unwrap_or(0)));
            return Some(Dependency::Prover.fault(format_args!(
                "other programs hold {others} of {name}, which leaves too little for a {circuit}"
            )));
        }
        let absent = scheduler.slots.iter().filter(|slot| !slot.is_available());
        Some(absent.max_by_key(is_capable).map_or_else(
            || {
                Dependency::Prover
                    .fault(format_args!("no prover has the memory for a {circuit} now"))
            },
            absence,
        ))
    }

    /// Why a job of this circuit could not be proved here now, if it could not.
    pub fn obstacle(&self, circuit: Circuit) -> Option<Fault> {
        self.choices(circuit).err().or_else(|| self.prover_fault(circuit))
    }

    /// A fault if the circuit's last canary has failed on every available prover. Jobs are still tried.
    pub fn canary_fault(&self, circuit: Circuit) -> Option<Fault> {
        let slots = &self.scheduler.lock().slots;
        let faults = slots
            .iter()
            .filter(|slot| slot.is_available())
            .map(|slot| slot.canary_faults.get(&circuit));
        faults.collect::<Option<Vec<_>>>()?.first().copied().cloned()
    }

    /// A fault if no prover is available, so that no job at all could be proved.
    pub fn absence(&self) -> Option<Fault> {
        let slots = &self.scheduler.lock().slots;
        slots.first().filter(|_| !slots.iter().any(Slot::is_available)).map(absence)
    }

    /// Whether every available prover has had a fault since its last verified proof.
    pub fn are_all_in_doubt(&self) -> bool {
        let slots = &self.scheduler.lock().slots;
        slots.iter().filter(|slot| slot.is_available()).all(|slot| slot.strikes.is_in_doubt())
    }

    /// Waits until one of a job's tasks cannot go on here, and returns the fault that stops it.
    pub async fn held_up(&self, job: Uuid) -> Fault {
        loop {
            sleep(LOOK_PERIOD).await;
            let Some(key) = self.scheduler.lock().awaited_key(job) else { continue };
            let key_fault = match self.choices(key.circuit) {
                Ok(choices) if choices.contains(&key) => None,
                Ok(_) => self.keys.load_fault(key.circuit),
                Err(fault) => Some(fault),
            };
            if let Some(fault) = key_fault.or_else(|| self.prover_fault(key.circuit)) {
                return fault;
            }
        }
    }

    /// Returns once the circuit's key cannot be loaded.
    pub(super) async fn unloadable(&self, circuit: Circuit) -> Fault {
        loop {
            if let Some(fault) = self.keys.load_fault(circuit) {
                return fault;
            }
            sleep(LOOK_PERIOD).await;
        }
    }
}
