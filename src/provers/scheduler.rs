//! The tasks that wait and the provers that there are. Every change ends in the moves that it allows.

use std::collections::HashMap;

use tracing::Span;
use uuid::Uuid;

use super::{
    laps,
    placement::{Goal, Move, Want, place, share},
    slot::{CallKind, Pending, Slot},
    task::{Done, Purpose, Task},
};
use crate::{
    failure::Failure,
    filecoin::Circuit,
    groth16::Need,
    keys::KeyId,
    queue::Rank,
    worker::{Answer, CallError, Outcome},
};

/// How many workers one task may cost before its job fails.
const MOST_FAULTS: u32 = 3;

/// A job that has tasks, or is making them.
pub struct ActiveJob {
    pub job: Uuid,
    pub rank: Rank,
    pub key: KeyId,
}

pub struct Scheduler {
    pub slots: Vec<Slot>,
    /// A job has an entry for each of its batches.
    pub active_jobs: Vec<ActiveJob>,
    pub needs: HashMap<Circuit, Need>,
    /// The tasks that wait for a prover, each with the span of its wait.
    waiting: Vec<(Task, Span)>,
}

impl Scheduler {
    pub fn new(slots: Vec<Slot>) -> Self {
        let (active_jobs, needs, waiting) = Default::default();
        Self { slots, active_jobs, needs, waiting }
    }

    /// Refuses what no prover can hold, whether or not it is in service now.
    pub fn check(&self, circuit: Circuit, need: Need) -> Result<(), Failure> {
        let largest = self.slots.iter().max_by_key(|slot| slot.status.capacity_bytes);
        match largest.filter(|largest| !largest.can_hold(circuit, need)) {
            None => Ok(()),
            Some(Slot { status, .. }) => Err(Failure::TooLarge {
                what: format!("a {circuit}"),
                memory: format!("memory on {}", status.name),
                needed: need.least_bytes(),
                available: share(status.capacity_bytes, circuit.kind),
            }),
        }
    }

    /// Whether only paused provers can hold a circuit that has had a job.
    pub fn is_paused_for(&self, circuit: Circuit) -> bool {
        let Some(&need) = self.needs.get(&circuit) else { return false };
        let mut capable = self.slots.iter().filter(|slot| slot.can_hold(circuit, need)).peekable();
        capable.peek().is_some() && capable.all(|slot| slot.is_paused)
    }

    pub fn is_held_up_by_pause(&self, job: Uuid) -> bool {
        self.waiting.iter().any(|(task, _)| {
            task.work().is_some_and(|work| work.job == job) && self.is_paused_for(task.key.circuit)
        })
    }

    pub fn put(&mut self, task: Task) {
        let wait = task.work().map_or_else(Span::none, |work| work.wait_span());
        self.waiting.push((task, wait));
    }

    fn take(&mut self, id: u64) -> Option<Task> {
        let place = self.waiting.iter().position(|(task, _)| task.id == id)?;
        Some(self.waiting.remove(place).0)
    }

    fn next_move(&self) -> Option<Move> {
        let mut jobs: Vec<&ActiveJob> = self.active_jobs.iter().collect();
        jobs.sort_by_cached_key(|job| job.rank.order());
        jobs.dedup_by_key(|job| job.job);
        let wants = self.waiting.iter().map(|(task, _)| Want {
            goal: task.goal(),
            key: task.key,
            least: task.need.least_bytes(),
            most: task.need.most_bytes(),
            avoid: task.work().map_or(&[], |work| &work.avoid),
            alone: task.runs_alone(),
            behind: task
                .work()
                .map_or(0, |work| jobs.iter().take_while(|other| other.job != work.job).count()),
        });
        let views: Vec<_> = self.slots.iter().map(Slot::view).collect();
        place(
            &views,
            &wants.collect::<Vec<_>>(),
            &jobs.iter().map(|job| job.key).collect::<Vec<_>>(),
        )
    }

    /// Makes every move that can be made.
    pub fn dispatch(&mut self) {
        for (task, wait) in std::mem::take(&mut self.waiting) {
            match self.check(task.key.circuit, task.need) {
                _ if task.is_abandoned() => {}
                Ok(()) => self.waiting.push((task, wait)),
                Err(failure) => task.fail(failure),
            }
        }
        self.waiting.sort_by_cached_key(|(task, _)| task.order());
        while let Some(next) = self.next_move() {
            match next {
                Move::Load { task, prover, room } => {
                    self.slots[prover].load(&self.waiting[task].0, room)
                }
                Move::Evict { prover, keys } => {
                    self.slots[prover].mark_for_eviction(|place, _, _| keys.contains(&place));
                    self.slots[prover].rewarm.notify_one();
                }
                Move::Run { task, prover } => self.start(task, Some(prover)),
                Move::Skip { task } => self.start(task, None),
            }
        }
        self.slots.iter_mut().for_each(Slot::evict_marked);
        self.look_ahead();
    }

