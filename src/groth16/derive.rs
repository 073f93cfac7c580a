//! Derives, from a public key alone, one that needs four NTTs and shorter MSMs for each proof.
//!
//! Let D be X d/dX, F the NTT, F' the one with the inverse root, and J the diagonal of degrees, so
//! that D = F J F' / n on values. The numerator and the denominator of h = (a b - c) / (X^n - 1) both
//! vanish on the domain, so there h = (Da b + a Db - Dc) / n. With H' = F' H, the prover's sum of H
//! times h's coefficients is therefore H' . (Da b + a Db - Dc) / n^2.
//!
//! The first two terms are zero wherever a and b both are. So each row gets a baseline (p, q), which
//! is its a and b for some fixed values z0 of the variables, and the product is split:
//!
//!   a b = (a - p) (b - q) + p (b - q) + q a.
//!
//! The prover computes only the first term's share, which needs no scalar in a row that equals its
//! baseline: the padding, a third of a hash's rows, and all of a hash whose input is the baseline's.
//! For any s and x, H' . (Ds x + s Dx) / n^2 = W(s) . x, where
//!
//!   W(s) = (n Ds H' + F' J F (s H')) / n^3.
//!
//! So the rest is linear in the witness z, since a = A z, b = B z and c = C z. L becomes
//!
//!   L + B^T W(p) + A^T W(q) - C^T F' J H / n^2,
//!
//! less q . W(p) in the point of the constant one, and the two sums add up to the same point as with
//! the public key. Here A is that of the [shortened](crate::r1cs::Matrices::shortened) matrices.
//! `reduction.rs` then takes variables out of L, A and B.
//!
//! That takes six NTTs of points, or two without a baseline. Each is a step that reads only what earlier
//! ones have written, and writes somewhere else, so a step that was cut off can be run again.

use std::{
    fs::File,
    io::{Seek, SeekFrom},
    path::Path,
    thread,
};

use anyhow::{Context, Result};
use blstrs::{G1Projective as G1, G2Projective as G2, Scalar};
use ff::Field;

use super::{
    KeyFile, Plan, derived_file::DerivedFile, key_file::Section, reduction::Reduction,
    stored_query::StoredQuery, transposed::add_transposed,
};
use crate::{
    backend::{Backend, Part, Root, Stay, cpu},
    r1cs::{Bits, Elimination, Hints, Mask, Side, Unpacked},
};

#[derive(Clone, Copy)]
enum Step {
    H,
    /// F (s H'), where s is one side of the baseline.
    Spectrum(Side),
    /// Adds W(s) to L, through the other side's matrix.
    Product(Side),
    /// Adds C's terms, and reduces L.
    L,
    AAndB,
}

const STEPS: [Step; 7] = [
    Step::H,
    Step::Spectrum(Side::A),
    Step::Product(Side::A),
    Step::Spectrum(Side::B),
    Step::Product(Side::B),
    Step::L,
    Step::AAndB,
];
/// How many steps [`Plan::derive`] reports.
pub const DERIVE_STEPS: u8 = STEPS.len() as u8;
/// The points of H' that are loaded at a time beside a whole list.
const PIECE_POINTS: usize = if cfg!(test) { 100 } else { 1 << 22 };

