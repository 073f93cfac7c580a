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
//!
//! That takes four NTTs of points. Each is a step that reads only what earlier ones have written, and
//! writes somewhere else, so a step that was cut off can be run again.
//!
//! Taking one from b in every row would leave about as many zeros in the hashes, and need only two
//! NTTs. But the padding would then not be zero, which gives every full-size PoRep 4.5% more scalars.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    os::unix::fs::FileExt,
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

/// How many steps [`Plan::derive`] reports.
pub const DERIVE_STEPS: u8 = 4;
const COPY_BYTES: u64 = if cfg!(test) { 1000 } else { 16 << 20 };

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

/// Copies a list of points over the end of another, whose first points become infinity.
fn copy_points(from: &Section, to: &Section) -> Result<()> {
    let padding = G1::encode(&vec![G1Affine::identity(); to.count - from.count]);
    to.file.write_all_at(&padding, to.offset)?;
    let (bytes, mut buffer) = (from.end::<G1>() - from.offset, vec![0; COPY_BYTES as usize]);
    for start in (0..bytes).step_by(COPY_BYTES as usize) {
        let piece = &mut buffer[..COPY_BYTES.min(bytes - start) as usize];
        from.file.read_exact_at(piece, from.offset + start)?;
        to.file.write_all_at(piece, to.offset + padding.len() as u64 + start)?;
    }
    Ok(())
}

struct Derivation<'a, B> {
    plan: &'a Plan,
    backend: &'a B,
    out: DerivedFile,
}

impl<B: Backend> Derivation<'_, B> {
    fn domain(&self) -> usize {
        self.plan.matrices.domain()
    }

    /// 1 / n^power.
    fn over_n(&self, power: u64) -> Scalar {
        let n = Scalar::from(self.domain() as u64);
        n.pow_vartime([power]).invert().expect("the domain is not empty")
    }

    fn s(&self) -> impl Fn(usize) -> Scalar + Sync {
        let shift = &self.out.shift;
        |row| Scalar::from(u64::from(row < shift.len() && shift.get(row)))
    }

    fn is_shifted(&self) -> bool {
        self.out.shift.words().iter().any(|&word| word != 0)
    }

    /// Where F (s H') waits, until the last step writes L there.
    fn shift_spectrum(&self) -> Section {
        Section { count: self.domain(), ..self.out.l.clone() }
    }

    /// Where L waits with only the terms of B.
    fn l_with_b(&self) -> Section {
        let offset = self.shift_spectrum().end::<G1>().max(self.out.l.end::<G1>());
        Section { offset, ..self.out.l.clone() }
    }

    /// Whether the file is long enough to hold what this many steps write.
    fn holds(&self, steps: u8) -> Result<bool> {
        let last = match steps {
            2 if self.is_shifted() => self.shift_spectrum(),
            3 if self.is_shifted() => self.l_with_b(),
            1..DERIVE_STEPS => self.out.h.clone(),
            DERIVE_STEPS => self.out.l.clone(),
            _ => return Ok(steps == 0),
        };
        Ok(last.end::<G1>() <= last.file.metadata()?.len())
    }

    fn load(&self, section: &Section) -> Result<B::Points<G1>> {
        let points = section.points::<G1>(0..section.count).padded(self.domain());
        let loaded = self.backend.load_points::<G1>(points, Stay::Anywhere);
        loaded.with_context(|| format!("reading {}", section.path.display()))
    }

    fn store(&self, points: &B::Points<G1>, section: &Section) -> Result<()> {
        let mut file = &*section.file;
        file.seek(SeekFrom::Start(section.offset))?;
        self.backend.write_points(points, section.count, &mut file)
    }

    /// F' J times a list of points, and times a weight.
    fn slopes_of(&self, section: &Section, weight: Scalar) -> Result<B::Points<G1>> {
        let mut points = self.load(section)?;
        self.backend.scale_points(&mut points, |degree| Scalar::from(degree as u64) * weight)?;
        self.backend.ntt_points(&mut points, Root::Inverse)?;
        Ok(points)
    }

    fn write_h(&self) -> Result<()> {
        let mut points = self.load(&self.plan.file.h)?;
        self.backend.ntt_points(&mut points, Root::Inverse)?;
        self.store(&points, &self.out.h)
    }

    fn write_shift_spectrum(&self) -> Result<()> {
        let mut points = self.load(&self.out.h)?;
        self.backend.scale_points(&mut points, self.s())?;
        self.backend.ntt_points(&mut points, Root::Forward)?;
        self.store(&points, &self.shift_spectrum())
    }

    fn write_l_with_b(&self) -> Result<()> {
        let (sums, over_n3, n, s) = (self.l_with_b(), self.over_n(3), self.domain(), self.s());
        let add =
            |points| add_transposed(self.backend, &self.plan.matrices, Side::B, &points, &sums);
        let public = &self.plan.file.l;
        let (points, slopes) = thread::scope(|scope| {
            let host = scope.spawn(|| {
                let mut slopes: Vec<Scalar> = (0..n).into_par_iter().map(&s).collect();
                cpu::slopes(&mut slopes, Part::WHOLE);
                copy_points(public, &sums).map(|()| slopes)
            });
            let points = self.slopes_of(&self.shift_spectrum(), over_n3)?;
            anyhow::Ok((points, host.join().expect("the shift's NTTs panicked")?))
        })?;
        add(points)?;
        let mut points = self.load(&self.out.h)?;
        self.backend.scale_points(&mut points, move |row| slopes[row] * over_n3)?;
        add(points)
    }

    fn write_l(&self) -> Result<()> {
        let (Plan { file, matrices, .. }, l) = (self.plan, &self.out.l);
        let so_far = if self.is_shifted() { self.l_with_b() } else { file.l.clone() };
        let points = thread::scope(|scope| {
            let copy = scope.spawn(|| copy_points(&so_far, l));
            let points = self.slopes_of(&file.h, -self.over_n(2))?;
            copy.join().expect("the copy of L panicked").map(|()| points)
        })?;
        add_transposed(self.backend, matrices, Side::C, &points, l)
    }
}

