//! A proving key and its circuit's matrices, loaded on a back end.

use std::{
    path::Path,
    sync::Arc,
    thread::{self, ScopedJoinHandle},
};

use anyhow::{Context, Result, ensure};
use blstrs::{G1Projective, G2Projective};

use super::{
    Header, KeyFile,
    derived_file::DerivedFile,
    query::{Query, Room},
};
use crate::{
    backend::{Backend, piece_bytes},
    r1cs::{Bits, Mask, Matrices, Side},
};

/// A key file and the matrices that it was made for.
pub struct Plan {
    pub(super) file: KeyFile,
    pub(super) matrices: Arc<Matrices>,
    /// With a derived key, `file` has that key's H and L.
    shift: Option<Mask>,
}

pub struct Key<B: Backend> {
    pub header: Header,
    pub variables: usize,
    pub(super) domain: usize,
    pub(super) matrices: B::Matrices,
    /// Only a derived key has one.
    pub(super) shift: Option<B::Mask>,
    pub(super) h: Query<B, G1Projective>,
    pub(super) l: Query<B, G1Projective>,
    pub(super) a: Query<B, G1Projective>,
    pub(super) b: Query<B, G2Projective>,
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

    /// The `size` of this circuit's demand.
    pub fn size(&self) -> usize {
        self.matrices.domain().max(self.matrices.variables.next_power_of_two())
    }

    /// What the loaded key takes even with no point resident.
    pub fn fixed_bytes(&self) -> u64 {
        self.matrices.bytes() + 5 * Mask::bytes(self.size())
    }

    /// The size of the points that proving reads.
    pub fn point_bytes(&self) -> u64 {
        self.file.point_bytes()
    }

    /// Loads the key with at most `room` bytes of its points resident.
    pub fn load<B: Backend>(&self, backend: &B, room: u64) -> Result<Key<B>> {
        let mut room = Room { resident: room, piece: piece_bytes(self.size()) };
        let Self { file, matrices, shift } = self;
        let variables = matrices.variables;
        let last = |count: usize, len: usize| Mask::from(Bits::span(len - count..len, len));
        thread::scope(|scope| {
            // These take the CPU seconds, which pass while H is read.
            let [a, b] = [Side::A, Side::B].map(|side| scope.spawn(move || matrices.used(side)));
            let loaded = scope.spawn(|| backend.load_matrices(matrices));
            // H comes first: every partition reads it, while a batch shares a pass over the rest.
            Ok(Key {
                header: file.header,
                variables,
                domain: matrices.domain(),
                shift: shift.as_ref().map(|shift| backend.load_mask(shift)).transpose()?,
                h: Query::load(backend, &file.h, &last(file.h.count, file.h.count), &mut room)?,
                b: Query::load(backend, &file.b, &joined(b), &mut room)?,
                a: Query::load(backend, &file.a, &joined(a), &mut room)?,
                l: Query::load(backend, &file.l, &last(file.l.count, variables), &mut room)?,
                matrices: joined(loaded)?,
            })
        })
    }
}
