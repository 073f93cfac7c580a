//! The CUDA back end: the kernels in `cuda/`, launched through cust.

#![allow(unsafe_code)]

#[allow(dead_code, reason = "build.rs uses the rest")]
mod abi;
mod buckets;
mod budget;
mod bytes;
mod card;
mod chains;
mod driver;
mod driver_error;
mod duplicates;
mod keys;
mod memory;
mod method_cache;
mod methods;
mod msm;
mod narrow;
mod ntt;
mod overlap;
mod plan;
mod points;
mod r1cs;
mod sort;
mod stream;
#[cfg(test)]
mod tests;
mod tile_sort;
mod trial;
mod upload;
mod witness;
mod witness_msm;

use std::{
    io::Write,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use anyhow::{Context as _, Result};
use blstrs::{G1Projective, Scalar};
use cust::{context::CurrentContext, error::CudaError, event::Event};
use parking_lot::Mutex;

pub use self::{
    card::*,
    driver_error::{DriverError, is_out_of_memory},
    methods::{Methods, Search},
};
use self::{
    keys::Misread,
    memory::{Arena, Buffer},
    ntt::Operands,
    r1cs::{GpuMask, GpuMatrices},
    stream::{Grid, Priority, Stream, launch},
    upload::Uploader,
    witness::GpuWitness,
};
use super::{
    Curve, Demand, DeviceBackend, KeyBackend, LaneBackend, Memory, Order, Pacer, Part, PointSource,
    Root, Rows, Selection, Sink, Stay, Transform, twiddles::Twiddles,
};
use crate::r1cs::{Baseline, Mask, Matrices, Side, Sparse, Witness};

/// A lane's memory. The copy stream writes the last two, and only what no queued kernel reads.
struct Reserved {
    twiddle_matrices: Buffer,
    work: Arc<Arena>,
    witnesses: Arc<Arena>,
    streamed: [Arc<Arena>; 2],
}

impl Reserved {
    fn streamed_piece(&self, bytes: usize) -> Result<Buffer> {
        let free = self.streamed.iter().find(|slot| slot.is_unused());
        free.context("two pieces of a key are on the GPU already")?.take(bytes)
    }
}

/// An event may be waited for by any thread that has its context.
struct Checkpoint(Option<Event>);

// SAFETY: events belong to the context, not to the thread that made them.
unsafe impl Send for Checkpoint {}

pub struct Cuda {
    reserved: Option<Reserved>,
    twiddles: Arc<Buffer>,
    first_bad: Mutex<Buffer>,
    stream: Stream,
    /// Sorts an MSM's next pass while `stream` adds this one, and takes every other part of an NTT in L2.
    sort_stream: Stream,
    uploader: Arc<Uploader>,
    pacer: Pacer,
    /// The end of the work that was queued before the last call of `pace`.
    checkpoint: Mutex<Checkpoint>,
    /// Last, so that it outlives what belongs to it.
    card: Arc<Card>,
}

impl Cuda {
    pub fn new(card: Card) -> Result<Self> {
        let card = Arc::new(card);
        let uploader = Uploader::new(card.clone(), Arc::default())?;
        let twiddles = uploader.copy(bytes::scalar_bytes(&Twiddles::of(Root::Forward).0))?;
        let device = Self::on(
            card,
            uploader.into(),
            twiddles.into(),
            Pacer::default(),
            Priority::Computing,
        )?;
        device.prepare_inner_twiddles().map(|()| device)
    }

    fn on(
        card: Arc<Card>,
        uploader: Arc<Uploader>,
        twiddles: Arc<Buffer>,
        pacer: Pacer,
        priority: Priority,
    ) -> Result<Self> {
        Ok(Self {
            reserved: None,
            twiddles,
            first_bad: Mutex::new(Buffer::new(4)?),
            stream: Stream::new(card.module.clone(), priority)?,
            sort_stream: Stream::new(card.module.clone(), Priority::Sorting)?,
            uploader,
            pacer,
            checkpoint: Mutex::new(Checkpoint(None)),
            card,
        })
    }

    /// Comes before each step of some tens of milliseconds. It keeps the stream to two of them, which
    /// is all that a more urgent lane can find in its way.
    fn pace(&self) -> Result<()> {
        if let Some(before_last) = self.checkpoint.lock().0.replace(self.stream.mark()?) {
            before_last.synchronize()?;
        }
        self.pacer.give_way();
        Ok(())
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

    /// The element-wise product. `out` may be a factor.
    fn multiply(&self, [out, a, b]: [&Buffer; 3]) -> Result<()> {
        assert!(a.bytes() == out.bytes() && b.bytes() == out.bytes());
        let (n, [out, a, b]) = (out.bytes() / 32, [out, a, b].map(Buffer::address));
        // SAFETY: each buffer holds `n` scalars.
        unsafe { launch!(self.stream, "multiply", Grid::of(n, 256), out, a, b, n as u32) }
    }
}

impl DeviceBackend for Cuda {
    type Matrices = GpuMatrices;
    type Mask = GpuMask;
    type Points<C: Curve> = Buffer;

    fn describe(&self) -> String {
        self.card.name.clone()
    }

    fn memory(&self) -> Memory {
        self.card.memory()
    }

    fn lane(&self, demand: Demand) -> Result<Self> {
        let Self { card, twiddles, uploader, pacer, .. } = self.bound()?;
        let uploader = Uploader::new(card.clone(), uploader.total_bytes.clone())?;
        let priority =
            if demand.twiddle_bytes == 0 { Priority::SmallKernels } else { Priority::Computing };
        let mut lane =
            Self::on(card.clone(), uploader.into(), twiddles.clone(), pacer.sibling(), priority)?;
        let arena = |bytes: u64| Arena::new(bytes as usize);
        lane.reserved = Some(Reserved {
            twiddle_matrices: lane.twiddle_matrices(demand.twiddle_bytes as usize)?,
            work: arena(demand.work_bytes)?,
            witnesses: arena(demand.witness_bytes)?,
            streamed: [arena(demand.piece_bytes)?, arena(demand.piece_bytes)?],
        });
        Ok(lane)
    }

    fn inner_lane(&self, demand: Demand) -> Result<Self> {
        let Self { card, twiddles, uploader, pacer, .. } = self.bound()?;
        let Demand { work_bytes, witness_bytes, piece_bytes, .. } = demand;
        let [work, witnesses, streamed @ ..] =
            self.reserved()?.work.overlays([work_bytes, witness_bytes, piece_bytes, piece_bytes]);
        let reserved = Reserved { twiddle_matrices: Buffer::new(0)?, work, witnesses, streamed };
        let lane = Self::on(
            card.clone(),
            uploader.clone(),
            twiddles.clone(),
            pacer.sibling(),
            Priority::Computing,
        )?;
        Ok(Self { reserved: Some(reserved), ..lane })
    }

    fn attach(&self) -> Result<()> {
        self.bound().map(drop)
    }

    fn uploaded_bytes(&self) -> u64 {
        self.uploader.total_bytes.load(Relaxed)
    }

    fn is_fault(error: &anyhow::Error) -> bool {
        error.chain().any(|cause| {
            cause.is::<CudaError>() || cause.is::<DriverError>() || cause.is::<Misread>()
        })
    }

    fn load_matrices(
        &self,
        matrices: &Arc<Matrices>,
        baseline: Option<&Arc<Baseline>>,
    ) -> Result<GpuMatrices> {
        self.bound()?.upload_matrices(matrices, baseline.map(Arc::as_ref))
    }

    fn load_mask(&self, mask: &Mask) -> Result<GpuMask> {
        self.bound()?.upload_mask(mask)
    }

    fn load_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Buffer> {
        self.bound()?.read_points::<C>(source, stay)
    }
}

impl LaneBackend for Cuda {
    type Witness = GpuWitness;
    type Vector = Buffer;
    type Mark = Event;

    fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    fn mark(&self) -> Result<Event> {
        self.bound()?.stream.mark()
    }

    fn between(&self, start: &Event, end: &Event) -> Result<Duration> {
        end.synchronize()?;
        Ok(Duration::try_from_secs_f32(end.elapsed_time_f32(start)? / 1e3)?)
    }

    fn finish(&self) -> Result<()> {
        self.bound()?.stream.finish()
    }

    fn load_witness(&self, witness: &Witness, variables: Range<usize>) -> Result<GpuWitness> {
        self.bound()?.upload_witness(witness, variables)
    }

    fn zeros(&self, len: usize) -> Result<Buffer> {
        let zeros = self.work(32 * len)?;
        self.bound()?.stream.fill(&zeros, 0)?;
        Ok(zeros)
    }

    fn evaluate_into(&self, rows: Rows<Self>, sink: &Sink<Buffer>, out: &mut Buffer) -> Result<()> {
        self.bound()?.sink_rows(rows, sink, out)
    }

    fn evaluate(
        &self,
        matrices: &GpuMatrices,
        z: &GpuWitness,
        order: Order,
        shift: Option<&GpuMask>,
    ) -> Result<[Buffer; 2]> {
        let a = self.bound()?.sparse_product((matrices, Side::A), z, order, shift)?;
        Ok([a, self.sparse_product((matrices, Side::B), z, order, None)?])
    }

    fn ntt(&self, vector: &mut Buffer, transform: Transform) -> Result<()> {
        self.bound()?.transform(vector, transform)
    }

    fn bit_reverse(&self, vector: &mut Buffer) -> Result<()> {
        let (stream, n) = (&self.bound()?.stream, vector.bytes() / 32);
        // SAFETY: the vector holds `n` scalars, a power of two.
        unsafe { launch!(stream, "bit_reverse", Grid::of(n, 256), vector.address(), n.ilog2()) }
    }

    fn slopes(&self, vector: &mut Buffer, part: Part) -> Result<()> {
        self.bound()?.derivative(Operands::plain(vector, vector), part)
    }

    fn product(&self, a: &Buffer, b: &Buffer) -> Result<Buffer> {
        let out = self.work(a.bytes())?;
        self.bound()?.multiply([&out, a, b])?;
        Ok(out)
    }

    fn product_in_place(&self, a: Buffer, b: Buffer) -> Result<Buffer> {
        self.bound()?.multiply([&a, &a, &b])?;
        Ok(a)
    }

    fn combine(
        &self,
        (x, x_weight): (Buffer, Scalar),
        (y, y_weight): (Buffer, Scalar),
    ) -> Result<Buffer> {
        assert_eq!(x.bytes(), y.bytes());
        let (stream, n) = (&self.bound()?.stream, x.bytes() / 32);
        // SAFETY: each buffer holds `n` scalars.
        unsafe {
            launch!(
                stream,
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

    fn product_slopes(&self, a: Buffer, b: Buffer) -> Result<Buffer> {
        let sum = self.bound()?.work(a.bytes())?;
        let table = self.twiddle_table(a.bytes() / 32)?;
        let table = table.as_ref();
        let first = Operands { factors: Some(&a), table, ..Operands::plain(&b, &sum) };
        self.derivative(first, Part::WHOLE)?;
        // In a's place, so that the MSM finds the rest of the memory in one piece.
        let last = Operands { from: &a, to: &a, factors: Some(&b), addends: Some(&sum), table };
        self.derivative(last, Part::WHOLE)?;
        Ok(a)
    }

    fn narrow_product_slopes(
        &self,
        matrices: &GpuMatrices,
        z: &GpuWitness,
    ) -> Result<Option<Buffer>> {
        self.bound()?.narrow_slopes(matrices, z)
    }

    fn msm<C: Curve>(&self, points: &Buffer, scalars: &Buffer, first: usize) -> Result<C> {
        self.bound()?.dense_msm(points, scalars, first)
    }

    fn witness_msm<C: Curve>(
        &self,
        points: &Buffer,
        selection: Selection<GpuMask>,
        witnesses: &[&GpuWitness],
    ) -> Result<Vec<C>> {
        self.bound()?.witness_sums(points, selection, witnesses)
    }

    fn finish_spinning(&self) -> Result<()> {
        self.stream.spin()
    }

    fn vector(&self, values: &[Scalar]) -> Buffer {
        self.bound().unwrap().uploader.copy(bytes::scalar_bytes(values)).unwrap()
    }

    #[cfg(test)]
    fn values(&self, vector: &Buffer) -> Vec<Scalar> {
        let mut limbs = vec![[0u64; 4]; vector.bytes() / 32];
        self.stream.download(vector, bytemuck::cast_slice_mut(&mut limbs)).unwrap();
        limbs.into_iter().map(|l| blst::blst_fr { l }.into()).collect()
    }
}

impl KeyBackend for Cuda {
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
        self.bound()?.scale(points, None, scalar)
    }

    fn add_multiples(
        &self,
        (sums, first): (&mut Buffer, usize),
        points: &Buffer,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()> {
        self.bound()?.scale(points, Some((sums, first)), scalar)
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
}

// The CPU back end shares these with the kernels too, and is built without `abi`.
const _: () = {
    use std::mem::offset_of;

    use super::twiddles;
    use crate::r1cs::{Instance, PORT, SBox, Term};

    assert!(size_of::<Scalar>() == size_of::<[u64; 4]>());
    assert!(abi::MAX_BATCH == super::MAX_BATCH && abi::PORT == PORT);
    assert!(abi::LOG_LOW_TWIDDLES == twiddles::LOW_BITS);
    assert!(abi::MATRIX_BYTES == twiddles::MATRIX_BYTES);
    assert!(size_of::<abi::SBox>() == size_of::<SBox>());
    assert!(offset_of!(abi::SBox, key) == offset_of!(SBox, key));
    assert!(size_of::<abi::Term>() == size_of::<Term>());
    assert!(offset_of!(abi::Term, column) == offset_of!(Term, column));
    assert!(size_of::<abi::Instance>() == size_of::<Instance>());
    assert!(offset_of!(abi::Instance, first_row) == offset_of!(Instance, first_row));
    assert!(offset_of!(abi::Instance, first_port) == offset_of!(Instance, first_port));
};
