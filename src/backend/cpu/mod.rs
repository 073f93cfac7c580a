//! The CPU back end: blst's arithmetic on a rayon pool of its own.

mod msm;
mod ntt;
mod r1cs;

use std::{
    io::Write,
    ops::Range,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use blstrs::{G1Affine, G1Projective, Scalar};
use ff::Field;
use group::prime::PrimeCurveAffine;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

pub use self::ntt::slopes;
use self::r1cs::Product;
use super::{
    Curve, Demand, DeviceBackend, KeyBackend, LaneBackend, Memory, Order, Pacer, Part, PointSource,
    Root, Rows, Selection, Sink, Stay, Transform, twiddles::Twiddles,
};
use crate::r1cs::{Baseline, Mask, Matrices, Side, Sparse, Term, Unpacked, Witness};

/// The variables or points that one task handles.
const STRETCH: usize = 1 << 14;

/// What an MSM takes for each point: a copy of its scalar, and a share of every thread's buckets.
const MSM_BYTES: u64 = 128;
/// The same with a witness, whose wide variables are gathered with their points, which may be in G2.
const WITNESS_MSM_BYTES: u64 = 512;

pub struct Cpu {
    pool: ThreadPool,
    pacer: Pacer,
    capacity: u64,
    work_bytes: u64,
}

impl Cpu {
    /// A back end whose keys and working memory stay within `capacity` bytes.
    pub fn new(capacity: u64) -> Result<Self> {
        let pool = ThreadPoolBuilder::new().thread_name(|i| format!("cpu-prover-{i}")).build()?;
        Ok(Self { pool, pacer: Pacer::default(), capacity, work_bytes: 0 })
    }

    /// Runs one step of a proof.
    fn step<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        self.pacer.give_way();
        self.pool.install(work)
    }
}

/// Most coefficients of a circuit need no multiplication.
fn multiple(point: &G1Affine, scalar: Scalar) -> G1Projective {
    match scalar {
        _ if scalar == Scalar::ONE => point.into(),
        _ if scalar == -Scalar::ONE => (-point).into(),
        _ if scalar == Scalar::ZERO || *point == G1Affine::identity() => {
            G1Affine::identity().into()
        }
        _ => point * scalar,
    }
}

impl DeviceBackend for Cpu {
    type Matrices = (Arc<Matrices>, Option<Arc<Baseline>>);
    type Mask = Mask;
    type Points<C: Curve> = Vec<C::Affine>;

    fn describe(&self) -> String {
        format!("CPU ({} threads)", self.pool.current_num_threads())
    }

    fn memory(&self) -> Memory {
        Memory::private(self.capacity)
    }

    fn lane(&self, demand: Demand) -> Result<Self> {
        let (pacer, work_bytes) = (self.pacer.sibling(), demand.work_bytes);
        Ok(Self { pacer, work_bytes, ..Self::new(self.capacity)? })
    }

    fn load_matrices(
        &self,
        matrices: &Arc<Matrices>,
        baseline: Option<&Arc<Baseline>>,
    ) -> Result<Self::Matrices> {
        Ok((matrices.clone(), baseline.cloned()))
    }

    fn load_mask(&self, mask: &Mask) -> Result<Mask> {
        Ok(mask.clone())
    }

    fn load_points<C: Curve>(&self, source: PointSource, _: Stay) -> Result<Vec<C::Affine>> {
        let mut points = vec![C::Affine::identity(); source.count];
        let read = |(stretch, points): (usize, &mut [C::Affine])| -> Result<()> {
            let first = stretch * STRETCH;
            let mut bytes = vec![0; points.len() * C::BYTES];
            source.read::<C>(first * C::BYTES, &mut bytes)?;
            for (i, (point, bytes)) in points.iter_mut().zip(bytes.chunks(C::BYTES)).enumerate() {
                *point = C::decode(bytes).ok_or_else(|| source.bad_point::<C>(first + i))?;
            }
            Ok(())
        };
        self.pool.install(|| points.par_chunks_mut(STRETCH).enumerate().try_for_each(read))?;
        Ok(points)
    }
}

impl LaneBackend for Cpu {
    type Witness = Unpacked;
    type Vector = Vec<Scalar>;
    type Mark = Instant;