    /// Has each task that runs load the witnesses of one that waits, however late that has come. The
    /// task that started first is likely to end first, and so gets the first in line.
    fn look_ahead(&mut self) {
        let mut expected: Vec<u64> = self.slots.iter().flat_map(Slot::expected_tasks).collect();
        let slots = self.slots.iter().enumerate();
        let mut openings: Vec<_> =
            slots.flat_map(|(prover, slot)| slot.openings().map(move |at| (prover, at))).collect();
        openings.sort_by_key(|(_, opening)| opening.start);
        for (prover, opening) in openings {
            let mut tasks = self.waiting.iter().map(|(task, _)| task);
            let next = tasks.find(|task| opening.may_precede(task) && !expected.contains(&task.id));
            if let Some(next) = next {
                expected.push(next.id);
                self.slots[prover].give_ahead(opening.call, next);
            }
        }
    }

    fn start(&mut self, place: usize, prover: Option<usize>) {
        let (task, _) = self.waiting.remove(place);
        if let Purpose::Load(_, reply) = task.purpose {
            return drop(reply.send(Ok(())));
        }
        self.slots[prover.expect("no job's task is skipped")].prove(task);
    }

    /// Takes a call's outcome, and returns the key that it has loaded, if any. The error is the
    /// worker's fault.
    pub fn answer(
        &mut self,
        prover: usize,
        number: u64,
        outcome: Outcome,
    ) -> Result<Option<KeyId>, String> {
        let outcome = match outcome {
            Ok(answered) => Ok(answered),
            Err(CallError::Failed(failure)) => Err(failure),
            Err(CallError::Fault(fault)) => return Err(fault),
        };
        let residency = match outcome {
            Ok((Answer::Loaded(residency), _)) => Some(residency),
            _ => None,
        };
        let call = self.slots[prover].close(number, residency);
        let Pending { kind, key, span, start, .. } = call.ok_or("the worker answered no call")?;
        match (kind, outcome) {
            (CallKind::Load { task: id, .. }, Ok(_)) => {
                let caused = self.waiting.iter_mut().filter(|(task, _)| task.id == id);
                caused.for_each(|(task, _)| task.loading += start.elapsed());
            }
            (CallKind::Load { task: id, .. }, Err(failure)) => {
                self.take(id).into_iter().for_each(|task| task.fail(failure.clone()))
            }
            (CallKind::Prove { task, .. }, Ok((answer, laps))) => {
                if let Purpose::Prove(work, reply) = task.purpose {
                    span.in_scope(|| {
                        laps.iter().for_each(|lap| laps::record(work.job, prover, lap))
                    });
                    drop(span);
                    let (loading, proving) = (task.loading, start.elapsed());
                    // This fails only if the job has ended.
                    let _ = reply.send(Ok(Done { answer, prover, loading, proving }));
                }
            }
            (CallKind::Prove { task, .. }, Err(failure)) => {
                // The prover has the damaged file open, and would not see one that replaces it.
                if matches!(failure, Failure::Key(_)) {
                    self.slots[prover].mark_for_eviction(|_, held, _| held == key);
                }
                task.fail(failure)
            }
            (CallKind::Evict, _) => {}
        }
        Ok(residency.map(|_| key))
    }

    /// Takes a prover out of service, and has its tasks wait again. With a `fault`, each of them may
    /// have been the cause, and this returns the job of the likeliest.
    pub fn withdraw(&mut self, prover: usize, fault: Option<&str>) -> Option<Uuid> {
        self.slots[prover].status.restarts += 1;
        let calls = self.slots[prover].leave_service().into_iter();
        let mut tasks: Vec<Task> = calls
            .filter_map(|call| match call.kind {
                CallKind::Load { task, .. } => self.take(task),
                CallKind::Prove { task, .. } => Some(*task),
                CallKind::Evict => None,
            })
            .collect();
        tasks.sort_by_key(|task| task.faults);
        let suspect = tasks.iter().rev().find_map(|task| Some(task.work()?.job));
        for mut task in tasks {
            let Some(fault) = fault else {
                self.put(task);
                continue;
            };
            task.faults += 1;
            match &mut task.purpose {
                Purpose::Prove(work, _) if task.faults < MOST_FAULTS => {
                    work.avoid.push(prover);
                    self.put(task);
                }
                Purpose::Prove(..) => task.fail(Failure::Prover(format!(
                    "{MOST_FAULTS} workers were lost to this job; the last time, {fault}"
                ))),
                Purpose::Load(..) => task.fail(Failure::Prover(fault.into())),
            }
        }
        suspect
    }

