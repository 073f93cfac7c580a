//! Matrices and witnesses on the GPU, and their product.

use std::os::unix::fs::FileExt;

use anyhow::Result;
use bytemuck::cast_slice;

use super::{
    Cuda,
    layout::{self, scalar_bytes},
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::{
    backend::Order,
    r1cs::{Instance, Mask, Matrices, Side, Sparse, Witness},
};

/// A row with more terms than this is shared among `LANES` threads.
const SHORT_ROW: usize = 12;
const LANES: usize = 16;

/// One matrix of one template, as offsets into the circuit's buffer.
struct Rows {
    starts: u64,
    terms: u64,
    instances: u64,
    instance_count: usize,
    /// The short rows' numbers and how many there are, then the long rows'.
    by_length: [(u64, usize); 2],
}

pub struct GpuMatrices {
    buffer: Buffer,
    ports: u64,
    sides: [Vec<Rows>; 2],
    rows: usize,
    domain: usize,
}

pub struct GpuMask {
    _buffer: Buffer,
    pub view: layout::Mask,
    pub len: usize,
}

pub struct GpuWitness {
    _buffer: Buffer,
    pub view: layout::Witness,
    /// The number of wide variables before each word.
    pub wide_ranks: Vec<u32>,
}

/// Arrays laid end to end, each at a multiple of 16 bytes.
#[derive(Default)]
struct Image(Vec<u8>);

impl Image {
    fn add(&mut self, bytes: &[u8]) -> u64 {
        self.0.resize(self.0.len().next_multiple_of(16), 0);
        self.0.extend_from_slice(bytes);
        (self.0.len() - bytes.len()) as u64
    }

    fn add_rows(&mut self, sparse: &Sparse, instances: &[Instance]) -> Rows {
        let (short, long): (Vec<u32>, Vec<u32>) =
            (0..sparse.rows() as u32).partition(|&row| sparse.row(row as usize).len() <= SHORT_ROW);
        Rows {
            starts: self.add(cast_slice(&sparse.starts)),
            terms: self.add(cast_slice(&sparse.terms)),
            instances: self.add(cast_slice(instances)),
            instance_count: instances.len(),
            by_length: [short, long].map(|rows| (self.add(cast_slice(&rows)), rows.len())),
        }
    }
}

impl Cuda {
    pub(super) fn upload_matrices(&self, matrices: &Matrices) -> Result<GpuMatrices> {
        let mut image = Image::default();
        image.add(scalar_bytes(&matrices.coefficients));
        let ports = image.add(cast_slice(&matrices.ports));
        let sides = [Side::A, Side::B].map(|side| {
            matrices.templates.iter().map(|t| image.add_rows(t.side(side), &t.instances)).collect()
        });
        let buffer = self.uploader.copy(&image.0)?;
        Ok(GpuMatrices { buffer, ports, sides, rows: matrices.rows, domain: matrices.domain() })
    }

    pub(super) fn upload_mask(&self, mask: &Mask) -> Result<GpuMask> {
        let (words, ranks): (&[u8], &[u8]) =
            (cast_slice(mask.bits().words()), cast_slice(mask.ranks()));
        let buffer = self.uploader.copy(&[words, ranks].concat())?;
        let view =
            layout::Mask { words: buffer.address(), ranks: buffer.address() + words.len() as u64 };
        Ok(GpuMask { _buffer: buffer, view, len: mask.bits().len() })
    }

    pub(super) fn upload_witness(&self, witness: &Witness) -> Result<GpuWitness> {
        let buffer = self.reserved()?.witnesses.take(witness.shape.bytes() as usize)?;
        self.uploader
            .fill(&buffer, |offset, out| Ok(witness.file.read_exact_at(out, offset as u64)?))?;
        let values = buffer.address();
        let [ones, words, ranks] = witness.shape.offsets().map(|offset| values + offset);
        let view = layout::Witness { ones, wide: layout::Mask { words, ranks }, values };
        Ok(GpuWitness { _buffer: buffer, view, wide_ranks: witness.wide_ranks()? })
    }

    pub(super) fn sparse_product(
        &self,
        matrices: &GpuMatrices,
        side: Side,
        z: &GpuWitness,
        order: Order,
    ) -> Result<Buffer> {
        let out = self.work(32 * matrices.domain)?;
        let base = matrices.buffer.address();
        let values = layout::RowValues {
            values: out.address(),
            log_domain: matrices.domain.ilog2(),
            bit_reversed: (order == Order::BitReversed).into(),
        };
        for rows in &matrices.sides[side as usize] {
            let product = layout::SparseProduct {
                starts: base + rows.starts,
                terms: base + rows.terms,
                instances: base + rows.instances,
                ports: base + matrices.ports,
                coefficients: base,
                witness: z.view,
                out: values,
                instance_count: rows.instance_count as u32,
            };
            let kernels = [("evaluate_short_rows", 1), ("evaluate_long_rows", LANES)];
            for ((kernel, lanes), (list, count)) in kernels.into_iter().zip(rows.by_length) {
                let grid = Grid::of(rows.instance_count * count * lanes, 256);
                // SAFETY: rows are below the domain, and the prover checks that the witness has
                // every variable.
                unsafe { launch!(self.queue, kernel, grid, product, base + list, count as u32)? };
            }
        }
        let grid = Grid::of(matrices.domain - matrices.rows, 256);
        // SAFETY: `out` holds the domain.
        unsafe { launch!(self.queue, "pad_rows", grid, values, matrices.rows as u32)? };
        Ok(out)
    }
}
