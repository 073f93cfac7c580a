//! Adds a matrix's transpose times a point for each row to a file's point for each variable.

use std::{os::unix::fs::FileExt, sync::mpsc, thread};

use anyhow::{Context, Result};
use blstrs::G1Projective as G1;
use group::Group;
use rayon::prelude::*;

use super::key_file::Section;
use crate::{
    backend::{Backend, Curve},
    r1cs::{Instance, Matrices, Side, Sparse, Term, Unpacked},
};

/// About how many rows are transposed at a time.
const ROWS: usize = if cfg!(test) { 300 } else { 1 << 22 };
/// A longer column is summed in parts, since each part is one thread's work on a GPU.
const PART_TERMS: usize = 16;
/// The points that are read and written together.
const PAGE_POINTS: u32 = if cfg!(test) { 50 } else { 1 << 10 };

/// A template's matrix by columns.
struct Columns {
    /// A row for each part of a column. Its terms name the template's rows.
    parts: Sparse,
    /// A term of the template for each part, which names its variable.
    variables: Vec<Term>,
}

impl Columns {
    fn of(sparse: &Sparse) -> Self {
        let of_row = |row: usize| sparse.row(row).iter().map(move |&term| (term, row as u32));
        let mut terms: Vec<(Term, u32)> = (0..sparse.rows()).flat_map(of_row).collect();
        terms.par_sort_unstable_by_key(|(term, _)| term.column);
        let (mut parts, mut variables) = (Sparse::default(), Vec::new());
        let columns = terms.chunk_by(|a, b| a.0.column == b.0.column);
        for part in columns.flat_map(|column| column.chunks(PART_TERMS)) {
            variables.push(part[0].0);
            parts.terms.extend(part.iter().map(|&(term, column)| Term { column, ..term }));
            parts.starts.push(parts.terms.len() as u32);
        }
        Self { parts, variables }
    }

    /// The parts of some instances, with the circuit's rows in their terms, and each part's variable.
    fn of_instances(&self, matrices: &Matrices, instances: &[Instance]) -> (Sparse, Vec<u32>) {
        let (mut parts, mut variables) = (Sparse::default(), Vec::new());
        for at in instances {
            let before = parts.terms.len() as u32;
            parts.starts.extend(self.parts.starts[1..].iter().map(|start| before + start));
            let moved = |&term: &Term| Term { column: at.first_row + term.column, ..term };
            parts.terms.extend(self.parts.terms.iter().map(moved));
            variables.extend(self.variables.iter().map(|&term| matrices.variable(at, term) as u32));
        }
        (parts, variables)
    }
}

/// Adds each addend to its variable's point. The variables are in one page, in rising order.
fn add_to_page(sums: &Section, addends: &[(u32, &G1)]) -> Result<()> {
    let (first, last) = (addends[0].0 as usize, addends[addends.len() - 1].0 as usize);
    let offset = sums.offset + (first * G1::BYTES) as u64;
    let mut page = vec![0; (last + 1 - first) * G1::BYTES];
    sums.file.read_exact_at(&mut page, offset)?;
    let (mut places, mut totals) = (Vec::new(), Vec::new());
    for parts in addends.chunk_by(|a, b| a.0 == b.0) {
        let place = (parts[0].0 as usize - first) * G1::BYTES;
        let old = G1::decode(&page[place..][..G1::BYTES])
            .with_context(|| format!("a point of variable {} is not on the curve", parts[0].0))?;
        places.push(place);
        totals.push(parts[1..].iter().fold(parts[0].1 + old, |total, &(_, part)| total + part));
    }
    for (place, bytes) in
        places.into_iter().zip(G1::encode(&G1::normalize(&totals)).chunks(G1::BYTES))
    {
        page[place..][..G1::BYTES].copy_from_slice(bytes);
    }
    Ok(sums.file.write_all_at(&page, offset)?)
}

/// Adds each addend to its variable's point. Returns what the addends come to for the witness `at`.
fn add_to_variables(
    sums: &Section,
    (variables, addends): (Vec<u32>, Vec<G1>),
    at: Option<&Unpacked>,
) -> Result<G1> {
    let mut addends: Vec<(u32, &G1)> = variables.into_iter().zip(&addends).collect();
    addends.par_sort_by_key(|&(variable, _)| variable);
    let pages = addends.par_chunk_by(|a, b| a.0 / PAGE_POINTS == b.0 / PAGE_POINTS);
    pages.try_for_each(|addends| add_to_page(sums, addends))?;
    let term = |&(variable, &addend): &(u32, &G1)| {
        let (at, variable) = (at?, variable as usize);
        at.is_one(variable).then_some(addend).or_else(|| Some(addend * at.wide(variable)?))
    };
    Ok(addends.par_iter().filter_map(term).sum())
}

/// With a witness as `origin`, the first variable, which is the constant one, also loses as much as
/// makes the added linear form zero there.
pub fn add_transposed<B: Backend>(
    backend: &B,
    (matrices, side): (&Matrices, Side),
    points: &B::Points<G1>,
    sums: &Section,
    origin: Option<&Unpacked>,
) -> Result<()> {
    // The host adds to the file while the back end sums the next instances.
    let (deliver, delivered) = mpsc::sync_channel(0);
    let add_all = move || -> Result<G1> {
        delivered.into_iter().map(|addends| add_to_variables(sums, addends, origin)).sum()
    };
    let sum_all = |deliver: mpsc::SyncSender<_>| -> Result<()> {
        for template in &matrices.templates {
            let (columns, rows) = (Columns::of(template.side(side)), template.side(side).rows());
            for instances in template.instances.chunks(ROWS.div_ceil(rows.max(1))) {
                let (parts, variables) = columns.of_instances(matrices, instances);
                let addends = backend.sum_points(points, &parts, &matrices.coefficients)?;
                if deliver.send((variables, addends)).is_err() {
                    // The host has an error of its own to report.
                    return Ok(());
                }
            }
        }
        Ok(())
    };
    let at_origin = thread::scope(|scope| {
        let host = scope.spawn(add_all);
        sum_all(deliver).and(host.join().expect("adding to the file panicked"))
    })?;
    match bool::from(at_origin.is_identity()) {
        true => Ok(()),
        false => add_to_page(sums, &[(0, &-at_origin)]),
    }
}
