//! One of a key's lanes, and the witnesses on it.

use std::{cmp::Reverse, ops::Range, thread};

use anyhow::Result;
use parking_lot::Mutex;

use super::{Lap, Stage, Stopwatch, layout::LaneLayout};
use crate::{
    backend::{Backend, Curve, Turn, last_fitting},
    r1cs::Witness,
};

/// Witnesses with their ids. Later witnesses have higher ids.
pub type Numbered = [(u64, Witness)];

/// One step of proving.
pub struct Task<'a> {
    pub own: &'a Numbered,
    /// The next task's witnesses, which are loaded meanwhile if there is room.
    pub ahead: &'a Numbered,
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

    /// Runs a task, and loads the next one's witnesses meanwhile.
    pub fn run<T>(
        &self,
        task: &Task,
        work: impl FnOnce(&mut Running<B>) -> Result<T>,
    ) -> Result<(T, Vec<Lap>)> {
        let (staged, slots) = (&mut *self.staged.lock(), self.layout.slots);
        let turn = &self.backend.pacer().turn(task.urgency, task.progress);
        let mut watch = Stopwatch::start(&self.backend)?;
        if slots == 0 {
            let mut running = Running { watch, turn, whole: None };
            return Ok((work(&mut running)?, running.watch.laps()?));
        }

        let (own, ahead) = (task.own, &task.ahead[..task.ahead.len().min(slots - task.own.len())]);
        let wanted = || own.iter().chain(ahead).map(|&(id, _)| id);
        let missing = wanted().filter(|&id| find(staged, id).is_none()).count();
        staged.sort_by_key(|&(id, _)| Reverse((wanted().any(|other| other == id), id)));
        staged.truncate(slots - missing);
        let load_missing = |witnesses: &Numbered, staged: &[(u64, B::Witness)]| -> Result<Vec<_>> {
            let missing = witnesses.iter().filter(|&&(id, _)| find(staged, id).is_none());
            let load = |z: &Witness| self.backend.load_witness(z, 0..z.shape.variables);
            missing.map(|(id, z)| Ok((*id, load(z)?))).collect()
        };

        staged.extend(watch.time(Stage::Upload, |_| load_missing(own, staged))?);
        let whole: Vec<&B::Witness> =
            own.iter().map(|&(id, _)| find(staged, id).expect("it is loaded")).collect();
        let (outcome, prefetched) = thread::scope(|scope| {
            let prefetch = scope.spawn(|| load_missing(ahead, staged));
            let mut running = Running { watch, turn, whole: Some(&whole) };
            let outcome = work(&mut running).and_then(|value| Ok((value, running.watch.laps()?)));
            (outcome, prefetch.join())
        });
        // A load that failed is tried again, and reported, by the task that needs it.
        if let Ok(Ok(prefetched)) = prefetched {
            staged.extend(prefetched);
        }
        outcome
    }
}
