//! Taking a prover out for maintenance, and putting it back.

use std::time::Duration;

use tokio::time::sleep;
use uuid::Uuid;

use super::{ProverStatus, Provers};
use crate::filecoin::Circuit;

const LOOK_PERIOD: Duration = Duration::from_millis(500);

impl Provers {
    /// The prover's supervisor does the rest. `None` if there is no such prover.
    pub fn set_paused(&self, prover: usize, paused: bool) -> Option<ProverStatus> {
        self.change(|scheduler| {
            scheduler.slots.get_mut(prover)?.is_paused = paused;
            if paused {
                scheduler.skip_loads(prover);
            }
            Some(scheduler.slots[prover].activity().status)
        })
    }

    /// Whether only paused provers can hold this circuit.
    pub fn are_paused_for(&self, circuit: Circuit) -> bool {
        self.scheduler.lock().is_paused_for(circuit)
    }

    /// Returns once a job has a task that only paused provers can take.
    pub async fn held_up_by_pause(&self, job: Uuid) {
        while !self.scheduler.lock().is_held_up_by_pause(job) {
            sleep(LOOK_PERIOD).await;
        }
    }
}
