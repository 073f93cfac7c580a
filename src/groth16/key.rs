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
    derived_file::DerivedFile,
    lane::Lane,
    layout::{Layout, Need, PointBytes},
    lean,
    query::{QuotientQuery, WitnessQuery},
    sums::{SideLanes, WitnessQueries},
};
use crate::{
    backend::{Backend, NoRoom, is_out_of_memory},
    r1cs::{Bits, Mask, Matrices, Side, Stretch},
};

/// A key file and the matrices that it was made for.
pub struct Plan {
    pub(super) file: KeyFile,
    pub(super) matrices: Arc<Matrices>,
    /// With a derived key, `file` has that key's H and L.
    shift: Option<Mask>,
}

/// It has lanes of its own, so it proves beside any other key of its device.
pub struct Key<B: Backend> {
    pub header: Header,
    pub layout: Layout,
    pub(super) head: usize,
    pub(super) variables: usize,
    pub(super) domain: usize,
    pub(super) matrices: B::Matrices,
    /// The rows, in runs whose variables the main lane holds at once.
    pub(super) stretches: Vec<Stretch>,
    /// Only a derived key has one.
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

impl Plan {
    pub fn new(file: KeyFile, matrices: Arc<Matrices>) -> Result<Self> {
        let counts = [
            ("public inputs", file.inputs, matrices.inputs),
            ("points in query H", file.h.count, matrices.domain() - 1),
            ("points in query L", file.l.count, matrices.variables - matrices.inputs),
        ];
        for (what, found, expected) in counts {
            ensure!(
                found == expected,
                "{} is for another circuit: it has {found} {what}, not {expected}",
                file.h.path.display()
            );
        }
        Ok(Self { file, matrices, shift: None })
    }

    /// Takes H and L from a file that [`Plan::derive`] wrote.
    pub fn with_derived(self, path: &Path) -> Result<Self> {
        let DerivedFile { shift, h, l } = DerivedFile::open(path, &self)
            .with_context(|| format!("the derived key {} is unusable", path.display()))?;
        Ok(Self { file: KeyFile { h, l, ..self.file }, shift: Some(shift.into()), ..self })
    }

    pub fn point_bytes(&self) -> PointBytes {
        self.file.point_bytes()
    }

    /// How to prove in `room` bytes, and how many of them that takes.
    pub fn lay_out(&self, need: Need, room: u64) -> Result<(Layout, u64)> {
        let size = self.matrices.domain().max(self.matrices.variables.next_power_of_two());
        let need = Need { size, matrix_bytes: self.matrices.bytes(), ..need };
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
        let Self { file, matrices, shift } = self;
        let variables = matrices.variables;
        let main = Lane::new(device, layout.main)?;
        let side = layout.side.map(|side| SideLanes::new(device, side, &main)).transpose()?;
        let (backend, room) = (&main.backend, &mut { layout.resident.sums });
        let (h, b, a, l, loaded) = thread::scope(|scope| {
            // These take the CPU seconds, which pass while H is read.
            let [a, b] = [Side::A, Side::B].map(|side| scope.spawn(move || matrices.used(side)));
            let loaded = scope.spawn(|| backend.load_matrices(matrices));
            let private = Bits::span(variables - file.l.count..variables, variables);
            anyhow::Ok((
                QuotientQuery::load(&main, &file.h, layout.resident.h)?,
                WitnessQuery::load(backend, &file.b, joined(b), room)?,
                WitnessQuery::load(backend, &file.a, joined(a), room)?,
                WitnessQuery::load(backend, &file.l, private.into(), room)?,
                joined(loaded)?,
            ))
        })?;
        Ok(Key {
            header: file.header,
            layout,
            head: matrices.head(),
            variables,
            domain: matrices.domain(),
            matrices: loaded,
            stretches: lean::stretches(matrices, layout.main)?,
            shift: shift.as_ref().map(|shift| backend.load_mask(shift)).transpose()?,
            h,
            queries: WitnessQueries::new(a, b, l),
            side,
            main,
        })
    }
}
