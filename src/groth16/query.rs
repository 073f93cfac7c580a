//! A key's lists of points: as much as fits stays loaded, and the rest is streamed.

use std::{
    mem,
    ops::Range,
    path::Path,
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use blstrs::G1Projective as G1;
use group::Group;
use parking_lot::Mutex;

use super::{key_file::Section, lane::Lane};
use crate::{
    backend::{Backend, Curve, DeviceBackend, Selection, Stay, Subset, Turn},
    r1cs::{Bits, Mask},
};

/// How many pieces a lane holds at a time.
const SLOTS: usize = 2;

/// The context of any error in loading a key's points.
#[derive(Debug, thiserror::Error)]
#[error("reading {}", .0.display())]
pub struct Unreadable(Arc<Path>);

/// A query's points in its file: all of a section's, or a subset of them.
type Stored<'a> = (&'a Section, Option<&'a Subset>);

fn load<B: Backend, C: Curve>(
    backend: &B,
    (section, subset): Stored,
    points: Range<usize>,
    stay: Stay,
) -> Result<B::Points<C>> {
    let source = match subset {
        Some(subset) => section.points::<C>(0..section.count).select(subset, points),
        None => section.points::<C>(points),
    };
    backend.load_points(source, stay).with_context(|| Unreadable(section.path.clone()))
}

/// Pieces of a query, which a thread loads in order as slots come free.
struct Reader<'a, P> {
    loaded: mpsc::Receiver<Result<P>>,
    freed: mpsc::Sender<()>,
    turn: &'a Turn<'a>,
}

impl<P> Reader<'_, P> {
    fn next(&self) -> Result<P> {
        self.turn.aside(|| self.loaded.recv()).context("the key's reader has stopped")?
    }

    fn release(&self, points: P) {
        drop(points);
        // This fails only if every piece has been read.
        let _ = self.freed.send(());
    }
}

fn reading<B: Backend, C: Curve, T>(
    (backend, turn): (&B, &Turn),
    stored: Stored,
    pieces: &[Range<usize>],
    free_slots: usize,
    body: impl FnOnce(Reader<B::Points<C>>) -> Result<T>,
) -> Result<T> {
    let ((freed, slots), (deliver, loaded)) = (mpsc::channel(), mpsc::channel());
    thread::scope(|scope| {
        if !pieces.is_empty() {
            scope.spawn(move || {
                let slots = std::iter::repeat_n((), free_slots).chain(slots);
                pieces.iter().zip(slots).try_for_each(|(piece, ())| {
                    deliver.send(load::<B, C>(backend, stored, piece.clone(), Stay::Streamed)).ok()
                })
            });
        }
        body(Reader { loaded, freed, turn })
    })
}

/// A streamed piece that is on a lane, with its place in its query.
type Kept<B> = (Range<usize>, <B as DeviceBackend>::Points<G1>);

/// Query H, which has a point for each element of a vector.
pub struct QuotientQuery<B: Backend> {
    section: Section,
    resident: B::Points<G1>,
    streamed: Vec<Range<usize>>,
    /// The pieces that the last MSM ended on, which the next one starts with.
    kept: Mutex<Vec<Kept<B>>>,
}

impl<B: Backend> QuotientQuery<B> {
    pub fn load(lane: &Lane<B>, section: &Section, resident_bytes: u64) -> Result<Self> {
        let first = section.count.min(resident_bytes as usize / G1::BYTES);
        let rest = section.count - first;
        let pieces = rest.div_ceil(lane.piece_points::<G1>().max(1));
        let start = |piece: usize| first + piece * rest / pieces;
        Ok(Self {
            section: section.clone(),
            resident: load(&lane.backend, (section, None), 0..first, Stay::Resident)?,
            streamed: (0..pieces).map(|piece| start(piece)..start(piece + 1)).collect(),
            kept: Mutex::default(),
        })
    }

    /// Frees the lane's slots for another query.
    pub fn forget(&self) {
        self.kept.lock().clear();
    }

