//! A quotient's scalars in one vector and a part of another, rather than in three.
//!
//! `derive.rs` shows that on the domain h = (Da b + a Db - Dc) / n, where D takes slopes. The rows of
//! a and b are cheap to evaluate again, so neither is kept: each is multiplied or added into a vector
//! as it is computed. A second slope is made in parts, each of which is added in before the next.

use anyhow::{Result, ensure};
use blstrs::Scalar;
use ff::Field;

use super::{Key, layout::LaneLayout};
use crate::{
    backend::{Backend, Part, Root, Rows, Sink, Transform},
    r1cs::{Matrices, Side, Stretch, Witness},
};

/// No variable takes more of a loaded witness.
const VARIABLE_BYTES: usize = 33;

/// Cuts the rows into stretches whose variables a lane holds beside the head.
pub fn stretches(matrices: &Matrices, lane: LaneLayout) -> Result<Vec<Stretch>> {
    if lane.slots > 0 {
        return Ok(vec![Stretch { rows: 0..matrices.rows, variables: 0..matrices.variables }]);
    }
    // Each of the two is padded, and the stretch is rounded up to a word.
    let room = lane.demand.witness_bytes.saturating_sub(2 * Witness::PADDING_BYTES);
    let most = (room as usize / VARIABLE_BYTES).saturating_sub(matrices.head() + 64);
    let mut joined: Vec<Stretch> = Vec::new();
    for next in matrices.stretches() {
        ensure!(next.variables.len() <= most, "a gadget reads more variables than a slice holds");
        match joined.last_mut().map(|last| (last.joined(&next), last)) {
            Some((both, last)) if both.variables.len() <= most => *last = both,
            _ => joined.push(next),
        }
    }
    Ok(joined)
}

pub struct Lean<'a, B: Backend> {
    pub key: &'a Key<B>,
    pub parts: usize,
    pub witness: &'a Witness,
    /// The same on the lane, if it is kept whole.
    pub whole: Option<&'a B::Witness>,
}

impl<B: Backend> Lean<'_, B> {
    /// Sinks the rows of a, less any shift, or of b. `sink` has what to do with each part's run.
    fn sink<'v>(
        &self,
        side: Side,
        out: &mut B::Vector,
        sink: impl Fn(u64) -> Sink<'v, B::Vector>,
    ) -> Result<()>
    where
        B::Vector: 'v,
    {
        let Key { main, matrices, shift, stretches, head, domain, .. } = self.key;
        let (backend, run) = (&main.backend, domain / self.parts);
        let shift = shift.as_ref().filter(|_| matches!(side, Side::A));
        let mut put = |Stretch { rows, .. }: &Stretch, head: &B::Witness, z: &B::Witness| {
            (rows.start / run..rows.end.div_ceil(run)).try_for_each(|q| {
                let range = rows.start.max(q * run)..rows.end.min((q + 1) * run);
                let rows = Rows { matrices, side, range, shift, head, z };
                backend.evaluate_into(rows, &sink(q as u64), out)
            })
        };
        if let Some(z) = self.whole {
            return put(&stretches[0], z, z);
        }
        let head = backend.load_witness(self.witness, 0..*head)?;
        stretches.iter().try_for_each(|stretch| {
            let z = backend.load_witness(self.witness, stretch.variables.clone())?;
            put(stretch, &head, &z)?;
            // The next slice takes this one's place.
            backend.finish()
        })
    }

    /// Adds n times the slopes of one side, times the other side.
    fn add_slopes(&self, [sloped, factor]: [Side; 2], sum: &mut B::Vector) -> Result<()> {
        let backend = &self.key.main.backend;
        (0..self.parts).try_for_each(|index| {
            let part = Part { index, of: self.parts };
            let [twist, untwist] = [Root::Forward, Root::Inverse].map(|root| part.twist(root));
            let mut slopes = backend.zeros(self.key.domain / self.parts)?;
            self.sink(sloped, &mut slopes, |q| Sink::Add(twist.pow_vartime([q])))?;
            backend.slopes(&mut slopes, part)?;
            self.sink(factor, sum, |q| Sink::AddProduct(untwist.pow_vartime([q]), &slopes))
        })
    }

    /// For a derived key, what [`Backend::product_slopes`] gives.
    pub fn product_slopes(&self) -> Result<B::Vector> {
        let backend = &self.key.main.backend;
        let mut sum = backend.zeros(self.key.domain)?;
        self.sink(Side::A, &mut sum, |_| Sink::Add(Scalar::ONE))?;
        backend.slopes(&mut sum, Part::WHOLE)?;
        self.sink(Side::B, &mut sum, |_| Sink::Multiply)?;
        self.add_slopes([Side::B, Side::A], &mut sum)?;
        Ok(sum)
    }

    /// For a public key, n^3 times the coefficients of h. On the domain, c is a b.
    pub fn coefficients(&self) -> Result<B::Vector> {
        let backend = &self.key.main.backend;
        let mut sum = backend.zeros(self.key.domain)?;
        self.sink(Side::A, &mut sum, |_| Sink::Add(-Scalar::ONE))?;
        self.sink(Side::B, &mut sum, |_| Sink::Multiply)?;
        backend.slopes(&mut sum, Part::WHOLE)?;
        self.add_slopes([Side::A, Side::B], &mut sum)?;
        self.add_slopes([Side::B, Side::A], &mut sum)?;
        backend.bit_reverse(&mut sum)?;
        backend.ntt(&mut sum, Transform::FromDomain)?;
        Ok(sum)
    }
}
