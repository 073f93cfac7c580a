//! Derives, from a public key alone, one that needs four NTTs and a shorter MSM for each proof.
//!
//! Let D be X d/dX, F the NTT, F' the one with the inverse root, and J the diagonal of degrees, so
//! that D = F J F' / n on values. The numerator and the denominator of h = (a b - c) / (X^n - 1) both
//! vanish on the domain, so there h = (Da b + a Db - Dc) / n. With H' = F' H, the prover's sum of H
//! times h's coefficients is therefore H' . (Da b + a Db - Dc) / n^2.
//!
//! The first two terms are zero wherever a and b both are: in the padding, and in about a quarter of
//! a hash's rows. That never happens in a row (1 - x) x = 0, so a is split into (a - s) + s, where the
//! "shift" s is one in such rows. The prover computes H' . (D(a - s) b + (a - s) Db) / n^2. The rest,
//! H' . (Ds b + s Db - Dc) / n^2, is linear in the witness z, since b = B z and c = C z. So L becomes
//!
//!   L + B^T (n Ds H' + F' J F (s H')) / n^3 - C^T F' J H / n^2,
//!
//! and the two sums add up to the same point as with the public key.

use std::{
    fs::File,
    io::{self, Read, Seek, SeekFrom, Write},
    path::Path,
    thread,
};

use anyhow::{Context, Result};
use blstrs::{G1Affine, G1Projective as G1, Scalar};
use ff::Field;
use group::prime::PrimeCurveAffine;
use rayon::prelude::*;

use super::{Plan, derived_file::DerivedFile, key_file::Section, transposed::add_transposed};
use crate::{
    backend::{Backend, Curve, Part, Root, Stay, cpu},
    r1cs::{Bits, Matrices, Side},
};

/// How many times [`Plan::derive`] reports progress: once for each NTT of points.
pub const DERIVE_STEPS: u64 = 4;

/// The rows that have the shape of (1 - x) x = 0. Any set of rows gives right proofs.
pub(super) fn shift(matrices: &Matrices) -> Bits {
    let (mut shift, mut count) = (Bits::default(), 0);
    for (template, _) in matrices.instances() {
        for row in 0..template.side(Side::A).rows() {
            let boolean = template.sides.each_ref().map(|side| side.row(row).len()) == [2, 1, 0];
            shift.push(boolean.into(), 1);
            count += usize::from(boolean);
        }
    }
    // A shift doubles the time to derive, which a few such rows do not repay.
    if count < matrices.rows / 32 { Bits::span(0..0, matrices.rows) } else { shift }
}

impl Plan {
    /// Writes the derived key to an empty file, which is also its scratch space. The back end holds
    /// one point for each element of the domain.
    pub fn derive(
        &self,
        backend: &impl Backend,
        mut out: &File,
        path: &Path,
        step: impl Fn(),
    ) -> Result<()> {
        let (matrices, n) = (&*self.matrices, self.matrices.domain());
        let DerivedFile { shift, h, l } = DerivedFile::start(out, path, self, shift(matrices))?;
        let load = |section: &Section| {
            let points = section.points::<G1>(0..section.count).padded(n);
            let loaded = backend.load_points::<G1>(points, Stay::Anywhere);
            loaded.with_context(|| format!("reading {}", section.path.display()))
        };
        let ntt = |points: &mut _, root: Root| backend.ntt_points(points, root).map(|()| step());
        let over_n = Scalar::from(n as u64).invert().expect("the domain is not empty");
        let (over_n2, over_n3) = (over_n.square(), over_n.cube());
        let degree = |index: usize| Scalar::from(index as u64);
        let s = |row: usize| Scalar::from(u64::from(row < shift.len() && shift.get(row)));
        let shifted = shift.words().iter().any(|&word| word != 0);

        thread::scope(|scope| -> Result<()> {
            let slopes = shifted.then(|| {
                scope.spawn(|| {
                    let mut values: Vec<Scalar> = (0..n).into_par_iter().map(s).collect();
                    cpu::slopes(&mut values, Part::WHOLE);
                    values
                })
            });
            let mut points = load(&self.file.h)?;
            ntt(&mut points, Root::Inverse)?;
            backend.write_points(&points, matrices.rows, &mut out)?;
            out.write_all(&G1::encode(&vec![G1Affine::identity(); matrices.inputs]))?;
            let Section { file, offset, count, .. } = &self.file.l;
            (&**file).seek(SeekFrom::Start(*offset))?;
            io::copy(&mut (&**file).take((count * G1::BYTES) as u64), &mut out)?;

            if let Some(slopes) = slopes {
                let slopes = slopes.join().expect("the shift's NTTs panicked");
                backend.scale_points(&mut points, |row| slopes[row] * over_n3)?;
                drop(slopes);
                add_transposed(backend, matrices, Side::B, &points, &l)?;
            }
            Ok(())
        })?;

        if shifted {
            let mut points = load(&h)?;
            backend.scale_points(&mut points, s)?;
            ntt(&mut points, Root::Forward)?;
            backend.scale_points(&mut points, |index| degree(index) * over_n3)?;
            ntt(&mut points, Root::Inverse)?;
            add_transposed(backend, matrices, Side::B, &points, &l)?;
        }

        let mut points = load(&self.file.h)?;
        backend.scale_points(&mut points, |index| -degree(index) * over_n2)?;
        ntt(&mut points, Root::Inverse)?;
        add_transposed(backend, matrices, Side::C, &points, &l)
    }
}
