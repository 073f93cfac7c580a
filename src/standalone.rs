//! The library's API: proofs in the caller's own process, with no service, queue or worker.

use std::{fmt, path::Path};

use anyhow::anyhow;
use rand::rngs::OsRng;

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Allotment, Card, Cuda, Gpu, Search};
use crate::{
    backend::{Backend, cpu::Cpu},
    filecoin::{Invalid, Request, Statement},
    groth16::{Ahead, Blinding, Key, LaneInput, Need, Unreadable},
    health::Dependency,
    keys::{KeyFolder, KeyId, KeyStates, REJECTED, verdict},
};

/// Which keys a [`Prover`] accepts.
///
/// They are in the folder that `FIL_PROOFS_PARAMETER_CACHE` names, or else in
/// `/var/tmp/filecoin-proof-parameters`. Upstream's verifier finds them that way, so a process has
/// only one such folder.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Keys {
    /// Only the network's keys, which `proofd params fetch` downloads.
    Network,
    /// Any keys, and missing ones are generated. The network accepts no proof made with generated keys.
    Development,
}

/// What a [`Prover`] computes on. It streams from the disk what it cannot hold of a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Device {
    /// The CPU, on all its cores.
    Cpu {
        /// The bytes that keys and vectors may take. Witnesses do not count against it.
        memory_limit: u64,
    },
    /// An NVIDIA GPU. It needs the `cuda` feature.
    Gpu {
        /// The GPU's place in the driver's order, which `CUDA_VISIBLE_DEVICES` and `CUDA_DEVICE_ORDER` set.
        number: u32,
        /// The most bytes of the GPU's memory to use, or `None` for all that are free.
        memory_limit: Option<u64>,
    },
}

/// What an [`Error`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request is malformed, or its vanilla proof is invalid.
    Request,
    /// A key is missing, damaged or not the network's.
    Key,
    /// The device cannot be opened, is too small, or has failed. After a CUDA error, only a new
    /// process can use the GPU again.
    Device,
    /// Upstream's verifier rejected the proof, which points to the key or the device's memory.
    Rejected,
}

/// Why there is no proof. Its text names the field, sector, file or device at fault.
#[derive(Debug, thiserror::Error)]
#[error("{detail}")]
pub struct Error {
    kind: ErrorKind,
    detail: String,
}

impl Error {
    /// What the error is about.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

impl ErrorKind {
    fn error(self, cause: impl fmt::Display) -> Error {
        Error { kind: self, detail: format!("{cause:#}") }
    }
}

fn bad_request(invalid: Invalid) -> Error {
    ErrorKind::Request.error(invalid)
}

fn bad_key(cause: anyhow::Error) -> Error {
    ErrorKind::Key.error(cause)
}

fn bad_device(cause: impl fmt::Display) -> Error {
    ErrorKind::Device.error(cause)
}

/// An open device, which keeps the key of its last proof loaded.
///
/// It makes one proof at a time, and computes witnesses and proofs in turn. The service overlaps
/// them, and retries what fails.
pub struct Prover {
    keys: KeyStates,
    engine: Box<dyn Engine>,
}

impl Prover {
    /// Opens the device, and times a GPU for about a second to choose its kernels. Keys are read when
    /// a request needs them.
    pub fn open(keys: Keys, device: Device) -> Result<Self, Error> {
        let engine = match device {
            Device::Cpu { memory_limit } => Cpu::new(memory_limit).map(engine),
            #[cfg(feature = "cuda")]
            Device::Gpu { number, memory_limit } => Gpu::all().and_then(|gpus| {
                let gpu = gpus.iter().find(|gpu| gpu.ordinal == number);
                gpu.ok_or_else(|| anyhow!("there is no GPU {number}"))?.check(false)?;
                let allotment =
                    Allotment { limit: memory_limit.unwrap_or(u64::MAX), ..Allotment::ALL };
                let gpu = Cuda::new(Card::open(number, number, allotment, false)?)?;
                gpu.choose_methods(Search { data_dir: None, may_time: true, remembers: false })?;
                Ok(engine(gpu))
            }),
            #[cfg(not(feature = "cuda"))]
            Device::Gpu { .. } => Err(anyhow!("proofd was built without its `cuda` feature")),
        };
        let keys = KeyStates::new(KeyFolder::new(keys == Keys::Development));
        Ok(Self { keys, engine: engine.map_err(bad_device)? })
    }

    /// Keeps circuits' matrices in `dir`, since recording them takes up to a minute.
    pub fn with_cache(self, dir: &Path) -> Self {
        Self { keys: KeyStates::new(self.keys.folder.caching_in(dir)), ..self }
    }

    /// Proves a request, which is the JSON body of `POST /proofs`, with its derived key if the folder
    /// has a sound one. Returns the bytes that upstream's matching call would, once its verifier accepts them.
    pub fn prove(&mut self, request: &[u8]) -> Result<Vec<u8>, Error> {
        let request = Request::parse(request).map_err(bad_request)?;
        self.engine.prove(&self.keys, &*request.statement)
    }
}

impl fmt::Debug for Prover {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.debug_struct("Prover").field("keys", &self.keys.folder.dir).finish_non_exhaustive()
    }
}

