//! Times the stages of a task on the device's clock, without making it wait between them.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use crate::backend::Backend;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Stage {
    /// Of the witnesses that were not on the device yet.
    Upload,
    /// The matrices times a witness.
    Evaluate,
    /// With the element-wise products between them and, in a lean quotient, the matrices too.
    Ntt,
    /// Over the key's query of this name.
    Msm(char),
}

#[derive(Deserialize, Serialize)]
pub struct Lap {
    pub stage: Stage,
    pub start: SystemTime,
    pub time: Duration,
}

pub struct Stopwatch<'a, B: Backend> {
    backend: &'a B,
    started: SystemTime,
    origin: B::Mark,
    ends: Vec<(Stage, B::Mark)>,
}

impl<'a, B: Backend> Stopwatch<'a, B> {
    /// The lane is idle, so the device's clock and the host's can be set side by side.
    pub fn start(backend: &'a B) -> Result<Self> {
        Ok(Self { backend, started: SystemTime::now(), origin: backend.mark()?, ends: Vec::new() })
    }

    /// Runs or queues a stage, which starts when the one before it ends.
    pub fn time<T>(&mut self, stage: Stage, work: impl FnOnce(&B) -> Result<T>) -> Result<T> {
        let value = work(self.backend)?;
        self.ends.push((stage, self.backend.mark()?));
        Ok(value)
    }

    pub fn laps(self) -> Result<Vec<Lap>> {
        let (mut start, mut last, mut laps) = (self.started, self.origin, Vec::new());
        for (stage, end) in self.ends {
            let time = self.backend.between(&last, &end)?;
            laps.push(Lap { stage, start, time });
            (start, last) = (start + time, end);
        }
        Ok(laps)
    }
}
