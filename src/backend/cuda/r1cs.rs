//! Matrices on the GPU, and their product with a witness.

use std::{mem, ops::Range};

use anyhow::Result;
use blstrs::Scalar;
use bytemuck::cast_slice;
use ff::Field;

use super::{
    Cuda,
    abi::{self, Action, INSTANCES_PER_THREAD, ROW_THREADS, RowValues},
    bytes::scalar_bytes,
    memory::Buffer,
    narrow::NarrowVector,
    stream::{Grid, launch},
    witness::GpuWitness,
};
use crate::{
    backend::{Order, Rows, Sink},
    r1cs::{Baseline, Bits, Instance, Mask, Matrices, Side, Sparse, Template, narrow_coefficient},
};

/// A row with more terms than this is shared among `ROW_THREADS` threads.
const SHORT_ROW: usize = 12;

/// The largest size of a sum of two narrow rows.
const LARGEST_SUM: u64 = 254;

/// One matrix of one template, as offsets into the circuit's buffer.
struct TemplateSide {
    starts: u64,
    terms: u64,
    instances: u64,
    /// The first row of each instance, in rising order, and how many each has.
    first_rows: Vec<u32>,
    rows: usize,
    /// The narrow rows' numbers and how many there are, then the other short rows', then the long rows'.
    lists: [(u64, usize); 3],
}

pub struct GpuBaseline {
    view: abi::Witness,
    /// The address of each coefficient as a byte, where a narrow row may have it.
    coefficients: u64,
    /// The address of zero in a table of the sums of two narrow rows.
    pub zero: u64,
    wide_rows: [GpuMask; 2],
}

impl GpuBaseline {
    pub fn wide_rows(&self, side: Side) -> &GpuMask {
        &self.wide_rows[side as usize]
    }
}

pub struct GpuMatrices {
    buffer: Buffer,
    ports: u64,
    sides: [Vec<TemplateSide>; 2],
    head: usize,
    rows: usize,
    pub domain: usize,
    pub baseline: Option<GpuBaseline>,
}

pub struct GpuMask {
    _buffer: Buffer,
    pub view: abi::Mask,
    pub len: usize,
    /// The number of members before each word, then the total.
    pub ranks: Vec<u32>,
}

impl GpuMask {
    pub fn count(&self) -> usize {
        self.ranks[self.ranks.len() - 1] as usize
    }
}

