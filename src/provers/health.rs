//! What is known of a prover, and when its faults are too many.

use std::{collections::VecDeque, time::Duration};

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use uuid::Uuid;

/// How many strikes set a prover aside. A job that kills its worker is one strike, so it cannot take a
/// sound GPU out of service.
const STRIKES: usize = 3;
/// How many verified proofs take one strike away.
const PROOFS_PER_STRIKE: usize = 10;
pub const FIRST_REST: Duration = Duration::from_secs(10);
const LONGEST_REST: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum ProverState {
    /// The prover has not yet loaded every key in `--preload`.
    #[default]
    Preloading,
    Ready,
    Restarting,
    /// Other programs hold so much of the GPU's memory that no worker can start. A start is tried every
    /// second.
    AwaitingMemory,
    /// The prover has failed too often, or its worker does not end. It is tried again later.
    SetAside,
    /// The prover takes no further task, and its worker ends once it has none.
    Pausing,
    /// The prover has no worker, and leaves its GPU alone until it is resumed.
    Paused,
}

impl ProverState {
    /// Whether the prover is out of service for longer than a restart.
    pub fn is_out(self) -> bool {
        matches!(self, Self::AwaitingMemory | Self::SetAside | Self::Pausing | Self::Paused)
    }
}

/// A prover's status, as of its last task or, on a GPU, of the last second.
#[derive(Clone, Debug, Default, Deserialize, Serialize, ToSchema)]
pub struct ProverStatus {
    pub name: String,
    pub state: ProverState,
    /// The process id of the prover's worker, while it has one.
    pub pid: Option<u32>,
    pub restarts: u64,
    pub last_fault: Option<String>,
    /// The circuits whose keys the prover has loaded.
    pub resident_keys: Vec<String>,
    /// Why the prover's last canary, a sample WinningPoSt, failed. Null if it was verified, or none has
    /// been made.
    pub canary_fault: Option<String>,
    /// The most device memory that the prover may ever use, given the device's size and the configured limit.
    pub capacity_bytes: u64,
    /// Roughly how much of the GPU's memory other programs and other provers hold. Null on the CPU.
    pub others_bytes: Option<u64>,
    /// The device memory that the prover has reserved for keys and work.
    pub reserved_bytes: u64,
    pub peak_reserved_bytes: u64,
    /// The memory that the driver reports in use on the GPU, by any process.
    pub device_used_bytes: Option<u64>,
    /// The bytes copied from the host to the device since the service started.
    pub uploaded_bytes: u64,
    /// The time spent proving since the service started.
    pub busy_ms: u64,
}

#[derive(Default)]
pub struct Strikes {
    /// The prover's strikes, oldest first: the job that it failed, or `None` for a fault outside any job.
    all: VecDeque<Option<Uuid>>,
    /// How many strikes have come since the prover last had a part in a verified proof.
    in_a_row: usize,
    /// The prover's verified proofs since a strike came or went.
    proofs: usize,
    /// Whether the prover has had a fault since [`Self::take_rest`] was last called.
    fresh: bool,
    /// Whether the prover has had a part in a verified proof since its last fault.
    has_proved: bool,
}

impl Strikes {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    pub fn add(&mut self, job: Option<Uuid>) {
        // Once two jobs have failed with no proof between them, the cause is not one job.
        if job.is_none() || !self.all.contains(&job) || self.in_a_row >= 2 {
            self.all.push_back(job);
            self.in_a_row += 1;
        }
        (self.proofs, self.fresh, self.has_proved) = (0, true, false);
    }

    /// Whether the prover has proved since its last fault, and only this job counts against it.
    pub fn is_sound_but_for(&self, job: Uuid) -> bool {
        self.has_proved && self.all.iter().all(|&strike| strike == Some(job))
    }

    pub fn is_in_doubt(&self) -> bool {
        !self.has_proved && !self.all.is_empty()
    }

    pub fn credit(&mut self) {
        self.has_proved = true;
        (self.in_a_row, self.proofs) = (0, (self.proofs + 1) % PROOFS_PER_STRIKE);
        if self.proofs == 0 {
            self.all.pop_front();
        }
    }

    /// How long the prover must be set aside for its new strikes, if at all. Each further strike doubles
    /// the time. A prover that still proves between its faults is better than none, so its scattered
    /// faults count only if another prover can stand in for it.
    pub fn take_rest(&mut self, has_stand_in: bool) -> Option<Duration> {
        let strikes = if has_stand_in { self.all.len() } else { self.in_a_row };
        let fresh = std::mem::take(&mut self.fresh);
        let beyond = strikes.checked_sub(STRIKES).filter(|_| fresh)?;
        Some((FIRST_REST * (1 << beyond.min(16))).min(LONGEST_REST))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rest after each of four faults, with this many proofs between them.
    fn rests(proofs: usize, has_stand_in: bool) -> [u64; 4] {
        let mut strikes = Strikes::default();
        [(); 4].map(|()| {
            (0..proofs).for_each(|_| strikes.credit());
            strikes.add(Some(Uuid::new_v4()));
            strikes.take_rest(has_stand_in).unwrap_or_default().as_secs()
        })
    }

    #[test]
    fn a_flaky_prover_is_set_aside_if_another_can_do_its_work() {
        assert_eq!(rests(0, false), [0, 0, 10, 20]);
        assert_eq!(rests(3, true), [0, 0, 10, 20]);
        assert_eq!(rests(3, false), [0; 4]);
        assert_eq!(rests(PROOFS_PER_STRIKE, true), [0; 4]);
    }

    #[test]
    fn one_job_is_one_strike_until_another_fails_too() {
        let (mut strikes, [job, other]) = (Strikes::default(), [1, 2].map(Uuid::from_u128));
        assert!(!strikes.is_in_doubt());
        let counts = [job, job, job, other, other].map(|job| {
            strikes.add(Some(job));
            strikes.count()
        });
        assert!(counts == [1, 1, 1, 2, 3] && strikes.is_in_doubt());
        strikes.credit();
        assert!(!strikes.is_in_doubt());
    }

    #[test]
    fn a_prover_is_sound_once_it_has_proved_and_if_no_other_job_has_failed_on_it() {
        let (mut strikes, [job, other]) = (Strikes::default(), [1, 2].map(Uuid::from_u128));
        assert!(!strikes.is_sound_but_for(job));
        strikes.credit();
        assert!(strikes.is_sound_but_for(job));
        strikes.add(Some(job));
        assert!(!strikes.is_sound_but_for(job));
        strikes.credit();
        assert!(strikes.is_sound_but_for(job) && !strikes.is_sound_but_for(other));
    }
}
