//! One of a key's lists of points: as much as fits stays loaded, and the rest is streamed.

use std::{ops::Range, thread};

use anyhow::{Context, Result, ensure};

use super::key_file::Section;
use crate::{
    backend::{Backend, Curve, Selection, Stay},
    r1cs::Mask,
};

/// A run of variables, and their points' places in the query.
struct Piece {
    variables: Range<usize>,
    points: Range<usize>,
}

impl Piece {
    /// The longest piece from variable `start` whose points take at most `bytes`.
    fn within<C: Curve>(used: &Mask, start: usize, bytes: u64) -> Self {
        let end = used.reach(start, (bytes / C::BYTES as u64) as usize);
        Self { variables: start..end, points: used.rank(start)..used.rank(end) }
    }

    fn load<B: Backend, C: Curve>(
        &self,
        backend: &B,
        section: &Section,
        stay: Stay,
    ) -> Result<B::Points<C>> {
        let source = section.points::<C>(self.points.clone());
        backend
            .load_points(source, stay)
            .with_context(|| format!("reading {}", section.path.display()))
    }
}

/// The bytes left for resident points, and the bytes of a streamed piece.
pub struct Room {
    pub resident: u64,
    pub piece: u64,
}

pub struct Query<B: Backend, C: Curve> {
    section: Section,
    used: B::Mask,
    resident: (Piece, B::Points<C>),
    streamed: Vec<Piece>,
}

impl<B: Backend, C: Curve> Query<B, C> {
    /// Loads the points of the variables in `used` while there is room, and takes their size off it.
    pub fn load(backend: &B, section: &Section, used: &Mask, room: &mut Room) -> Result<Self> {
        ensure!(
            section.count == used.count(),
            "{} is for another circuit: a query has {} points, not {}",
            section.path.display(),
            section.count,
            used.count()
        );
        let resident = Piece::within::<C>(used, 0, room.resident);
        room.resident -= (resident.points.len() * C::BYTES) as u64;
        let next = |last: &Piece| {
            (last.points.end < section.count)
                .then(|| Piece::within::<C>(used, last.variables.end, room.piece))
        };
        let streamed = std::iter::successors(next(&resident), next).collect();
        let points = resident.load(backend, section, Stay::Resident)?;
        Ok(Self {
            section: section.clone(),
            used: backend.load_mask(used)?,
            resident: (resident, points),
            streamed,
        })
    }

    /// Visits every piece, reading the next while `visit` works on one.
    fn for_each(
        &self,
        backend: &B,
        mut visit: impl FnMut(&Piece, &B::Points<C>) -> Result<()>,
    ) -> Result<()> {
        let mut current: Option<(&Piece, B::Points<C>)> = None;
        for upcoming in self.streamed.iter().map(Some).chain([None]) {
            current = thread::scope(|scope| {
                let reader = upcoming.map(|piece| {
                    scope.spawn(move || {
                        anyhow::Ok((piece, piece.load(backend, &self.section, Stay::Streamed)?))
                    })
                });
                let (piece, points) = match &current {
                    Some((piece, points)) => (*piece, points),
                    None => (&self.resident.0, &self.resident.1),
                };
                if !piece.points.is_empty() {
                    visit(piece, points)?;
                }
                reader.map(|reader| reader.join().expect("the key's reader panicked")).transpose()
            })?;
        }
        Ok(())
    }

    /// The sum of each point times the scalar of its index.
    pub fn msm(&self, backend: &B, scalars: &B::Vector) -> Result<C> {
        let mut sum = C::identity();
        self.for_each(backend, |piece, points| {
            sum += backend.msm::<C>(points, scalars, piece.points.start)?;
            Ok(())
        })?;
        Ok(sum)
    }

    /// For each witness, the sum of each point times its variable.
    pub fn witness_msm(&self, backend: &B, witnesses: &[&B::Witness]) -> Result<Vec<C>> {
        let mut sums = vec![C::identity(); witnesses.len()];
        self.for_each(backend, |piece, points| {
            let selection = Selection { used: &self.used, variables: piece.variables.clone() };
            let parts = backend.witness_msm::<C>(points, selection, witnesses)?;
            sums.iter_mut().zip(parts).for_each(|(sum, part)| *sum += part);
            Ok(())
        })?;
        Ok(sums)
    }
}