struct Derivation<'a, B> {
    plan: &'a Plan,
    backend: &'a B,
    reduction: &'a Reduction,
    out: &'a KeyFile,
    every_variable: Mask,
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

    fn baseline(&self) -> Option<&Unpacked> {
        self.reduction.tables.baseline.as_ref().map(|baseline| &baseline.values)
    }

    /// Where F (s H') waits, until L is written there.
    fn spectrum(&self) -> Section {
        Section { count: self.domain(), ..self.out.l.clone() }
    }

    /// Scratch space with a point for each variable.
    fn scratch(&self, offset: u64) -> Section {
        Section { offset, count: self.plan.matrices.variables, ..self.out.l.clone() }
    }

    /// Where L waits once it has a side's product. The last terms are added in side A's place.
    fn l_with(&self, side: Side) -> Section {
        let first = self.scratch(self.spectrum().end::<G1>().max(self.out.l.end::<G1>()));
        if side == Side::A { first } else { self.scratch(first.end::<G1>()) }
    }

    /// Where the file ends, at the least, once a step is done.
    fn end(&self, step: Step) -> u64 {
        match (step, self.baseline()) {
            (Step::Spectrum(Side::A), Some(_)) => self.spectrum().end::<G1>(),
            (Step::Spectrum(_), Some(_)) => self.l_with(Side::A).end::<G1>(),
            (Step::Product(side), Some(_)) => self.l_with(side).end::<G1>(),
            (Step::L, _) => self.out.l.end::<G1>(),
            (Step::AAndB, _) => self.out.b.end::<G2>(),
            _ => self.out.h.end::<G1>(),
        }
    }

    /// Whether the file is long enough to hold what this many steps write.
    fn holds(&self, steps: u8) -> Result<bool> {
        let last = steps.checked_sub(1).and_then(|last| STEPS.get(usize::from(last)));
        let size = self.out.h.file.metadata()?.len();
        Ok(last.is_some_and(|&last| self.end(last) <= size))
    }

    fn load(&self, section: &Section, count: usize) -> Result<B::Points<G1>> {
        let points = section.points::<G1>(0..section.count).padded(count);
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
        let mut points = self.load(section, self.domain())?;
        self.backend.scale_points(&mut points, |degree| Scalar::from(degree as u64) * weight)?;
        self.backend.ntt_points(&mut points, Root::Inverse)?;
        Ok(points)
    }

    fn whole<'s>(&'s self, section: &'s Section) -> StoredQuery<'s> {
        StoredQuery { section, variables: &self.every_variable }
    }

    /// Copies L from where it waits, or else from the public key.
    fn copy_l(&self, from: Option<Section>, to: &Section) -> Result<()> {
        let (inputs, variables) = (self.plan.matrices.inputs, self.plan.matrices.variables);
        let private = Bits::span(inputs..variables, variables).into();
        let public = StoredQuery { section: &self.plan.file.l, variables: &private };
        let from = from.as_ref().map_or(public, |from| self.whole(from));
        from.copy::<G1>(self.every_variable.bits(), &[], self.whole(to))
    }

    fn write_h(&self) -> Result<()> {
        let mut points = self.load(&self.plan.file.h, self.domain())?;
        self.backend.ntt_points(&mut points, Root::Inverse)?;
        self.store(&points, &self.out.h)
    }

    fn write_spectrum(&self, baseline: &Unpacked, side: Side) -> Result<()> {
        let s = baseline.rows(&self.plan.shortened, side);
        let mut points = self.load(&self.out.h, self.domain())?;
        self.backend.scale_points(&mut points, move |row| s[row])?;
        self.backend.ntt_points(&mut points, Root::Forward)?;
        self.store(&points, &self.spectrum())
    }

    fn add_product(&self, baseline: &Unpacked, side: Side) -> Result<()> {
        let (matrices, sums, over_n3) = (&*self.plan.shortened, self.l_with(side), self.over_n(3));
        let (mut points, slopes) = thread::scope(|scope| {
            let host = scope.spawn(|| {
                let mut slopes = baseline.rows(matrices, side);
                cpu::slopes(&mut slopes, Part::WHOLE);
                let so_far = (side == Side::B).then(|| self.l_with(Side::A));
                self.copy_l(so_far, &sums).map(|()| slopes)
            });
            let points = self.slopes_of(&self.spectrum(), over_n3)?;
            anyhow::Ok((points, host.join().expect("the baseline's NTTs panicked")?))
        })?;
        for first in (0..matrices.rows).step_by(PIECE_POINTS) {
            let rows = first..matrices.rows.min(first + PIECE_POINTS);
            let h =
                self.backend.load_points::<G1>(self.out.h.points::<G1>(rows), Stay::Resident)?;
            self.backend
                .add_multiples((&mut points, first), &h, |i| slopes[first + i] * over_n3)?;
        }
        drop(slopes);
        let (other, origin) =
            if side == Side::A { (Side::B, Some(baseline)) } else { (Side::A, None) };
        add_transposed(self.backend, (matrices, other), &points, &sums, origin)
    }

    /// Reduces a query that has a point for each variable, and spoils it.
    fn reduce(&self, all: &Section, elimination: &Elimination, to: StoredQuery) -> Result<()> {
        let points = self.load(all, all.count)?;
        add_transposed(self.backend, (&elimination.substitution, Side::A), &points, all, None)?;
        self.whole(all).copy::<G1>(&elimination.kept, &self.reduction.equal, to)
    }

    fn write_l(&self) -> Result<()> {
        let (Plan { file, matrices, .. }, sums) = (self.plan, self.l_with(Side::A));
        let points = thread::scope(|scope| {
            let so_far = self.baseline().map(|_| self.l_with(Side::B));
            let copy = scope.spawn(|| self.copy_l(so_far, &sums));
            let points = self.slopes_of(&file.h, -self.over_n(2))?;
            copy.join().expect("the copy of L panicked").map(|()| points)
        })?;
        add_transposed(self.backend, (matrices, Side::C), &points, &sums, None)?;
        drop(points);
        let to = StoredQuery { section: &self.out.l, variables: &self.reduction.tables.l };
        self.reduce(&sums, &self.reduction.l, to)
    }

    fn write_a_and_b(&self) -> Result<()> {
        let (Plan { file, matrices, .. }, Reduction { a, b, equal, tables, .. }) =
            (self.plan, self.reduction);
        let (used, all) = (matrices.used(Side::A), self.scratch(self.out.a.end::<G1>()));
        let public = StoredQuery { section: &file.a, variables: &used };
        public.copy::<G1>(used.bits(), &[], self.whole(&all))?;
        self.reduce(&all, a, StoredQuery { section: &self.out.a, variables: &tables.a })?;
        let to = StoredQuery { section: &self.out.b, variables: &tables.b };
        StoredQuery { section: &file.b, variables: b }.copy::<G2>(b.bits(), equal, to)
    }

    fn run(&self, step: Step) -> Result<()> {
        match (step, self.baseline()) {
            (Step::H, _) => self.write_h(),
            (Step::Spectrum(side), Some(baseline)) => self.write_spectrum(baseline, side),
            (Step::Product(side), Some(baseline)) => self.add_product(baseline, side),
            (Step::Spectrum(_) | Step::Product(_), None) => Ok(()),
            (Step::L, _) => self.write_l(),
            (Step::AAndB, _) => self.write_a_and_b(),
        }
    }
}