impl RowValues {
    fn new(out: &Buffer, rows: Range<usize>, action: Action) -> Self {
        Self {
            weight: Scalar::ONE,
            values: out.address(),
            factors: 0,
            shift: abi::Mask::default(),
            wide: abi::Mask::default(),
            bytes: 0,
            first: rows.start as u32,
            end: rows.end as u32,
            log_length: (out.bytes() / 32).max(1).ilog2(),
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

    /// Returns the places of the fields of [`GpuBaseline`], in order.
    fn add_baseline(
        &mut self,
        Baseline { values, .. }: &Baseline,
        coefficients: &[Scalar],
    ) -> [u64; 6] {
        let bytes: Vec<i8> =
            coefficients.iter().map(|c| narrow_coefficient(c).unwrap_or(0)).collect();
        let sums: Vec<_> =
            (0..=2 * LARGEST_SUM).map(|i| Scalar::from(i) - Scalar::from(LARGEST_SUM)).collect();
        [
            self.add(cast_slice(values.ones.words())),
            self.add(cast_slice(values.wide.bits().words())),
            self.add(cast_slice(values.wide.ranks())),
            self.add(scalar_bytes(&values.values)),
            self.add(cast_slice(&bytes)),
            self.add(scalar_bytes(&sums)) + 32 * LARGEST_SUM,
        ]
    }

    fn add_rows(
        &mut self,
        sparse: &Sparse,
        instances: &[Instance],
        narrow: Option<&Bits>,
    ) -> TemplateSide {
        let (narrow, wide): (Vec<u32>, Vec<u32>) = (0..sparse.rows() as u32)
            .partition(|&row| narrow.is_some_and(|set| set.get(row as usize)));
        let (short, long) =
            wide.into_iter().partition(|&row| sparse.row(row as usize).len() <= SHORT_ROW);
        assert!(instances.is_sorted_by_key(|instance| instance.first_row));
        TemplateSide {
            starts: self.add(cast_slice(&sparse.starts)),
            terms: self.add(cast_slice(&sparse.terms)),
            instances: self.add(cast_slice(instances)),
            first_rows: instances.iter().map(|instance| instance.first_row).collect(),
            rows: sparse.rows(),
            lists: [narrow, short, long].map(|rows| (self.add(cast_slice(&rows)), rows.len())),
        }
    }
}

impl Cuda {
    pub(super) fn upload_matrices(
        &self,
        matrices: &Matrices,
        baseline: Option<&Baseline>,
    ) -> Result<GpuMatrices> {
        let mut image = Image::default();
        image.add(scalar_bytes(&matrices.coefficients));
        let ports = image.add(cast_slice(&matrices.ports));
        let narrow =
            baseline.map(|at| [Side::A, Side::B].map(|side| matrices.narrow_rows(side, &at.wide)));
        let sides = [Side::A, Side::B].map(|side| {
            let add = |(index, template): (usize, &Template)| {
                let narrow =
                    narrow.as_ref().map(|narrow| &narrow[side as usize].of_templates[index]);
                image.add_rows(template.side(side), &template.instances, narrow)
            };
            matrices.templates.iter().enumerate().map(add).collect()
        });
        let offsets = baseline.map(|baseline| image.add_baseline(baseline, &matrices.coefficients));
        let buffer = self.uploader.copy(&image.0)?;
        let baseline = offsets.zip(narrow).map(|(offsets, [a, b])| {
            let [ones, words, ranks, values, coefficients, zero] =
                offsets.map(|at| buffer.address() + at);
            let view = abi::Witness { ones, wide: abi::Mask { words, ranks }, values };
            let wide_rows = [self.upload_mask(&a.wide)?, self.upload_mask(&b.wide)?];
            anyhow::Ok(GpuBaseline { view, coefficients, zero, wide_rows })
        });
        let (head, rows, domain) = (matrices.head(), matrices.rows, matrices.domain());
        Ok(GpuMatrices {
            buffer,
            ports,
            sides,
            head,
            rows,
            domain,
            baseline: baseline.transpose()?,
        })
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
        unsafe { launch!(self.stream, "pad_rows", grid, values)? };
        Ok(out)
    }

    /// One matrix times a whole witness, for matrices that have a baseline.
    pub(super) fn narrow_product(
        &self,
        matrices: &GpuMatrices,
        side: Side,
        z: &GpuWitness,
    ) -> Result<NarrowVector> {
        let wide = matrices.baseline.as_ref().expect("the caller has checked").wide_rows(side);
        let (bytes, values) = (self.work(matrices.domain)?, self.work(32 * wide.count())?);
        // The padding is zero.
        self.stream.fill(&bytes, 0)?;
        let out = RowValues::new(&values, 0..matrices.rows, Action::List);
        self.put_rows(
            matrices,
            side,
            [z, z],
            RowValues { wide: wide.view, bytes: bytes.address(), ..out },
        )?;
        Ok(NarrowVector { bytes, values })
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
                base: matrices.baseline.as_ref().map(|baseline| baseline.view).unwrap_or_default(),
                head_end: matrices.head as u32,
                instance_count: count as u32,
            };
            let [mut narrow, short, long] = template.lists;
            if let (Action::List, Some(baseline)) = (out.action, &matrices.baseline) {
                let (list, rows) = (base + narrow.0, mem::take(&mut narrow.1));
                let blocks = (rows.div_ceil(256), count.div_ceil(INSTANCES_PER_THREAD));
                // SAFETY: each row has a byte, and the witness is whole.
                unsafe {
                    launch!(
                        self.stream,
                        "evaluate_narrow_rows",
                        Grid { blocks, block: 256 },
                        product,
                        list,
                        rows as u32,
                        baseline.coefficients
                    )?
                };
            }
            let launches = [
                ("evaluate_short_rows", 1, narrow),
                ("evaluate_short_rows", 1, short),
                ("evaluate_long_rows", ROW_THREADS, long),
            ];
            for (kernel, threads, (list, rows)) in launches {
                let grid = Grid::of(count * rows * threads, 256);
                // SAFETY: each row has an element, and the prover has loaded every variable that
                // these rows read.
                unsafe { launch!(self.stream, kernel, grid, product, base + list, rows as u32)? };
            }
        }
        Ok(())
    }
}
