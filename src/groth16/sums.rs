//! The queries A, B and L times a batch of witnesses.
//!
//! If they are streamed, the boolean variables go on a small side lane, under the quotients. The wide
//! variables are under 2% of a PoRep's, but take most of the additions, and a side lane would cut
//! them into thousands of small passes. So their points are gathered from the file, and go in one
//! MSM for each query, between two quotients and in the quotients' memory.

use std::{
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use anyhow::{Result, ensure};
use blstrs::{G1Projective as G1, G2Projective as G2};
use group::Group;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::{
    LaneInput, Lap, Stage,
    lane::{Lane, Running},
    layout::LaneLayout,
    query::WitnessQuery,
};
use crate::{
    backend::Backend,
    r1cs::{Bits, Witness},
};

/// The parts of a proof that are linear in the witness.
#[derive(PartialEq, Deserialize, Serialize)]
pub struct Sums {
    pub(super) a: G1,
    pub(super) b: G2,
    pub l: G1,
}

/// The sums of each witness of a batch, and the stages' times.
type Summed = (Vec<Sums>, Vec<Lap>);

pub struct WitnessQueries<B: Backend> {
    a: WitnessQuery<B, G1>,
    b: WitnessQuery<B, G2>,
    l: WitnessQuery<B, G1>,
    /// Which way the next sums go through the key. They take turns, so that each starts with what
    /// the last left in the page cache: a scan in one direction never hits a cache smaller than it.
    backwards: AtomicBool,
}

impl<B: Backend> WitnessQueries<B> {
    pub fn new(a: WitnessQuery<B, G1>, b: WitnessQuery<B, G2>, l: WitnessQuery<B, G1>) -> Self {
        Self { a, b, l, backwards: AtomicBool::new(false) }
    }

    /// `prepare` is called once the task has the lane.
    pub fn sums(&self, lane: &Lane<B>, task: &LaneInput, prepare: impl FnOnce()) -> Result<Summed> {
        lane.run(task, |Running { watch, turn, whole }| {
            prepare();
            let backwards = self.backwards.fetch_not(Relaxed);
            let [mut a, mut l] = [(); 2].map(|()| vec![G1::identity(); task.own.len()]);
            let mut b = vec![G2::identity(); task.own.len()];
            let mut add = |z: &[&B::Witness], variables: &Range<usize>| {
                let (on, of) = ((lane, *turn), (z, variables));
                let queries = if backwards { ['L', 'B', 'A'] } else { ['A', 'B', 'L'] };
                queries.into_iter().try_for_each(|query| {
                    watch.time(Stage::Msm(query), |_| match query {
                        'A' => self.a.add_to(&mut a, on, of, backwards),
                        'B' => self.b.add_to(&mut b, on, of, backwards),
                        _ => self.l.add_to(&mut l, on, of, backwards),
                    })
                })
            };
            match whole {
                Some(z) => add(z, &(0..task.own[0].1.shape.variables))?,
                None => {
                    let mut slices = lane.slices(task.own);
                    if backwards {
                        slices.reverse();
                    }
                    for slice in slices {
                        let load = |(_, z): &(u64, _)| lane.backend.load_witness(z, slice.clone());
                        let z: Vec<_> = task.own.iter().map(load).collect::<Result<_>>()?;
                        add(&z.iter().collect::<Vec<_>>(), &slice)?;
                    }
                }
            }
            Ok(a.into_iter().zip(b).zip(l).map(|((a, b), l)| Sums { a, b, l }).collect())
        })
    }
}

/// The wide variables, which are the same in every witness of a circuit, and their queries.
struct Wide<B: Backend> {
    variables: Bits,
    queries: WitnessQueries<B>,
}

/// The lanes on which streamed sums run beside a main lane's quotients.
pub struct SideLanes<B: Backend> {
    booleans: Lane<B>,
    /// In the main lane's working memory.
    inner: Lane<B>,
    /// From the first witness.
    wide: Mutex<Option<Arc<Wide<B>>>>,
}

impl<B: Backend> SideLanes<B> {
    pub fn new(device: &B, layout: LaneLayout, main: &Lane<B>) -> Result<Self> {
        Ok(Self { booleans: Lane::new(device, layout)?, inner: main.inner()?, wide: None.into() })
    }

    fn wide(&self, all: &WitnessQueries<B>, witness: &Witness) -> Result<Arc<Wide<B>>> {
        Ok(match &mut *self.wide.lock() {
            Some(wide) => wide.clone(),
            unknown => {
                let (backend, variables) = (&self.inner.backend, witness.wide_set()?);
                let queries = WitnessQueries::new(
                    all.a.restricted(backend, &variables)?,
                    all.b.restricted(backend, &variables)?,
                    all.l.restricted(backend, &variables)?,
                );
                unknown.insert(Arc::new(Wide { variables, queries })).clone()
            }
        })
    }

    fn wide_sums(
        &self,
        all: &WitnessQueries<B>,
        main: &Lane<B>,
        task: &LaneInput,
    ) -> Result<Summed> {
        let wide = self.wide(all, &task.own[0].1)?;
        let values = |(id, z): &(u64, Witness)| {
            ensure!(z.wide_set()? == wide.variables, "witnesses differ in their wide variables");
            Ok((*id, z.wide_values()?))
        };
        let own = &task.own.iter().map(values).collect::<Result<Vec<_>>>()?;
        let task = LaneInput { own, ..*task };
        main.while_idle(&self.inner, || wide.queries.sums(&self.inner, &task, || ()))
    }

    pub fn sums(
        &self,
        all: &WitnessQueries<B>,
        main: &Lane<B>,
        task: &LaneInput,
    ) -> Result<Summed> {
        let booleans = |(id, z): &(u64, Witness)| Ok((*id, z.booleans()?));
        let own = &task.own.iter().map(booleans).collect::<Result<Vec<_>>>()?;
        let (booleans, wide) = thread::scope(|scope| {
            let wide = scope.spawn(|| self.wide_sums(all, main, task));
            let booleans = all.sums(&self.booleans, &LaneInput { own, ..*task }, || ());
            (booleans, wide.join().expect("the sums over wide variables panicked"))
        });
        let ((mut sums, mut laps), (wide, wide_laps)) = (booleans?, wide?);
        for (sum, wide) in sums.iter_mut().zip(wide) {
            *sum = Sums { a: sum.a + wide.a, b: sum.b + wide.b, l: sum.l + wide.l };
        }
        laps.extend(wide_laps);
        Ok((sums, laps))
    }
}
