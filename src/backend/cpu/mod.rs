//! The CPU back end: blst's arithmetic on a rayon pool of its own.

mod msm;
mod ntt;

use std::{
    io::Write,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use blstrs::{G1Affine, G1Projective, Scalar};
use ff::Field;
use group::prime::PrimeCurveAffine;
use rayon::{ThreadPool, ThreadPoolBuilder, prelude::*};

pub use self::ntt::slopes;
use super::{
    Backend, Curve, Demand, Order, PointSource, Root, Selection, Stay, Transform,
    twiddles::Twiddles,
};
use crate::r1cs::{Mask, Matrices, Side, Sparse, Term, Unpacked, Witness};

/// The variables or points that one task handles.
const STRETCH: usize = 1 << 14;

pub struct Cpu {
    pool: ThreadPool,
    capacity: u64,
}

impl Cpu {
    /// A back end whose keys and working memory stay within `capacity` bytes.
    pub fn new(capacity: u64) -> Result<Self> {
        Ok(Self {
            pool: ThreadPoolBuilder::new().thread_name(|i| format!("cpu-prover-{i}")).build()?,
            capacity,
        })
    }
}

impl Unpacked {
    fn wide(&self, variable: usize) -> Option<Scalar> {
        self.wide.bits().get(variable).then(|| self.values[self.wide.rank(variable)])
    }

    /// One matrix times the witness, in the order of the rows and padded to the domain.
    pub fn rows(&self, matrices: &Matrices, side: Side) -> Vec<Scalar> {
        let mut rows = vec![Scalar::ZERO; matrices.domain()];
        let mut rest = &mut rows[..];
        let mut tasks = Vec::new();
        for (template, instance) in matrices.instances() {
            let sparse = template.side(side);
            let own;
            (own, rest) = mem::take(&mut rest).split_at_mut(sparse.rows());
            tasks.push((sparse, instance, own));
        }
        tasks.into_par_iter().for_each(|(sparse, instance, own)| {
            own.par_iter_mut().enumerate().with_min_len(STRETCH).for_each(|(row, sum)| {
                for &term in sparse.row(row) {
                    let variable = matrices.variable(instance, term);
                    let coefficient = &matrices.coefficients[term.coefficient as usize];
                    if self.ones.get(variable) {
                        *sum += coefficient;
                    } else if let Some(value) = self.wide(variable) {
                        *sum += value * coefficient;
                    }
                }
            });
        });
        rows
    }

    fn msm<C: Curve>(&self, points: &[C::Affine], selection: &Selection<Mask>) -> C {
        let Selection { used, variables } = selection;
        let first = used.rank(variables.start);
        let point = |variable: usize| points[used.rank(variable) - first];
        let selected =
            variables.clone().into_par_iter().filter(|&variable| used.bits().get(variable));
        let (wide_points, scalars): (Vec<_>, Vec<_>) = selected
            .filter_map(|variable| self.wide(variable).map(|s| (point(variable), s)))
            .unzip();
        let ones = variables.clone().into_par_iter().step_by(STRETCH).map(|start| {
            let stretch = start..variables.end.min(start + STRETCH);
            let chosen =
                stretch.filter(|&variable| self.ones.get(variable) && used.bits().get(variable));
            C::sum_affine(&chosen.map(point).collect::<Vec<_>>())
        });
        ones.sum::<C>() + msm::msm::<C>(&wide_points, &scalars)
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

impl Backend for Cpu {
    type Matrices = Arc<Matrices>;
    type Mask = Mask;
    type Points<C: Curve> = Vec<C::Affine>;
    type Witness = Unpacked;
    type Vector = Vec<Scalar>;
    type Mark = Instant;

    fn describe(&self) -> String {
        format!("CPU ({} threads)", self.pool.current_num_threads())
    }

    fn capacity(&self) -> u64 {
        self.capacity
    }

    fn working_bytes(&self, demand: Demand) -> u64 {
        // The larger of three vectors and a copy of one witness's wide variables with their G2
        // points (256 bytes each); and at most 2^17 G2 buckets a thread.
        let copies = (96 * demand.size as u64)
            .max(256 * (demand.size as u64).min(demand.witness_bytes / 32));
        let buckets =
            384 * (demand.size as u64 / 32).min(1 << 17) * self.pool.current_num_threads() as u64;
        copies + buckets + demand.witness_bytes + demand.stream_bytes()
    }

    fn reserve(&mut self, _: Demand) -> Result<()> {
        Ok(())
    }

    fn mark(&self) -> Result<Instant> {
        Ok(Instant::now())
    }

    fn between(&self, start: &Instant, end: &Instant) -> Result<Duration> {
        Ok(*end - *start)
    }

    fn load_matrices(&self, matrices: &Arc<Matrices>) -> Result<Self::Matrices> {
        Ok(matrices.clone())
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

    fn load_witness(&self, witness: &Witness) -> Result<Unpacked> {
        Ok(witness.unpack()?)
    }

    fn evaluate(
        &self,
        matrices: &Self::Matrices,
        z: &Unpacked,
        order: Order,
    ) -> Result<[Vec<Scalar>; 2]> {
        Ok(self.pool.install(|| {
            [Side::A, Side::B].map(|side| match order {
                Order::Natural => z.rows(matrices, side),
                Order::BitReversed => ntt::bit_reversed(&z.rows(matrices, side)),
            })
        }))
    }

    fn ntt(&self, vector: &mut Vec<Scalar>, transform: Transform) -> Result<()> {
        let node = transform.root_node();
        self.pool.install(|| match transform.is_inverse() {
            true => ntt::transform::<true, _>(vector, node, Twiddles::of(Root::Inverse)),
            false => ntt::transform::<false, _>(vector, node, Twiddles::of(Root::Forward)),
        });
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

    fn product_slopes(
        &self,
        mut a: Vec<Scalar>,
        mut b: Vec<Scalar>,
        shift: &Mask,
    ) -> Result<Vec<Scalar>> {
        let shift = shift.bits();
        Ok(self.pool.install(|| {
            let rows = a[..shift.len()].par_iter_mut().enumerate();
            rows.filter(|&(row, _)| shift.get(row)).for_each(|(_, a)| *a -= Scalar::ONE);
            let mut sum = a.clone();
            slopes(&mut sum);
            sum.par_iter_mut().zip(&b).for_each(|(slope, b)| *slope *= b);
            slopes(&mut b);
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
        Ok(self.pool.install(|| msm::msm(points, &scalars[first..first + points.len()])))
    }

    fn witness_msm<C: Curve>(
        &self,
        points: &Vec<C::Affine>,
        selection: Selection<Mask>,
        witnesses: &[&Unpacked],
    ) -> Result<Vec<C>> {
        Ok(self.pool.install(|| witnesses.iter().map(|z| z.msm(points, &selection)).collect()))
    }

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

    #[cfg(test)]
    fn vector(&self, values: &[Scalar]) -> Vec<Scalar> {
        values.to_vec()
    }

    #[cfg(test)]
    fn values(&self, vector: &Vec<Scalar>) -> Vec<Scalar> {
        vector.clone()
    }
}

#[cfg(test)]
mod tests {
    crate::backend::suite::backend_suite!(super::Cpu::new(u64::MAX).unwrap());
}