    fn pacer(&self) -> &Pacer {
        &self.pacer
    }

    fn mark(&self) -> Result<Instant> {
        Ok(Instant::now())
    }

    fn between(&self, start: &Instant, end: &Instant) -> Result<Duration> {
        Ok(*end - *start)
    }

    fn load_witness(&self, witness: &Witness, variables: Range<usize>) -> Result<Unpacked> {
        Ok(witness.unpack(variables)?)
    }

    fn zeros(&self, len: usize) -> Result<Vec<Scalar>> {
        Ok(vec![Scalar::ZERO; len])
    }

    fn evaluate_into(
        &self,
        Rows { matrices: (matrices, baseline), side, range, shift, head, z }: Rows<Self>,
        sink: &Sink<Vec<Scalar>>,
        out: &mut Vec<Scalar>,
    ) -> Result<()> {
        let visit = |row: usize, mut value: Scalar, out: &mut Scalar| {
            if shift.is_some_and(|shift| shift.bits().get(row)) {
                value -= Scalar::ONE;
            }
            match sink {
                Sink::Add(weight) => *out += value * weight,
                Sink::Multiply => *out *= value,
                Sink::AddProduct(weight, other) => {
                    *out += value * weight * other[row % other.len()]
                }
            }
        };
        let first = range.start % out.len();
        let out = &mut out[first..first + range.len()];
        let product = Product { matrices, side, head, z, baseline: baseline.as_deref() };
        self.step(|| product.each_row(range.start, out, visit));
        Ok(())
    }

    fn evaluate(
        &self,
        (matrices, baseline): &Self::Matrices,
        z: &Unpacked,
        order: Order,
        shift: Option<&Mask>,
    ) -> Result<[Vec<Scalar>; 2]> {
        Ok(self.step(|| {
            let baseline = baseline.as_deref();
            let rows = |side: Side| Product { matrices, side, head: z, z, baseline }.rows();
            let [mut a, b] = [Side::A, Side::B].map(rows);
            for row in shift.iter().flat_map(|shift| shift.bits().members()) {
                a[row] -= Scalar::ONE;
            }
            [a, b].map(|rows| if order == Order::Natural { rows } else { ntt::bit_reversed(&rows) })
        }))
    }

    fn ntt(&self, vector: &mut Vec<Scalar>, transform: Transform) -> Result<()> {
        let node = transform.root_node();
        self.step(|| match transform.is_inverse() {
            true => ntt::transform::<true, _>(vector, node, Twiddles::of(Root::Inverse)),
            false => ntt::transform::<false, _>(vector, node, Twiddles::of(Root::Forward)),
        });
        Ok(())
    }

    fn bit_reverse(&self, vector: &mut Vec<Scalar>) -> Result<()> {
        ntt::bit_reverse(vector);
        Ok(())
    }

    fn slopes(&self, vector: &mut Vec<Scalar>, part: Part) -> Result<()> {
        self.step(|| slopes(vector, part));
        Ok(())
    }

    fn product(&self, a: &Vec<Scalar>, b: &Vec<Scalar>) -> Result<Vec<Scalar>> {
        Ok(self.pool.install(|| a.par_iter().zip(b).map(|(a, b)| a * b).collect()))
    }

    fn product_in_place(&self, mut a: Vec<Scalar>, b: Vec<Scalar>) -> Result<Vec<Scalar>> {
        self.pool.install(|| a.par_iter_mut().zip(b).for_each(|(a, b)| *a *= b));
        Ok(a)
    }

    fn combine(
        &self,
        (mut x, x_weight): (Vec<Scalar>, Scalar),
        (y, y_weight): (Vec<Scalar>, Scalar),
    ) -> Result<Vec<Scalar>> {
        self.pool.install(|| {
            x.par_iter_mut().zip(y).for_each(|(x, y)| *x = *x * x_weight + y * y_weight)
        });
        Ok(x)
    }

    fn product_slopes(&self, a: Vec<Scalar>, mut b: Vec<Scalar>) -> Result<Vec<Scalar>> {
        Ok(self.step(|| {
            let mut sum = a.clone();
            slopes(&mut sum, Part::WHOLE);
            sum.par_iter_mut().zip(&b).for_each(|(slope, b)| *slope *= b);
            slopes(&mut b, Part::WHOLE);
            (&mut sum, a, b).into_par_iter().for_each(|(sum, a, slope)| *sum += a * slope);
            sum
        }))
    }

