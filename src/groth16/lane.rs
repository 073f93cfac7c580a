//! One of a key's lanes, and the witnesses on it.

use std::{cmp::Reverse, ops::Range, sync::OnceLock, thread};

use anyhow::Result;
use parking_lot::Mutex;

use super::{Lap, Stage, Stopwatch, layout::LaneLayout};
use crate::{
    backend::{Backend, Curve, Turn, last_fitting},
    r1cs::Witness,
};

/// Witnesses with their ids. Later witnesses have higher ids.
pub type Numbered = [(u64, Witness)];

/// The witnesses of the task that follows another. They may be made while that one runs.
#[derive(Default)]
pub struct Ahead(OnceLock<Vec<(u64, Witness)>>);

impl Ahead {
    /// Without a file descriptor to spare, it has none, and the witness is loaded when it is needed.
    pub fn first_of(witnesses: &Numbered) -> Self {
        let copy =
            |(id, z): &(u64, Witness)| Some((*id, Witness::new(z.file.try_clone().ok()?, z.shape)));
        Self(Vec::from_iter(witnesses.first().and_then(copy)).into())
    }

    /// Does nothing the second time, or once the task's work has ended.
    pub fn give(&self, witnesses: Vec<(u64, Witness)>) {
        let _ = self.0.set(witnesses);
    }
}

/// Ends the wait for an [`Ahead`] when it is dropped, as it is in a panic too.
struct Closing<'a>(&'a Ahead);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        self.0.give(Vec::new());
    }
}

/// One step of proving.
pub struct LaneInput<'a> {
    pub own: &'a Numbered,
    /// These are loaded as soon as they are given, if there is room.
    pub ahead: &'a Ahead,
    /// The task stands still while one of a higher urgency computes.
    pub urgency: u8,
    /// Called for each piece of the key that is streamed.
    pub progress: &'a (dyn Fn() + Sync),
}

/// A task on its lane.
pub struct Running<'a, B: Backend> {
    pub watch: Stopwatch<'a, B>,
    pub turn: &'a Turn<'a>,
    /// The task's witnesses, if the lane keeps them whole.
    pub whole: Option<&'a [&'a B::Witness]>,
}

pub struct Lane<B: Backend> {
    /// Whole witnesses by id. A task holds this lock while it runs.
    staged: Mutex<Vec<(u64, B::Witness)>>,
    pub backend: B,
    pub layout: LaneLayout,
}

fn find<W>(staged: &[(u64, W)], id: u64) -> Option<&W> {
    staged.iter().find(|(other, _)| *other == id).map(|(_, loaded)| loaded)
}

impl<B: Backend> Lane<B> {
    pub fn new(device: &B, layout: LaneLayout) -> Result<Self> {
        Ok(Self { staged: Mutex::default(), backend: device.lane(layout.demand)?, layout })
    }

    /// A lane in this one's working memory, which may run only in [`Self::while_idle`].
    pub fn inner(&self) -> Result<Self> {
        let layout = self.layout.inner();
        Ok(Self {
            staged: Mutex::default(),
            backend: self.backend.inner_lane(layout.demand)?,
            layout,
        })
    }

    /// Runs `work` on an inner lane, between two of this lane's tasks.
    pub fn while_idle<T>(&self, inner: &Self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let _no_task = self.staged.lock();
        // A task that fails may leave kernels queued.
        self.backend.finish()?;
        let outcome = work();
        inner.backend.finish().and(outcome)
    }

    /// The most points in a streamed piece.
    pub fn piece_points<C: Curve>(&self) -> usize {
        self.layout.demand.piece_bytes as usize / C::BYTES
    }

    /// Cuts the variables into runs that the lane holds of all these witnesses at once.
    pub fn slices(&self, witnesses: &Numbered) -> Vec<Range<usize>> {
        let (variables, mut slices) = (witnesses[0].1.shape.variables, Vec::new());
        let (words, mut first) = (variables.div_ceil(64), 0);
        while first < words {
            let slice = |end: usize| 64 * first..variables.min(64 * end);
            // An error comes again when the slice is loaded.
            let bytes = |end: usize| {
                witnesses.iter().map(|(_, z)| z.loaded_bytes(&slice(end)).unwrap_or(0)).sum::<u64>()
            };
            let end = last_fitting(first + 1..=words, |end| {
                bytes(end) <= self.layout.demand.witness_bytes
            });
            slices.push(slice(end));
            first = end;
        }
        slices
    }

