//! Adds a matrix's transpose times a point for each row to a file's point for each variable.

use std::os::unix::fs::FileExt;

use anyhow::{Context, Result};
use blstrs::G1Projective as G1;
use rayon::prelude::*;

use super::key_file::Section;
use crate::{
    backend::{Backend, Curve},
    r1cs::{Instance, Matrices, Side, Sparse, Term},
};

/// About how many rows are transposed at a time.
const ROWS: u32 = if cfg!(test) { 300 } else { 1 << 22 };
/// A longer column is summed in parts, since each part is one thread's work on a GPU.
const PART_TERMS: usize = 16;
/// The points that are read and written together.
const PAGE_POINTS: u32 = if cfg!(test) { 50 } else { 1 << 10 };

/// The terms of some rows, in parts of columns, and each part's variable, in rising order.
fn columns(matrices: &Matrices, pieces: &[(&Sparse, &Instance)]) -> (Sparse, Vec<u32>) {
    let terms = pieces.par_iter().flat_map(|&(sparse, instance)| {
        (0..sparse.rows()).into_par_iter().flat_map_iter(move |row| {
            sparse.row(row).iter().map(move |&term| {
                let column = instance.first_row + row as u32;
                (matrices.variable(instance, term) as u32, Term { column, ..term })
            })
        })
    });
    let mut terms: Vec<(u32, Term)> = terms.collect();
    terms.par_sort_unstable_by_key(|&(variable, _)| variable);
    let (mut parts, mut variables) = (Sparse::default(), Vec::new());
    for part in terms.chunk_by(|a, b| a.0 == b.0).flat_map(|column| column.chunks(PART_TERMS)) {
        variables.push(part[0].0);
        parts.terms.extend(part.iter().map(|&(_, term)| term));
        parts.starts.push(parts.terms.len() as u32);
    }
    (parts, variables)
}

/// Adds each addend to its variable's point. The variables are in one page, in rising order.
fn add_to_page(sums: &Section, addends: &[(u32, G1)]) -> Result<()> {
    let (first, last) = (addends[0].0 as usize, addends[addends.len() - 1].0 as usize);
    let offset = sums.offset + (first * G1::BYTES) as u64;
    let mut page = vec![0; (last + 1 - first) * G1::BYTES];
    sums.file.read_exact_at(&mut page, offset)?;
    let (mut places, mut totals) = (Vec::new(), Vec::new());
    for parts in addends.chunk_by(|a, b| a.0 == b.0) {
        let place = (parts[0].0 as usize - first) * G1::BYTES;
        let old = G1::decode(&page[place..][..G1::BYTES]).with_context(|| {
            format!("variable {}'s point in query L is not on the curve", parts[0].0)
        })?;
        places.push(place);
        totals.push(parts[1..].iter().fold(parts[0].1 + old, |total, (_, part)| total + part));
    }
    for (place, bytes) in
        places.into_iter().zip(G1::encode(&G1::normalize(&totals)).chunks(G1::BYTES))
    {
        page[place..][..G1::BYTES].copy_from_slice(bytes);
    }
    Ok(sums.file.write_all_at(&page, offset)?)
}

pub fn add_transposed<B: Backend>(
    backend: &B,
    matrices: &Matrices,
    side: Side,
    points: &B::Points<G1>,
    sums: &Section,
) -> Result<()> {
    let instances = matrices.instances().into_iter();
    let pieces: Vec<_> = instances.map(|(template, at)| (template.side(side), at)).collect();
    for pieces in pieces.chunk_by(|a, b| a.1.first_row / ROWS == b.1.first_row / ROWS) {
        let (parts, variables) = columns(matrices, pieces);
        let addends = backend.sum_points(points, &parts, &matrices.coefficients)?;
        let addends: Vec<(u32, G1)> = variables.into_par_iter().zip(addends).collect();
        let pages = addends.par_chunk_by(|a, b| a.0 / PAGE_POINTS == b.0 / PAGE_POINTS);
        pages.try_for_each(|addends| add_to_page(sums, addends))?;
    }
    Ok(())
}
