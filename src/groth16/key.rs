//! A proving key and its circuit's matrices, loaded on a back end.

use std::sync::Arc;

use anyhow::{Result, ensure};
use blstrs::{G1Projective, G2Projective};

use super::{
    Header, KeyFile,
    query::{Query, Room},
};
use crate::{
    backend::{Backend, piece_bytes},
    r1cs::{Bits, Mask, Matrices, Side},
};

/// A key file and the matrices that it was made for.
pub struct Plan {
    file: Arc<KeyFile>,
    matrices: Arc<Matrices>,
}

pub struct Key<B: Backend> {
    pub header: Header,
    pub variables: usize,
    pub(super) domain: usize,
    pub(super) matrices: B::Matrices,
    pub(super) h: Query<B, G1Projective>,
    pub(super) l: Query<B, G1Projective>,
    pub(super) a: Query<B, G1Projective>,
    pub(super) b: Query<B, G2Projective>,
}

impl Plan {
    pub fn new(file: KeyFile, matrices: Arc<Matrices>) -> Result<Self> {
        ensure!(
            file.inputs == matrices.inputs,
            "{} is for another circuit: it has {} public inputs, not {}",
            file.path.display(),
            file.inputs,
            matrices.inputs
        );
        Ok(Self { file: Arc::new(file), matrices })
    }

    /// The `size` of this circuit's demand.
    pub fn size(&self) -> usize {
        self.matrices.domain().max(self.matrices.variables.next_power_of_two())
    }

    /// What the loaded key takes even with no point resident.
    pub fn fixed_bytes(&self) -> u64 {
        self.matrices.bytes() + 4 * Mask::bytes(self.size())
    }

    pub fn point_bytes(&self) -> u64 {
        self.file.point_bytes()
    }

    /// Loads the key with at most `room` bytes of its points resident.
    pub fn load<B: Backend>(&self, backend: &B, room: u64) -> Result<Key<B>> {
        let mut room = Room { resident: room, piece: piece_bytes(self.size()) };
        let Self { file, matrices } = self;
        let Matrices { inputs, variables, .. } = **matrices;
        let domain = matrices.domain();
        let span = |range, len| Mask::from(Bits::span(range, len));
        // H comes first: every partition reads it, while a whole batch shares a pass over the rest.
        Ok(Key {
            header: file.header,
            variables,
            domain,
            matrices: backend.load_matrices(matrices)?,
            h: Query::load(backend, file, file.h, &span(0..domain - 1, domain - 1), &mut room)?,
            b: Query::load(backend, file, file.b, &matrices.used(Side::B), &mut room)?,
            a: Query::load(backend, file, file.a, &matrices.used(Side::A), &mut room)?,
            l: Query::load(backend, file, file.l, &span(inputs..variables, variables), &mut room)?,
        })
    }
}