/// A [`Loader`], whatever its back end's type.
pub(crate) trait Engine: Send {
    fn prove(&mut self, keys: &KeyStates, statement: &dyn Statement) -> Result<Vec<u8>, Error>;
}

pub(crate) fn engine<B: Backend>(backend: B) -> Box<dyn Engine> {
    Box::new(Loader { loaded: None, backend, witnesses_made: 0 })
}

/// A back end, and the one key that it holds.
struct Loader<B: Backend> {
    loaded: Option<(KeyId, Key<B>)>,
    backend: B,
    /// Numbers the witnesses, since a loaded key tells those that it has seen apart by their numbers.
    witnesses_made: u64,
}

impl<B: Backend> Loader<B> {
    /// Blames a key for an error in reading it, and the device for any other.
    fn blame(error: anyhow::Error) -> Error {
        match error.is::<Unreadable>() && !B::is_fault(&error) {
            true => bad_key(error),
            false => bad_device(error),
        }
    }

    fn load(&mut self, keys: &KeyFolder, id: KeyId, need: Need) -> Result<&Key<B>, Error> {
        let key = match self.loaded.take().filter(|(loaded, _)| *loaded == id) {
            Some((_, key)) => key,
            None => {
                keys.generate(id.circuit, &self.backend).map_err(bad_key)?;
                let plan = keys.plan(id).map_err(bad_key)?;
                keys.write_verifying_key(id).map_err(bad_key)?;
                let capacity = self.backend.memory().capacity;
                plan.lay_out(need, capacity).map_err(|error| {
                    let (circuit, device) = (id.circuit, self.backend.describe());
                    bad_device(format_args!("a {circuit} does not fit {device}: {error}"))
                })?;
                plan.load_within(&self.backend, need, capacity, 0).map_err(Self::blame)?.0
            }
        };
        Ok(&self.loaded.insert((id, key)).1)
    }

    fn prove_with(
        &mut self,
        keys: &KeyFolder,
        id: KeyId,
        statement: &dyn Statement,
    ) -> Result<Vec<u8>, Error> {
        let need = statement.need().map_err(bad_request)?;
        let (partitions, mut proofs) = (statement.partitions(), Vec::new());
        for first in (0..partitions).step_by(need.batch) {
            let batch = first..partitions.min(first + need.batch);
            // The first batch also checks the others, so that a bad request costs no proving.
            let checked = if first == 0 { 0..partitions } else { batch.clone() };
            let witnesses = statement.witnesses(checked, batch).map_err(bad_request)?;
            let witnesses: Vec<_> =
                (self.witnesses_made..).zip(witnesses.map_err(bad_device)?).collect();
            self.witnesses_made += witnesses.len() as u64;

            let key = self.load(keys, id, need)?;
            let task = LaneInput {
                own: &witnesses,
                ahead: &Ahead::default(),
                urgency: 0,
                progress: &|| (),
            };
            let (sums, _) = key.sums(&task).map_err(Self::blame)?;
            for (index, sums) in sums.iter().enumerate() {
                let (own, later) = witnesses[index..].split_at(1);
                let ahead = &Ahead::first_of(later);
                let quotient =
                    key.quotient(&LaneInput { own, ahead, ..task }).map_err(Self::blame)?;
                let proof = key.header.assemble(sums, quotient.0, Blinding::random(OsRng));
                proof.write(&mut proofs).map_err(bad_device)?;
            }
        }
        let proof = verdict(statement, &proofs).map_err(bad_key)?;
        proof.ok_or_else(|| ErrorKind::Rejected.error(REJECTED))
    }
}

impl<B: Backend> Engine for Loader<B> {
    fn prove(&mut self, keys: &KeyStates, statement: &dyn Statement) -> Result<Vec<u8>, Error> {
        let (circuit, folder) = (statement.circuit(), &keys.folder);
        keys.look(circuit, &folder.params_path(circuit).map_err(bad_key)?);
        if let Some(fault) = keys.file_fault(circuit) {
            return Err(bad_key(fault.into()));
        }
        if statement.aggregates() {
            folder.generate_srs().and_then(|()| folder.read_srs()).map_err(bad_key)?;
        }
        let mut last: Option<Error> = None;
        for id in keys.choices(circuit) {
            match self.prove_with(folder, id, statement) {
                Ok(proof) => {
                    keys.note_proof(
                        circuit,
                        last.map(|error| Dependency::Key.fault(error)).as_ref(),
                    );
                    return Ok(proof);
                }
                Err(error @ Error { kind: ErrorKind::Key | ErrorKind::Rejected, .. }) => {
                    // The key is dropped, since its loaded copy may be what is wrong.
                    (self.loaded, last) = (None, Some(error));
                }
                Err(error) => return Err(error),
            }
        }
        Err(match last.expect("a circuit has a key to choose") {
            Error { kind: kind @ ErrorKind::Rejected, .. } => kind.error(keys.rejection(circuit)),
            error => bad_key(keys.with_remedy(circuit, Dependency::Key.fault(error)).into()),
        })
    }
}
