//! The CUDA back end: the kernels in `cuda/`, launched through cust.

#![allow(unsafe_code)]

mod buckets;
mod card;
mod driver;
mod keys;
mod layout;
mod memory;
mod msm;
mod ntt;
mod pairs;
mod points;
mod queue;
mod r1cs;
mod sort;
#[cfg(test)]
mod tests;
mod upload;
mod witness_msm;

use std::{io::Write, sync::Arc, time::Duration};

use anyhow::{Context as _, Result};
use blstrs::{G1Projective, G2Projective, Scalar};
use cust::{context::CurrentContext, error::CudaError, event::Event};
use parking_lot::Mutex;

pub use self::card::*;
use self::{
    memory::{ALIGN, Arena, Buffer},
    pairs::Pairing,
    queue::{DriverError, Grid, Queue, launch},
    r1cs::{GpuMask, GpuMatrices, GpuWitness},
    upload::Uploader,
};
use super::{
    Backend, Curve, Demand, MAX_BATCH, Order, PointSource, Root, Selection, Stay, Transform,
    twiddles::Twiddles,
};
use crate::r1cs::{Mask, Matrices, Side, Sparse, Witness};

/// Working memory. The copy stream writes the last two, and only what no queued kernel reads.
struct Reserved {
    demand: Demand,
    twiddle_matrices: Buffer,
    work: Arc<Arena>,
    witnesses: Arc<Arena>,
    streamed: [Arc<Arena>; 2],
}

impl Reserved {
    /// Three vectors, or one beside an MSM in G1, or a witness's list of points beside one in G2.
    fn work_bytes(demand: Demand, pairing: Pairing) -> usize {
        let vector = (32 * demand.size).max(ALIGN);
        let g1 = vector + msm::working_bytes::<G1Projective>(demand.size, pairing);
        let g2 = vector / 8 + msm::working_bytes::<G2Projective>(demand.size, pairing);
        g1.max(g2).max(3 * vector)
    }

    fn streamed_piece(&self, bytes: usize) -> Result<Buffer> {
        self.streamed[0].take(bytes).or_else(|_| self.streamed[1].take(bytes))
    }
}

pub struct Cuda {
    reserved: Option<Reserved>,
    twiddles: Buffer,
    first_bad: Mutex<Buffer>,
    queue: Queue,
    uploader: Uploader,
    /// Last, so that it outlives what belongs to it.
    card: Card,
}

impl Cuda {
    pub fn new(card: Card) -> Result<Self> {
        let uploader = Uploader::new(Queue::new(card.module.clone(), -1)?)?;
        Ok(Self {
            reserved: None,
            twiddles: uploader.copy(layout::scalar_bytes(&Twiddles::of(Root::Forward).0))?,
            first_bad: Mutex::new(Buffer::new(4)?),
            queue: Queue::new(card.module.clone(), 0)?,
            uploader,
            card,
        })
    }

    /// The driver keeps a current GPU for each thread, so every way in sets it.
    fn bound(&self) -> Result<&Self> {
        CurrentContext::set_current(&self.card.context)?;
        Ok(self)
    }

    fn reserved(&self) -> Result<&Reserved> {
        self.reserved.as_ref().context("no working memory is reserved on the GPU")
    }

    fn work(&self, bytes: usize) -> Result<Buffer> {
        self.reserved()?.work.take(bytes)
    }

    /// Runs a kernel of the form `(out, a, b, n)` on the first `n` elements.
    fn element_wise(&self, kernel: &str, [out, a, b]: [&Buffer; 3], n: usize) -> Result<()> {
        assert!([out, a, b].iter().all(|vector| 32 * n <= vector.bytes()));
        let [out, a, b] = [out, a, b].map(Buffer::address);
        // SAFETY: each buffer holds `n` scalars.
        unsafe { launch!(self.queue, kernel, Grid::of(n, 256), out, a, b, n as u32) }
    }
}

impl Backend for Cuda {
    type Matrices = GpuMatrices;
    type Mask = GpuMask;
    type Points<C: Curve> = Buffer;
    type Witness = GpuWitness;
    type Vector = Buffer;
    type Mark = Event;

    fn describe(&self) -> String {
        self.card.name.clone()
    }

    fn capacity(&self) -> u64 {
        self.card.capacity
    }

    fn working_bytes(&self, demand: Demand) -> u64 {
        (Reserved::work_bytes(demand, self.card.pairing) + ntt::matrix_bytes(demand.size)) as u64
            + demand.witness_bytes
            + demand.stream_bytes()
    }

    fn uploaded_bytes(&self) -> u64 {
        self.uploader.total_bytes()
    }

    fn used_bytes(&self) -> Result<Option<u64>> {
        self.bound()?;
        let (free, total) = cust::memory::mem_get_info()?;
        Ok(Some((total - free) as u64))
    }

    fn is_fault(error: &anyhow::Error) -> bool {
        error.chain().any(|cause| cause.is::<CudaError>() || cause.is::<DriverError>())
    }

    fn mark(&self) -> Result<Event> {
        self.bound()?.queue.mark()
    }

    fn between(&self, start: &Event, end: &Event) -> Result<Duration> {
        end.synchronize()?;
        Ok(Duration::try_from_secs_f32(end.elapsed_time_f32(start)? / 1e3)?)
    }