impl Plan {
    /// Writes a public key's derived key to a file, which is also its scratch space, and goes on from
    /// the last whole step if the file has any. It tells `done` their number at the start and after
    /// each. The back end holds one point for each element of the domain.
    pub fn derive(
        &self,
        backend: &impl Backend,
        hints: Hints,
        (file, path): (&File, &Path),
        done: impl Fn(u8),
    ) -> Result<()> {
        self.check_queries()?;
        let (reduction, variables) =
            (&Reduction::new(&self.matrices, hints), self.matrices.variables);
        let (out, noted) = DerivedFile::resume(file, path, self, &reduction.tables)?;
        let every_variable = Bits::span(0..variables, variables).into();
        let derivation =
            Derivation { plan: self, backend, reduction, out: &out.key, every_variable };
        let first = if derivation.holds(noted)? { noted } else { 0 };
        out.note_steps(first)?;
        done(first);
        for step in first..DERIVE_STEPS {
            derivation.run(STEPS[usize::from(step)])?;
            out.note_steps(step + 1)?;
            done(step + 1);
        }
        out.finish()
    }

    /// Fails, before minutes go to the transforms, if A or B is not this circuit's.
    fn check_queries(&self) -> Result<()> {
        self.file.a.check_count(&self.matrices.used(Side::A))?;
        self.file.b.check_count(&self.matrices.used(Side::B))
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
        r1cs::{record, reference::Mixer},
    };

    #[test]
    fn a_file_goes_on_from_its_last_whole_step_if_it_is_of_this_key() {
        let (cpu, rng) = (Cpu::new(u64::MAX).unwrap(), &mut rng());
        let circuit = Mixer { seed: 11, blocks: 1 };
        let [plan, other] = [(); 2].map(|()| {
            let matrices = record(circuit, 1).unwrap();
            let public = NamedTempFile::new().unwrap();
            generate(&cpu, &matrices, &mut *rng, &mut public.as_file()).unwrap();
            Plan::new(KeyFile::open(public.path()).unwrap(), matrices.into()).unwrap()
        });
        // The file at each report, with the number that was reported, and then the key.
        let derive = |plan: &Plan, start: &[u8]| {
            let (file, states) = (NamedTempFile::new().unwrap(), RefCell::new(Vec::new()));
            fs::write(&file, start).unwrap();
            let keep = |steps| states.borrow_mut().push((steps, fs::read(&file).unwrap()));
            plan.derive(&cpu, circuit.hints(), (file.as_file(), file.path()), keep).unwrap();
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
        too_many["proofd deriving 2\n".len()] = DERIVE_STEPS + 1;
        for damaged in [&too_many[..], &states[2].1[..states[1].1.len()]] {
            let (states, again) = derive(&plan, damaged);
            assert!(states[0].0 == 0 && again == key);
        }
    }
}
