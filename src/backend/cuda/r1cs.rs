//! Matrices on the GPU, and their product with a witness.

use std::ops::Range;

use anyhow::Result;
use blstrs::Scalar;
use bytemuck::cast_slice;
use ff::Field;

use super::{
    Cuda,
    abi::{self, Action, ROW_THREADS, RowValues},
    bytes::scalar_bytes,
    memory::Buffer,
    queue::{Grid, launch},
    witness::GpuWitness,
};
use crate::{
    backend::{Order, Rows, Sink},
    r1cs::{Instance, Mask, Matrices, Side, Sparse},
};

/// A row with more terms than this is shared among `ROW_THREADS` threads.
const SHORT_ROW: usize = 12;

/// One matrix of one template, as offsets into the circuit's buffer.
struct TemplateSide {
    starts: u64,
    terms: u64,
    instances: u64,
    /// The first row of each instance, in rising order, and how many each has.
    first_rows: Vec<u32>,
    rows: usize,
    /// The short rows' numbers and how many there are, then the long rows'.
    by_length: [(u64, usize); 2],
}

pub struct GpuMatrices {
    buffer: Buffer,
    ports: u64,
    sides: [Vec<TemplateSide>; 2],
    head: usize,
    rows: usize,
    domain: usize,
}

pub struct GpuMask {
    _buffer: Buffer,
    pub view: abi::Mask,
    pub len: usize,
    /// The number of members before each word, then the total.
    pub ranks: Vec<u32>,
}

impl RowValues {
    fn new(out: &Buffer, rows: Range<usize>, action: Action) -> Self {
        Self {
            weight: Scalar::ONE,
            values: out.address(),
            factors: 0,
            shift: abi::Mask::default(),
            first: rows.start as u32,
            end: rows.end as u32,
            log_length: (out.bytes() / 32).ilog2(),
            log_factors: 0,
            action,
            weighted: 0,
        }
    }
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

    fn add_rows(&mut self, sparse: &Sparse, instances: &[Instance]) -> TemplateSide {
        let (short, long): (Vec<u32>, Vec<u32>) =
            (0..sparse.rows() as u32).partition(|&row| sparse.row(row as usize).len() <= SHORT_ROW);
        assert!(instances.is_sorted_by_key(|instance| instance.first_row));
        TemplateSide {
            starts: self.add(cast_slice(&sparse.starts)),
            terms: self.add(cast_slice(&sparse.terms)),
            instances: self.add(cast_slice(instances)),
            first_rows: instances.iter().map(|instance| instance.first_row).collect(),
            rows: sparse.rows(),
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
        let (head, rows) = (matrices.head(), matrices.rows);
        Ok(GpuMatrices { buffer, ports, sides, head, rows, domain: matrices.domain() })
    }

    pub(super) fn upload_mask(&self, mask: &Mask) -> Result<GpuMask> {
        let (words, ranks): (&[u8], &[u8]) =
            (cast_slice(mask.bits().words()), cast_slice(mask.ranks()));
        let buffer = self.uploader.copy(&[words, ranks].concat())?;
        let view =
            abi::Mask { words: buffer.address(), ranks: buffer.address() + words.len() as u64 };
        Ok(GpuMask { _buffer: buffer, view, len: mask.bits().len(), ranks: mask.ranks().into() })
    }

    /// One matrix times a whole witness.
    pub(super) fn sparse_product(
        &self,
        (matrices, side): (&GpuMatrices, Side),
        z: &GpuWitness,
        order: Order,
        shift: Option<&GpuMask>,
    ) -> Result<Buffer> {
        assert!(shift.is_none_or(|shift| matrices.rows <= shift.len));
        let out = self.work(32 * matrices.domain)?;
        let action = if order == Order::Natural { Action::Set } else { Action::SetBitReversed };
        let values = RowValues::new(&out, 0..matrices.rows, action);
        let shift = shift.map(|shift| shift.view).unwrap_or_default();
        self.put_rows(matrices, side, [z, z], RowValues { shift, ..values })?;
        let grid = Grid::of(matrices.domain - matrices.rows, 256);
        // SAFETY: `out` holds the domain.
        unsafe { launch!(self.queue, "pad_rows", grid, values)? };
        Ok(out)
    }

    pub(super) fn sink_rows(
        &self,
        Rows { matrices, side, range, shift, head, z }: Rows<Self>,
        sink: &Sink<Buffer>,
        out: &Buffer,
    ) -> Result<()> {
        assert!(32 * range.len() <= out.bytes() && shift.is_none_or(|s| range.end <= s.len));
        let (action, weight, factors) = match *sink {
            Sink::Add(weight) => (Action::Add, weight, out),
            Sink::Multiply => (Action::Multiply, Scalar::ONE, out),
            Sink::AddProduct(weight, factors) => (Action::AddProduct, weight, factors),
        };
        let values = RowValues {
            weight,
            weighted: (weight != Scalar::ONE).into(),
            factors: factors.address(),
            log_factors: (factors.bytes() / 32).ilog2(),
            shift: shift.map(|shift| shift.view).unwrap_or_default(),
            ..RowValues::new(out, range, action)
        };
        self.put_rows(matrices, side, [head, z], values)
    }

    fn put_rows(
        &self,
        matrices: &GpuMatrices,
        side: Side,
        [head, rest]: [&GpuWitness; 2],
        out: RowValues,
    ) -> Result<()> {
        self.pace()?;
        let base = matrices.buffer.address();
        for template in &matrices.sides[side as usize] {
            let starts = &template.first_rows;
            let first = starts.partition_point(|&row| row + template.rows as u32 <= out.first);
            let count = starts[first..].partition_point(|&row| row < out.end);
            let product = abi::SparseProduct {
                out,
                starts: base + template.starts,
                terms: base + template.terms,
                instances: base + template.instances + (first * size_of::<Instance>()) as u64,
                ports: base + matrices.ports,
                coefficients: base,
                head: head.view,
                rest: rest.view,
                head_end: matrices.head as u32,
                instance_count: count as u32,
            };
            let kernels = [("evaluate_short_rows", 1), ("evaluate_long_rows", ROW_THREADS)];
            for ((kernel, threads), (list, rows)) in kernels.into_iter().zip(template.by_length) {
                let grid = Grid::of(count * rows * threads, 256);
                // SAFETY: each row has an element, and the prover has loaded every variable that
                // these rows read.
                unsafe { launch!(self.queue, kernel, grid, product, base + list, rows as u32)? };
            }
        }
        Ok(())
    }
}