    fn reserve(&mut self, demand: Demand) -> Result<()> {
        if self.reserved.as_ref().is_some_and(|reserved| reserved.demand == demand) {
            return Ok(());
        }
        self.bound()?.queue.finish()?;
        self.reserved = None;
        let piece = demand.stream_bytes() as usize / 2;
        self.reserved = Some(Reserved {
            demand,
            twiddle_matrices: self.twiddle_matrices(demand.size)?,
            work: Arena::new(Reserved::work_bytes(demand, self.card.pairing))?,
            witnesses: Arena::new(demand.witness_bytes as usize + (MAX_BATCH + 1) * ALIGN)?,
            streamed: [Arena::new(piece)?, Arena::new(piece)?],
        });
        Ok(())
    }

    fn load_matrices(&self, matrices: &Arc<Matrices>) -> Result<GpuMatrices> {
        self.bound()?.upload_matrices(matrices)
    }

    fn load_mask(&self, mask: &Mask) -> Result<GpuMask> {
        self.bound()?.upload_mask(mask)
    }

    fn load_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Buffer> {
        self.bound()?.read_points::<C>(source, stay)
    }

    fn load_witness(&self, witness: &Witness) -> Result<GpuWitness> {
        self.bound()?.upload_witness(witness)
    }

    fn evaluate(
        &self,
        matrices: &GpuMatrices,
        z: &GpuWitness,
        order: Order,
    ) -> Result<[Buffer; 2]> {
        let product = |side: Side| self.bound()?.sparse_product(matrices, side, z, order);
        Ok([product(Side::A)?, product(Side::B)?])
    }

    fn ntt(&self, vector: &mut Buffer, transform: Transform) -> Result<()> {
        self.bound()?.transform(vector, transform)
    }

    fn product(&self, a: &Buffer, b: &Buffer) -> Result<Buffer> {
        let out = self.work(a.bytes())?;
        self.bound()?.element_wise("multiply", [&out, a, b], a.bytes() / 32)?;
        Ok(out)
    }

    fn product_in_place(&self, a: Buffer, b: Buffer) -> Result<Buffer> {
        self.bound()?.element_wise("multiply", [&a, &a, &b], a.bytes() / 32)?;
        Ok(a)
    }

    fn combine(
        &self,
        (x, x_weight): (Buffer, Scalar),
        (y, y_weight): (Buffer, Scalar),
    ) -> Result<Buffer> {
        assert_eq!(x.bytes(), y.bytes());
        let (queue, n) = (&self.bound()?.queue, x.bytes() / 32);
        // SAFETY: each buffer holds `n` scalars.
        unsafe {
            launch!(
                queue,
                "combine",
                Grid::of(n, 256),
                x.address(),
                x_weight,
                y.address(),
                y_weight,
                n as u32
            )?
        };
        Ok(x)
    }

    fn product_slopes(&self, a: Buffer, b: Buffer, shift: &GpuMask) -> Result<Buffer> {
        let (sum, rows) = (self.bound()?.work(a.bytes())?, shift.len);
        assert!(32 * rows <= a.bytes());
        // SAFETY: the vector and the mask both cover `rows`.
        unsafe {
            launch!(
                self.queue,
                "decrement",
                Grid::of(rows, 256),
                a.address(),
                shift.view,
                rows as u32
            )?
        };
        self.slopes(&a, &sum)?;
        self.element_wise("multiply", [&sum, &sum, &b], rows)?;
        self.slopes(&b, &b)?;
        // In a's place, so that the MSM finds the rest of the memory in one piece.
        self.element_wise("multiply_add", [&a, &b, &sum], rows)?;
        Ok(a)
    }

    fn msm<C: Curve>(&self, points: &Buffer, scalars: &Buffer, first: usize) -> Result<C> {
        let count = points.bytes() / C::BYTES;
        assert!(32 * (first + count) <= scalars.bytes());
        let address = scalars.address() + 32 * first as u64;
        Ok(self.bound()?.pippenger(points, &[msm::Scalars { address, count }], None)?[0])
    }

    fn witness_msm<C: Curve>(
        &self,
        points: &Buffer,
        selection: Selection<GpuMask>,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        self.bound()?.witness_sums(points, selection, witnesses)
    }

    fn write_multiples<C: Curve>(&self, scalars: &[Scalar], out: &mut dyn Write) -> Result<()> {
        self.bound()?.multiples::<C>(scalars, out)
    }

    fn ntt_points(&self, points: &mut Buffer, root: Root) -> Result<()> {
        self.bound()?.transform_points(points, root)
    }

    fn scale_points(
        &self,
        points: &mut Buffer,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()> {
        self.bound()?.scale(points, scalar)
    }

    fn sum_points(
        &self,
        points: &Buffer,
        matrix: &Sparse,
        coefficients: &[Scalar],
    ) -> Result<Vec<G1Projective>> {
        self.bound()?.sparse_sums(points, matrix, coefficients)
    }

    fn write_points(&self, points: &Buffer, count: usize, out: &mut dyn Write) -> Result<()> {
        self.bound()?.encode(points, count, out)
    }

    #[cfg(test)]
    fn finish(&self) -> Result<()> {
        self.queue.spin()
    }

    #[cfg(test)]
    fn vector(&self, values: &[Scalar]) -> Buffer {
        self.bound().unwrap().uploader.copy(layout::scalar_bytes(values)).unwrap()
    }

    #[cfg(test)]
    fn values(&self, vector: &Buffer) -> Vec<Scalar> {
        let mut limbs = vec![[0u64; 4]; vector.bytes() / 32];
        self.queue.download(vector, bytemuck::cast_slice_mut(&mut limbs)).unwrap();
        limbs.into_iter().map(|l| blst::blst_fr { l }.into()).collect()
    }
}