    /// The sum of each point times the scalar of its index.
    pub fn msm(&self, backend: &B, turn: &Turn, scalars: &B::Vector) -> Result<G1> {
        let mut kept = self.kept.lock();
        let (found, mut missing) = (mem::take(&mut *kept), self.streamed.clone());
        missing.retain(|piece| found.iter().all(|(other, _)| other != piece));
        let free_slots = SLOTS - found.len();
        reading::<B, G1, _>(
            (backend, turn),
            (&self.section, None),
            &missing,
            free_slots,
            |reader| {
                let (mut sum, mut left) = (G1::identity(), self.streamed.len());
                let mut visit = |(piece, points): Kept<B>| {
                    sum += backend.msm::<G1>(&points, scalars, piece.start)?;
                    left -= 1;
                    if left < SLOTS {
                        kept.push((piece, points))
                    } else {
                        reader.release(points)
                    };
                    anyhow::Ok(())
                };
                found.into_iter().try_for_each(&mut visit)?;
                let resident = backend.msm::<G1>(&self.resident, scalars, 0)?;
                missing.iter().try_for_each(|piece| visit((piece.clone(), reader.next()?)))?;
                Ok(sum + resident)
            },
        )
    }
}

/// Query A, B or L, which has a point for each variable in a set.
pub struct WitnessQuery<B: Backend, C: Curve> {
    section: Section,
    /// If the query has only some of the section's points.
    subset: Option<Subset>,
    used: Mask,
    loaded_mask: B::Mask,
    /// The points of the variables before `resident_end`.
    resident: B::Points<C>,
    resident_end: usize,
}

impl<B: Backend, C: Curve> WitnessQuery<B, C> {
    /// Loads points while there is `room`, and takes their size off it.
    pub fn load(backend: &B, section: &Section, used: Mask, room: &mut u64) -> Result<Self> {
        section.check_count(&used)?;
        let resident_end = used.reach(0, *room as usize / C::BYTES);
        *room -= (used.rank(resident_end) * C::BYTES) as u64;
        Ok(Self {
            section: section.clone(),
            subset: None,
            resident: load(backend, (section, None), 0..used.rank(resident_end), Stay::Resident)?,
            resident_end,
            loaded_mask: backend.load_mask(&used)?,
            used,
        })
    }

    /// The query for witnesses that have only these variables. None of its points is resident.
    pub fn restricted(&self, backend: &B, variables: &Bits) -> Result<Self> {
        let (mut used, mut subset) = (Bits::default(), Subset::default());
        for variable in variables.members() {
            let has_point = self.used.bits().get(variable);
            used.push(has_point.into(), 1);
            subset.extend(has_point.then(|| self.used.rank(variable)));
        }
        let used = Mask::from(used);
        Ok(Self {
            section: self.section.clone(),
            subset: Some(subset),
            resident: load(backend, (&self.section, None), 0..0, Stay::Resident)?,
            resident_end: 0,
            loaded_mask: backend.load_mask(&used)?,
            used,
        })
    }

    /// Adds to each witness's sum each point of some `variables` times its variable.
    pub fn add_to(
        &self,
        sums: &mut [C],
        (lane, turn): (&Lane<B>, &Turn),
        (witnesses, variables): (&[&B::Witness], &Range<usize>),
        backwards: bool,
    ) -> Result<()> {
        let (used, stored) = (&self.used, (&self.section, self.subset.as_ref()));
        let split = self.resident_end.clamp(variables.start, variables.end);
        let (mut runs, mut start) = (Vec::new(), split);
        while used.rank(start) < used.rank(variables.end) {
            let end = used.reach(start, lane.piece_points::<C>()).min(variables.end);
            runs.push(mem::replace(&mut start, end)..end);
        }
        if backwards {
            runs.reverse();
        }
        let pieces: Vec<_> =
            runs.iter().map(|run| used.rank(run.start)..used.rank(run.end)).collect();

        let mut add = |points: &B::Points<C>, variables: Range<usize>, first_point: usize| {
            let selection = Selection { used: &self.loaded_mask, variables, first_point };
            let parts = lane.backend.witness_msm::<C>(points, selection, witnesses)?;
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
            anyhow::Ok(())
        };
        reading::<B, C, _>((&lane.backend, turn), stored, &pieces, SLOTS, |reader| {
            if variables.start < split {
                add(&self.resident, variables.start..split, used.rank(variables.start))?;
            }
            runs.into_iter().try_for_each(|run| {
                let points = reader.next()?;
                add(&points, run, 0).map(|()| reader.release(points))
            })
        })
    }
}
