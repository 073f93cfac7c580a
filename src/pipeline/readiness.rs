//! What the service can do now, and what a job waits for. All of it is read from the states of the
//! disks, the database, the keys and the provers.

use std::collections::{BTreeMap, HashMap};

use clap::ValueEnum;

use super::{Service, ServiceError, provenance};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    health::{Dependency, Fault},
    provers::ProverState,
    queue::{Job, JobStatus, key_name, name},
};

/// What a caller of `/readyz` is about to send.
#[derive(Clone, Copy)]
pub enum ReadyFor {
    /// Any job, and the caller wants nothing at all to be wrong.
    Everything,
    /// Any job that can be proved. This suits a load balancer, which must not keep PoSts away.
    Anything,
    /// A job of this kind, and of this sector size if one is given.
    Kind(Kind, Option<SectorSize>),
}

/// A cache of what each circuit's jobs wait for, filled on demand.
#[derive(Default)]
struct Obstacles(HashMap<Circuit, Option<Fault>>);

impl Service {
    /// The current faults of the data disk, the database and the keys' disk.
    pub fn faults(&self) -> Vec<Fault> {
        let store = &self.queue.store;
        let mut faults: Vec<_> =
            [store.fault(), store.disk.fault(), self.provers.keys.disk.fault()]
                .into_iter()
                .flatten()
                .collect();
        faults.dedup_by_key(|fault| fault.dependency);
        faults
    }

    /// Why none of these circuits can be proved here, if none can.
    fn obstacle_to_all(&self, circuits: &[Circuit]) -> Option<Fault> {
        let states = &self.provers.keys.states;
        let known: Vec<_> =
            circuits.iter().copied().filter(|&circuit| states.is_known(circuit)).collect();
        match (&known[..], circuits) {
            ([], [only]) => self.provers.obstacle(*only),
            ([], _) => Some(self.provers.keys.disk.fault().unwrap_or_else(|| {
                let dir = states.folder.dir.display();
                Dependency::Key.fault(format_args!(
                    "{dir} has no key for that: get them with `proofd params fetch`"
                ))
            })),
            _ => known
                .iter()
                .map(|&circuit| {
                    self.provers.obstacle(circuit).or_else(|| self.provers.canary_fault(circuit))
                })
                .collect::<Option<Vec<_>>>()?
                .into_iter()
                .next(),
        }
    }

    fn preloading(&self) -> Option<Fault> {
        if self.canary.is_first_round() && self.provers.absence().is_none() {
            return Some(
                Dependency::Prover.fault("the WinningPoSt keys have yet to prove a sample"),
            );
        }
        let provers = self.provers.activities();
        let prover =
            provers.iter().find(|prover| prover.status.state == ProverState::Preloading)?;
        Some(Dependency::Prover.fault(format_args!("{} is preloading keys", prover.status.name)))
    }

    /// Fails if the job that `purpose` describes would be refused, or would wait for more than its turn.
    pub fn readiness(&self, purpose: ReadyFor) -> Result<(), ServiceError> {
        let all: Vec<Circuit> = Circuit::all().collect();
        let fault = match purpose {
            ReadyFor::Everything if self.is_draining() => return Err(ServiceError::Draining),
            ReadyFor::Everything => (self.faults().into_iter().next())
                .or_else(|| self.preloading().or_else(|| self.provers.absence()))
                .or_else(|| {
                    self.provers.preloaded().find_map(|circuit| self.provers.choices(circuit).err())
                })
                .or_else(|| all.iter().find_map(|&circuit| self.provers.canary_fault(circuit)))
                .or_else(|| self.obstacle_to_all(&all)),
            ReadyFor::Anything => self.preloading().or_else(|| self.obstacle_to_all(&all)),
            ReadyFor::Kind(kind, size) => return self.readiness_for(kind, size),
        };
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }

    fn readiness_for(&self, kind: Kind, size: Option<SectorSize>) -> Result<(), ServiceError> {
        let sizes = size.as_ref().map_or(SectorSize::value_variants(), std::slice::from_ref);
        let circuits: Vec<_> = sizes.iter().map(|&size| Circuit { kind, size }).collect();
        let (store_fault, is_sealing) = (self.queue.store.fault(), !kind.is_post());
        match &store_fault {
            _ if is_sealing && self.is_draining() => return Err(ServiceError::Draining),
            Some(fault) if is_sealing => return Err(fault.clone().into()),
            _ => {}
        }
        let is_offered =
            |&circuit: &Circuit| self.queue.fleet_offers(&self.runner.key_name(circuit));
        if store_fault.is_none() && circuits.iter().any(is_offered) {
            return Ok(());
        }
        let pause = (is_sealing && self.runner.is_sealing_paused())
            .then(|| Dependency::Prover.fault("sealing is paused"));
        pause.or_else(|| self.obstacle_to_all(&circuits)).map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// Why this process cannot prove a job now, if it cannot.
    fn obstacle_to(&self, job: &Job, obstacles: &mut Obstacles) -> Option<Fault> {
        let is_dev = self.provers.keys.is_dev();
        if job.is_dev() == Some(!is_dev) {
            let [then, now] = if is_dev { ["without", "with"] } else { ["with", "without"] };
            return Some(Dependency::Key.fault(format_args!(
                "it was accepted {then} --dev-params, and this service runs {now} that: cancel it, and post it again"
            )));
        }
        let Some(circuit) = job.circuit() else {
            return self.obstacle_to_all(
                &Circuit::all().filter(|circuit| circuit.kind == job.kind).collect::<Vec<_>>(),
            );
        };
        obstacles.0.entry(circuit).or_insert_with(|| self.provers.obstacle(circuit)).clone()
    }

    /// The jobs as clients see them, with each one's `setback` set to what it waits for now.
    pub fn shown(&self, jobs: Vec<Job>) -> Vec<Job> {
        let (mut obstacles, stranded) = (Obstacles::default(), self.queue.stranded_in_fleet());
        let show = |mut job: Job| {
            if job.status() == JobStatus::Queued {
                let is_stranded = job.key.as_ref().is_some_and(|key| stranded.contains_key(key));
                let is_ours_alone = job.is_volatile || !self.queue.has_other_replicas();
                let obstacle =
                    (is_ours_alone || is_stranded).then(|| self.obstacle_to(&job, &mut obstacles));
                let nobody = || {
                    Dependency::Prover.fault("no replica has a usable key and the memory for it")
                };
                let needs_store = self.queue.posts.request(job.id).is_none();
                job.setback = (obstacle.flatten().or(job.setback))
                    .or_else(|| is_stranded.then(nobody))
                    .or_else(|| self.queue.store.hang().filter(|_| needs_store));
            } else if job.status() == JobStatus::Running {
                job.setback = self.queue.setback_of_held(job.id).or(job.setback);
            }
            provenance::shown(&self.provers.keys.states, job)
        };
        jobs.into_iter().map(show).collect()
    }

    /// How many waiting jobs no prover can take, here or in the fleet, for each key.
    pub(super) fn stranded(&self) -> BTreeMap<String, usize> {
        let (mut obstacles, mut stranded) = (Obstacles::default(), self.queue.stranded_in_fleet());
        for job in self.queue.waiting_here() {
            if self.obstacle_to(&job, &mut obstacles).is_some() {
                let by_circuit = || Some(key_name(job.circuit()?, self.provers.keys.is_dev()));
                let key = job.key.clone().or_else(by_circuit).unwrap_or_else(|| name(job.kind));
                *stranded.entry(key).or_default() += 1;
            }
        }
        stranded
    }
}