impl Plan {
    /// Writes the derived key to a file, which is also its scratch space, and goes on from the last
    /// whole step if the file has any. It tells `done` their number at the start and after each. The
    /// back end holds one point for each element of the domain.
    pub fn derive(
        &self,
        backend: &impl Backend,
        file: &File,
        path: &Path,
        done: impl Fn(u8),
    ) -> Result<()> {
        let (out, noted) = DerivedFile::resume(file, path, self, shift(&self.matrices))?;
        let derivation = Derivation { plan: self, backend, out };
        let first = if derivation.holds(noted)? { noted } else { 0 };
        derivation.out.note_steps(first)?;
        done(first);
        for step in first..DERIVE_STEPS {
            match step {
                0 => derivation.write_h()?,
                1 | 2 if !derivation.is_shifted() => {}
                1 => derivation.write_shift_spectrum()?,
                2 => derivation.write_l_with_b()?,
                _ => derivation.write_l()?,
            }
            derivation.out.note_steps(step + 1)?;
            done(step + 1);
        }
        derivation.out.finish()
    }
}

#[cfg(test)]
mod tests {
    use std::{cell::RefCell, fs};

    use tempfile::NamedTempFile;

    use super::*;
    use crate::{
        backend::{cpu::Cpu, suite::rng},
        groth16::{KeyFile, generate},
        r1cs::{record, reference::Toy},
    };

    #[test]
    fn a_file_goes_on_from_its_last_whole_step_if_it_is_of_this_key() {
        let (cpu, rng) = (Cpu::new(u64::MAX).unwrap(), &mut rng());
        let [plan, other] = [(); 2].map(|()| {
            let matrices = record(Toy { seed: 11, blocks: 1 }, 1).unwrap();
            let public = NamedTempFile::new().unwrap();
            generate(&cpu, &matrices, &mut *rng, &mut public.as_file()).unwrap();
            Plan::new(KeyFile::open(public.path()).unwrap(), matrices.into()).unwrap()
        });
        // The file at each report, with the number that was reported, and then the key.
        let derive = |plan: &Plan, start: &[u8]| {
            let (file, states) = (NamedTempFile::new().unwrap(), RefCell::new(Vec::new()));
            fs::write(&file, start).unwrap();
            let keep = |steps| states.borrow_mut().push((steps, fs::read(&file).unwrap()));
            plan.derive(&cpu, file.as_file(), file.path(), keep).unwrap();
            (states.into_inner(), fs::read(&file).unwrap())
        };
        let (states, key) = derive(&plan, b"not a key");
        assert_eq!(states.len(), 1 + usize::from(DERIVE_STEPS));

        for pair in states.windows(2) {
            // Cut off when a step had written all its points, but was not yet noted.
            let [(steps, before), (_, after)] = pair else { unreachable!() };
            let cut = [&before[..64], &after[64..]].concat();
            let (states, resumed) = derive(&plan, &cut);
            assert_eq!(states[0].0, *steps);
            assert!(resumed == key, "after {steps} steps");
        }
        assert_eq!(derive(&other, &states[3].1).0[0].0, 0);

        let mut too_many = states[1].1.clone();
        too_many["proofd deriving 1\n".len()] = DERIVE_STEPS + 1;
        for damaged in [&too_many[..], &states[2].1[..states[1].1.len()]] {
            let (states, again) = derive(&plan, damaged);
            assert!(states[0].0 == 0 && again == key);
        }
    }
}