    /// Ends the loads on request that wait for a prover which is set aside or paused.
    pub fn skip_loads(&mut self, prover: usize) {
        while let Some(at) =
            self.waiting.iter().position(|(task, _)| task.goal() == Goal::Load(prover))
        {
            self.start(at, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::Arc, time::Duration};

    use blstrs::{G1Projective, Scalar};
    use group::Group;
    use tokio::sync::oneshot;

    use super::*;
    use crate::{
        filecoin::{Kind, Priority, SectorSize},
        provers::{SharedWitness, Work},
        queue::Class,
        r1cs::reference::pack,
        worker::{Call, Caller, Residency, State, Step},
    };

    const KEY: KeyId = KeyId {
        circuit: Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 },
        derived: false,
    };
    const NEED: Need =
        Need { size: 1 << 12, witness_bytes: 99, stored_bytes: 99, batch: 1, matrix_bytes: 0 };

    /// Queues a task, and returns its witness's id and what keeps it from being abandoned.
    fn push(scheduler: &mut Scheduler, arrival: i64) -> (u64, impl Sized + use<>) {
        let witness = SharedWitness::from(pack(&[Scalar::from(2)]));
        let (id, (reply, result)) = (witness.sent.id, oneshot::channel());
        let work = Work {
            job: Uuid::new_v4(),
            rank: Rank::new(Class::Window, Priority::High, None, arrival),
            span: Span::none(),
            step: Step::Quotient,
            partitions: 0..1,
            witnesses: vec![Arc::new(witness)],
            avoid: Vec::new(),
        };
        scheduler.put(Task::new(KEY, NEED, Purpose::Prove(work, reply)));
        scheduler.dispatch();
        (id, result)
    }

    #[test]
    fn a_task_that_comes_while_others_run_is_sent_ahead_to_the_first_of_them_alone() {
        let slots = [0, 1].map(|index| Slot::new(index, Duration::from_secs(60), true));
        let scheduler = &mut Scheduler::new(slots.into());
        let workers = [0, 1].map(|prover| {
            let (caller, calls) = Caller::recorded();
            let state = State { capacity_bytes: 1 << 30, ..State::default() };
            scheduler.slots[prover].enter_service(0, caller, state);
            calls
        });
        let heard = |prover: usize| -> Vec<_> {
            let told = |(number, call): (u64, Call)| match call {
                Call::Prove { witnesses, .. } => Some((number, "prove", witnesses[0].id)),
                Call::Ahead(witnesses) => Some((number, "ahead", witnesses[0].id)),
                Call::Load { .. } | Call::Evict(_) => None,
            };
            workers[prover]().into_iter().filter_map(told).collect()
        };

        let running = [0, 1].map(|arrival| push(scheduler, arrival));
        let residency = Residency { bytes: 1, streams: false, has_side_lane: false };
        for prover in [0, 1] {
            scheduler.answer(prover, 1, Ok((Answer::Loaded(residency), Vec::new()))).unwrap();
        }
        scheduler.dispatch();
        assert_eq!([0, 1].map(heard), [0, 1].map(|at| vec![(2, "prove", running[at].0)]));
        let third = push(scheduler, 2);
        assert_eq!([0, 1].map(heard), [vec![(2, "ahead", third.0)], vec![]]);
        let later = [3, 4].map(|arrival| push(scheduler, arrival));
        assert_eq!([0, 1].map(heard), [vec![], vec![(2, "ahead", later[0].0)]]);
        let answer = Answer::Quotient(G1Projective::identity());
        scheduler.answer(0, 2, Ok((answer, Vec::new()))).unwrap();
        scheduler.dispatch();
        let next = vec![(3, "prove", third.0), (3, "ahead", later[1].0)];
        assert_eq!([0, 1].map(heard), [next, vec![]]);
    }
}