    /// Loads those of `wanted` that are not staged, in the place of the oldest others. At most
    /// `slots` are staged then.
    fn stage(
        &self,
        staged: &mut Vec<(u64, B::Witness)>,
        wanted: &[&(u64, Witness)],
        slots: usize,
    ) -> Result<()> {
        let missing: Vec<_> = wanted.iter().filter(|(id, _)| find(staged, *id).is_none()).collect();
        staged.sort_by_key(|&(id, _)| Reverse((wanted.iter().any(|(other, _)| *other == id), id)));
        staged.truncate(slots - missing.len());
        for (id, z) in missing {
            staged.push((*id, self.backend.load_witness(z, 0..z.shape.variables)?));
        }
        Ok(())
    }

    /// Runs a task, and loads the next one's witnesses meanwhile.
    pub fn run<T>(
        &self,
        task: &LaneInput,
        work: impl FnOnce(&mut Running<B>) -> Result<T>,
    ) -> Result<(T, Vec<Lap>)> {
        let (staged, slots) = (&mut *self.staged.lock(), self.layout.slots);
        let turn = &self.backend.pacer().turn(task.urgency, task.progress);
        let mut watch = Stopwatch::start(&self.backend)?;
        if slots == 0 {
            let mut running = Running { watch, turn, whole: None };
            return Ok((work(&mut running)?, running.watch.laps()?));
        }

        let own: Vec<_> = task.own.iter().collect();
        watch.time(Stage::Upload, |_| self.stage(staged, &own, slots))?;
        let is_own = |id: u64| find(task.own, id).is_some();
        let in_use: Vec<_> = staged.extract_if(.., |(id, _)| is_own(*id)).collect();
        let whole: Vec<&B::Witness> =
            own.iter().map(|(id, _)| find(&in_use, *id).expect("it is loaded")).collect();
        let outcome = thread::scope(|scope| {
            let _closing = Closing(task.ahead);
            scope.spawn(|| {
                let room = slots - own.len();
                let ahead = task.ahead.0.wait().iter().filter(|(id, _)| !is_own(*id)).take(room);
                // A load that fails is tried again, and reported, by the task that needs it.
                let _ = self.stage(staged, &ahead.collect::<Vec<_>>(), room);
            });
            let mut running = Running { watch, turn, whole: Some(&whole) };
            work(&mut running).and_then(|value| Ok((value, running.watch.laps()?)))
        });
        staged.extend(in_use);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};

    use blstrs::Scalar;

    use super::*;
    use crate::{
        backend::{Demand, cpu::Cpu},
        r1cs::reference::pack,
    };

    fn lane() -> Lane<Cpu> {
        let layout = LaneLayout { demand: Demand::default(), slots: 2 };
        Lane::new(&Cpu::new(0).unwrap(), layout).unwrap()
    }

    fn numbered(id: u64) -> (u64, Witness) {
        (id, pack(&[Scalar::from(id)]))
    }

    /// The value that a task finds on the lane. `next` is given while it runs.
    fn run(lane: &Lane<Cpu>, own: (u64, Witness), next: Vec<(u64, Witness)>) -> Result<Scalar> {
        let task =
            LaneInput { own: &[own], ahead: &Ahead::default(), urgency: 0, progress: &|| () };
        let found = lane.run(&task, |running| {
            task.ahead.give(next);
            Ok(running.whole.unwrap()[0].values[0])
        });
        Ok(found?.0)
    }

    /// A witness that is found only if the lane has it already.
    fn unreadable(id: u64) -> (u64, Witness) {
        let (id, witness) = numbered(id);
        witness.file.set_len(0).unwrap();
        (id, witness)
    }

    #[test]
    fn witnesses_that_come_during_a_task_are_loaded_for_the_next_if_there_is_room() {
        let lane = lane();
        assert_eq!(run(&lane, numbered(2), [2, 3, 4].map(numbered).into()).unwrap(), 2.into());
        assert!(lane.staged.lock().len() == 2);
        assert_eq!(run(&lane, unreadable(3), vec![numbered(5)]).unwrap(), 3.into());
        assert_eq!(run(&lane, unreadable(3), Vec::new()).unwrap(), 3.into());
        assert_eq!(run(&lane, unreadable(5), vec![unreadable(6)]).unwrap(), 5.into());
        assert_eq!(run(&lane, numbered(6), Vec::new()).unwrap(), 6.into());
        assert!(run(&lane, unreadable(4), Vec::new()).is_err());
    }

    #[test]
    fn a_task_that_panics_does_not_wait_for_the_next() {
        let (lane, own) = (lane(), &[numbered(2)]);
        let task = LaneInput { own, ahead: &Ahead::default(), urgency: 0, progress: &|| () };
        assert!(catch_unwind(AssertUnwindSafe(|| lane.run::<()>(&task, |_| panic!()))).is_err());
    }
}
