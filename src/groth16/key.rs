//! A proving key and its circuit's matrices, loaded on a back end.

use std::{
    path::Path,
    sync::Arc,
    thread::{self, ScopedJoinHandle},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tracing::{debug, info};

use super::{
    Header, KeyFile,
    derived_file::{DerivedFile, Tables, version_1},
    lane::Lane,
    layout::{Layout, Need, PointBytes},
    lean,
    query::{QuotientQuery, WitnessQuery},
    sums::{SideLanes, WitnessQueries},
};
use crate::{
    backend::{Backend, NoRoom, is_out_of_memory},
    r1cs::{Baseline, Bits, Mask, Matrices, Side, Stretch},
};

/// A key file and the matrices that it was made for.
pub struct Plan {
    pub(super) file: KeyFile,
    pub(super) matrices: Arc<Matrices>,
    /// What a prover evaluates.
    pub(super) shortened: Arc<Matrices>,
    form: Form,
}

/// What a key's points mean.
enum Form {
    Public,
    Derived(Tables),
    /// A derived key of [version 1](version_1), with its shift.
    Shifted(Mask),
}

/// It has lanes of its own, so it proves beside any other key of its device.
pub struct Key<B: Backend> {
    pub header: Header,
    pub layout: Layout,
    pub(super) head: usize,
    pub(super) variables: usize,
    /// How many of them are wide, if the key has a baseline, which depends on that.
    pub(super) wide_variables: Option<usize>,
    pub(super) domain: usize,
    pub(super) matrices: B::Matrices,
    /// The rows, in runs whose variables the main lane holds at once.
    pub(super) stretches: Vec<Stretch>,
    pub(super) is_derived: bool,
    /// Only a derived key of version 1 has one.
    pub(super) shift: Option<B::Mask>,
    pub(super) h: QuotientQuery<B>,
    pub(super) queries: WitnessQueries<B>,
    pub(super) side: Option<SideLanes<B>>,
    pub(super) main: Lane<B>,
}

impl<B: Backend> Drop for Key<B> {
    fn drop(&mut self) {
        // If this fails, so has the device, and its memory goes with the process.
        let _ = self.main.backend.attach();
    }
}

fn joined<T>(task: ScopedJoinHandle<T>) -> T {
    task.join().expect("a thread that loads the key panicked")
}

/// `counts` has a name, what the key's file has and what the circuit has.
fn check_counts(file: &KeyFile, counts: [(&str, usize, usize); 3]) -> Result<()> {
    for (what, found, expected) in counts {
        ensure!(
            found == expected,
            "{} is for another circuit: it has {found} {what}, not {expected}",
            file.h.path.display()
        );
    }
    Ok(())
}

fn check_public(file: &KeyFile, matrices: &Matrices) -> Result<()> {
    let counts = [
        ("public inputs", file.inputs, matrices.inputs),
        ("points in query H", file.h.count, matrices.domain() - 1),
        ("points in query L", file.l.count, matrices.variables - matrices.inputs),
    ];
    check_counts(file, counts)
}

fn open_derived(
    path: &Path,
    public: Option<KeyFile>,
    matrices: &Matrices,
) -> Result<(KeyFile, Form)> {
    let Some(derived) = DerivedFile::open(path)? else {
        let public = public.context("it is of version 1, which needs its .params file")?;
        check_public(&public, matrices)?;
        let (file, shift) = version_1::open(path, public, matrices)?;
        return Ok((file, Form::Shifted(shift.into())));
    };
    let (tables, file) = (derived.tables()?, derived.key);
    let is_its_own = public.is_none_or(|public| public.verifying_key == file.verifying_key);
    ensure!(is_its_own, "it is derived from another key");
    let counts = [
        ("public inputs", file.inputs, matrices.inputs),
        ("points in query H", file.h.count, matrices.rows),
        ("variables", tables.l.bits().len(), matrices.variables),
    ];
    check_counts(&file, counts).map(|()| (file, Form::Derived(tables)))
}

impl Plan {
    fn of(file: KeyFile, form: Form, matrices: Arc<Matrices>) -> Self {
        Self { file, shortened: matrices.shortened().into(), matrices, form }
    }

    /// For a public key.
    pub fn new(file: KeyFile, matrices: Arc<Matrices>) -> Result<Self> {
        check_public(&file, &matrices).map(|()| Self::of(file, Form::Public, matrices))
    }

    /// For a file that [`Plan::derive`] wrote. If there is a `public` key, it must be derived from that.
    pub fn derived(path: &Path, public: Option<KeyFile>, matrices: Arc<Matrices>) -> Result<Self> {
        let (file, form) = open_derived(path, public, &matrices)
            .with_context(|| format!("the derived key {} is unusable", path.display()))?;
        Ok(Self::of(file, form, matrices))
    }

    fn baseline(&self) -> Option<&Arc<Baseline>> {
        match &self.form {
            Form::Derived(tables) => tables.baseline.as_ref(),
            Form::Public | Form::Shifted(_) => None,
        }
    }

    /// The variables that have points in the query of a matrix: A, B, or L for C.
    fn used(&self, side: Side) -> Mask {
        let variables = self.matrices.variables;
        match (&self.form, side) {
            (Form::Derived(tables), Side::A) => tables.a.clone(),
            (Form::Derived(tables), Side::B) => tables.b.clone(),
            (Form::Derived(tables), Side::C) => tables.l.clone(),
            (_, Side::C) => Bits::span(variables - self.file.l.count..variables, variables).into(),
            _ => self.matrices.used(side),
        }
    }

    pub fn point_bytes(&self) -> PointBytes {
        self.file.point_bytes()
    }

    /// How to prove in `room` bytes, and how many of them that takes.
    pub fn lay_out(&self, need: Need, room: u64) -> Result<(Layout, u64)> {
        let size = self.matrices.domain().max(self.matrices.variables.next_power_of_two());
        let baseline_bytes = self.baseline().map_or(0, |baseline| baseline.bytes(size));
        let need = Need { size, matrix_bytes: self.shortened.bytes() + baseline_bytes, ..need };
        let (fixed, least) = (need.fixed_bytes(), ByteSize(need.least_bytes()));
        let layout = Layout::within(need, self.point_bytes(), room.saturating_sub(fixed))
            .with_context(|| format!("the key needs {least}, and has {}", ByteSize(room)))?;
        Ok((layout, fixed + layout.bytes()))
    }

    /// Loads the key into as much of `room` as the device allows now, and returns the bytes that it
    /// takes. Only `firm` bytes of that may come out of the device's headroom.
    pub fn load_within<B: Backend>(
        &self,
        device: &B,
        need: Need,
        mut room: u64,
        firm: u64,
    ) -> Result<(Key<B>, u64)> {
        let least = need.least_bytes().min(room);
        loop {
            room = room.min(device.memory().allowance_for_another(firm.max(least)));
            ensure!(room >= least, NoRoom { needed: least, free: room });
            let (layout, bytes) = self.lay_out(need, room)?;
            debug!(?layout, bytes, "loading a key");
            match self.load(device, layout) {
                // Another program has taken memory since it was measured.
                Err(error) if is_out_of_memory(&error) && room > least => {
                    info!("loading the key again, in less memory: {error:#}");
                    room = least.max(bytes - bytes / 8);
                }
                loaded => return Ok((loaded?, bytes)),
            }
        }
    }

    pub fn load<B: Backend>(&self, device: &B, layout: Layout) -> Result<Key<B>> {
        let Self { file, matrices, shortened, form } = self;
        let main = Lane::new(device, layout.main)?;
        let side = layout.side.map(|side| SideLanes::new(device, side, &main)).transpose()?;
        let (backend, room) = (&main.backend, &mut { layout.resident.sums });
        let (h, b, a, l, loaded) = thread::scope(|scope| {
            // These take the CPU seconds, which pass while H is read.
            let [a, b] = [Side::A, Side::B].map(|side| scope.spawn(move || self.used(side)));
            let loaded = scope.spawn(|| backend.load_matrices(shortened, self.baseline()));
            anyhow::Ok((
                QuotientQuery::load(&main, &file.h, layout.resident.h)?,
                WitnessQuery::load(backend, &file.b, joined(b), room)?,
                WitnessQuery::load(backend, &file.a, joined(a), room)?,
                WitnessQuery::load(backend, &file.l, self.used(Side::C), room)?,
                joined(loaded)?,
            ))
        })?;
        Ok(Key {
            header: file.header,
            layout,
            head: matrices.head(),
            variables: matrices.variables,
            wide_variables: self.baseline().map(|baseline| baseline.wide.count()),
            domain: matrices.domain(),
            matrices: loaded,
            stretches: lean::stretches(matrices, layout.main)?,
            is_derived: !matches!(form, Form::Public),
            shift: match form {
                Form::Shifted(shift) => Some(backend.load_mask(shift)?),
                Form::Public | Form::Derived(_) => None,
            },
            h,
            queries: WitnessQueries::new(a, b, l),
            side,
            main,
        })
    }
}
