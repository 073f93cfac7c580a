//! Matrices and witnesses on the GPU, and their product.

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
};
use crate::{
    backend::{Order, Rows, Sink},
    r1cs::{Instance, Mask, Matrices, Repeats, Shape, Side, Sparse, Witness},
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

pub struct GpuWitness {
    _buffer: Buffer,
    /// Its addresses are those that a whole witness would start at.
    pub view: abi::Witness,
    pub has_booleans: bool,
    pub repeats: Option<Repeats>,
    first_word: usize,
    wide_ranks: Vec<u32>,
}

impl GpuWitness {
    /// The number of wide variables before a word. It panics if that is not loaded.
    pub fn wide_rank(&self, word: usize) -> usize {
        self.wide_ranks[word - self.first_word] as usize
    }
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

    pub(super) fn upload_witness(
        &self,
        witness: &Witness,
        variables: Range<usize>,
    ) -> Result<GpuWitness> {
        let extents = witness.extents(&variables)?;
        let mut bytes = 0;
        let places = extents.each_ref().map(|extent| {
            bytes += extent.end - extent.start;
            bytes - (extent.end - extent.start)..bytes
        });
        let buffer = self.reserved()?.witnesses.take(bytes as usize)?;
        let read = |start: usize, out: &mut [u8]| {
            let (start, end) = (start as u64, (start + out.len()) as u64);
            for (extent, place) in extents.iter().zip(&places) {
                let (from, to) = (place.start.max(start), place.end.min(end));
                if from < to {
                    let out = &mut out[(from - start) as usize..(to - start) as usize];
                    witness.read_at(out, extent.start + from - place.start)?;
                }
            }
            Ok(())
        };
        let (distinct, period) = witness.distinct_bytes(&extents[0]);
        let repeated = distinct as usize..places[0].end as usize;
        if repeated.is_empty() {
            self.uploader.fill(&buffer, read)?;
        } else {
            self.uploader.fill_part(&buffer, 0..repeated.start, read)?;
            self.uploader.fill_part(&buffer, repeated.end..buffer.bytes(), read)?;
            self.uploader.repeat(&buffer, repeated, period as usize)?;
        }
        let [ones, words, ranks] = witness.shape.offsets();
        let origin = |table: usize, offset: u64| {
            (buffer.address() + places[table].start).wrapping_sub(extents[table].start - offset)
        };
        let view = abi::Witness {
            values: origin(0, 0),
            ones: origin(1, ones),
            wide: abi::Mask { words: origin(2, words), ranks: origin(3, ranks) },
        };
        let first_word = variables.start / 64;
        let wide_ranks = witness.wide_ranks(first_word..variables.end.div_ceil(64))?;
        let Shape { variables, wide, repeats, .. } = witness.shape;
        let has_booleans = wide < variables;
        Ok(GpuWitness { _buffer: buffer, view, has_booleans, repeats, first_word, wide_ranks })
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

#[cfg(test)]
mod tests {
    use super::{super::Card, *};
    use crate::{
        backend::{Backend, suite},
        r1cs::reference::pack_repeated,
    };

    #[test]
    #[ignore = "needs a GPU"]
    fn repeated_values_are_copied_on_the_gpu_and_cross_the_bus_once() {
        let gpu = suite::lane(Cuda::new(Card::first().unwrap()).unwrap());
        let values: Vec<_> = (2..85).map(Scalar::from).collect();
        let (head, block) = values.split_at(70);
        let (z, all) = (pack_repeated(head, block, 100), [head, &block.repeat(100)].concat());
        for (variables, sent) in [(0..all.len(), 83), (0..64, 64), (64..128, 19), (640..1280, 13)] {
            let before = gpu.uploaded_bytes();
            let loaded = gpu.load_witness(&z, variables.clone()).unwrap();
            let tables = 20 * variables.len().div_ceil(64);
            assert_eq!(gpu.uploaded_bytes() - before, (32 * sent + tables) as u64);
            let mut found = vec![0; 32 * variables.len()];
            gpu.queue.download(&loaded._buffer, &mut found).unwrap();
            assert!(found == scalar_bytes(&all[variables]));
        }
    }
}