    fn msm<C: Curve>(
        &self,
        points: &Vec<C::Affine>,
        scalars: &Vec<Scalar>,
        first: usize,
    ) -> Result<C> {
        let scratch = self.work_bytes.saturating_sub(32 * scalars.len() as u64);
        let most = ((scratch / MSM_BYTES) as usize).max(STRETCH);
        let chunks = points.chunks(most).zip(scalars[first..first + points.len()].chunks(most));
        Ok(chunks.map(|(points, scalars)| self.step(|| msm::msm::<C>(points, scalars))).sum())
    }

    fn witness_msm<C: Curve>(
        &self,
        points: &Vec<C::Affine>,
        Selection { used, variables, first_point }: Selection<Mask>,
        witnesses: &[&Unpacked],
    ) -> Result<Vec<C>> {
        let most = ((self.work_bytes / WITNESS_MSM_BYTES) as usize).max(STRETCH);
        let chunk = |z: &Unpacked, start: usize| {
            let points = &points[first_point + used.rank(start) - used.rank(variables.start)..];
            self.step(|| z.msm::<C>(points, used, start..variables.end.min(start + most)))
        };
        let sum = |z: &&Unpacked| variables.clone().step_by(most).map(|at| chunk(z, at)).sum();
        Ok(witnesses.iter().map(sum).collect())
    }

    fn vector(&self, values: &[Scalar]) -> Vec<Scalar> {
        values.to_vec()
    }

    #[cfg(test)]
    fn values(&self, vector: &Vec<Scalar>) -> Vec<Scalar> {
        vector.clone()
    }
}

impl KeyBackend for Cpu {
    fn write_multiples<C: Curve>(&self, scalars: &[Scalar], out: &mut dyn Write) -> Result<()> {
        Ok(msm::write_multiples::<C>(scalars, out)?)
    }

    fn ntt_points(&self, points: &mut Vec<G1Affine>, root: Root) -> Result<()> {
        let mut sums: Vec<G1Projective> = points.iter().map(Into::into).collect();
        self.pool.install(|| {
            ntt::transform::<false, _>(&mut sums, 0, Twiddles::of(root));
            *points = G1Projective::normalize(&ntt::bit_reversed(&sums));
        });
        Ok(())
    }

    fn scale_points(
        &self,
        points: &mut Vec<G1Affine>,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()> {
        let scale = |(i, point): (usize, &mut G1Affine)| *point = multiple(point, scalar(i)).into();
        self.pool.install(|| points.par_iter_mut().enumerate().for_each(scale));
        Ok(())
    }

    fn add_multiples(
        &self,
        (sums, first): (&mut Vec<G1Affine>, usize),
        points: &Vec<G1Affine>,
        scalar: impl Fn(usize) -> Scalar + Sync,
    ) -> Result<()> {
        let pairs = sums[first..first + points.len()].par_iter_mut().zip(points).enumerate();
        let add = |(i, (sum, point)): (usize, (&mut G1Affine, _))| {
            *sum = (multiple(point, scalar(i)) + *sum).into();
        };
        self.pool.install(|| pairs.for_each(add));
        Ok(())
    }

    fn sum_points(
        &self,
        points: &Vec<G1Affine>,
        matrix: &Sparse,
        coefficients: &[Scalar],
    ) -> Result<Vec<G1Projective>> {
        let addend = |term: &Term| {
            multiple(&points[term.column as usize], coefficients[term.coefficient as usize])
        };
        let sums =
            (0..matrix.rows()).into_par_iter().map(|row| matrix.row(row).iter().map(addend).sum());
        Ok(self.pool.install(|| sums.collect()))
    }

    fn write_points(
        &self,
        points: &Vec<G1Affine>,
        count: usize,
        out: &mut dyn Write,
    ) -> Result<()> {
        let mut stretches = points[..count].chunks(STRETCH);
        Ok(stretches.try_for_each(|points| out.write_all(&G1Projective::encode(points)))?)
    }
}

#[cfg(test)]
mod tests {
    crate::backend::suite::backend_suite!(super::Cpu::new(u64::MAX).unwrap());
}
