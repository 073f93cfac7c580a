//! Upstream's verifier: how a service gives it its keys, and how its verdict is read.
//!
//! The verifier reads a key from a folder at its first use, and keeps the key until the process ends.
//! It takes an exclusive `flock` on the file, which NFS refuses, and a disk may hang. So a service
//! holds the keys in memory, and shows them to the verifier as links in a private folder, which exists
//! only while a call needs it.

use std::{
    collections::HashMap,
    ffi::{OsStr, OsString},
    fs::{self, DirBuilder, File},
    io::{self, Write},
    os::{
        fd::AsRawFd,
        unix::fs::{DirBuilderExt, symlink},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bellperson::groth16::Proof;
use blstrs::Bls12;
use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use storage_proofs_core::parameter_cache::parameter_cache_dir;
use uuid::Uuid;

use crate::filecoin::Statement;

pub const REJECTED: &str =
    "upstream's verifier rejected the proof: check the key, and the GPU's memory";

/// A new name for the folder that upstream's verifier is to read in a service.
pub fn private_folder() -> PathBuf {
    Path::new("/dev/shm").join(format!("proofd-verifier-{}", Uuid::new_v4().simple()))
}

#[derive(Default)]
struct Shown {
    files: HashMap<OsString, File>,
    /// How many calls need the folder now.
    readers: usize,
}

/// The keys that the verifier may read, by their files' names.
#[derive(Default)]
pub struct VerifierFiles(Mutex<Shown>);

/// A guard that keeps the verifier's private folder in place until it is dropped.
pub struct Showing<'a>(&'a VerifierFiles);

impl Drop for Showing<'_> {
    fn drop(&mut self) {
        let shown = &mut *self.0.0.lock();
        shown.readers -= 1;
        if shown.readers == 0 {
            let _ = fs::remove_dir_all(parameter_cache_dir());
        }
    }
}

impl VerifierFiles {
    pub fn has(&self, name: &OsStr) -> bool {
        self.0.lock().files.contains_key(name)
    }

    /// Holds a key's bytes under a file name. A name keeps the first bytes given for it, as the
    /// verifier does.
    pub fn add(&self, name: &OsStr, bytes: &[u8]) -> Result<()> {
        if !self.has(name) {
            let mut file = File::from(memfd_create("verifier", MemfdFlags::CLOEXEC)?);
            file.write_all(bytes)?;
            self.0.lock().files.entry(name.into()).or_insert(file);
        }
        Ok(())
    }

    /// Links the keys into the verifier's folder, until the guard is dropped. Only for a process where
    /// upstream reads a [`private_folder`].
    pub fn show(&self) -> Result<Showing<'_>> {
        let dir = parameter_cache_dir();
        let unusable = || format!("cannot give upstream's verifier its keys in {}", dir.display());
        let mut shown = self.0.lock();
        if shown.readers == 0 {
            // This fails for a folder that another user has put there.
            DirBuilder::new().mode(0o700).create(&dir).with_context(unusable)?;
        }
        shown.readers += 1;
        let linked = shown.files.iter().try_for_each(|(name, file)| {
            match symlink(format!("/proc/self/fd/{}", file.as_raw_fd()), dir.join(name)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                linked => linked,
            }
        });
        drop(shown);
        let showing = Showing(self);
        linked.map(|()| showing).with_context(unusable)
    }
}

/// Makes the statement's proof from its partitions' proofs, and returns it unless upstream's verifier rejects
/// it. An error means that the verifier cannot run, which says nothing of the proof. The call blocks.
pub fn verdict(statement: &dyn Statement, proofs: &[u8]) -> Result<Option<Vec<u8>>> {
    let verify = || -> Result<_> {
        let proof = statement.finish(proofs.into())?;
        Ok(statement.verify(&proof)?.then_some(proof))
    };
    // Upstream also gives an error for a point that is not in its group.
    verify().or_else(|error| match Proof::<Bls12>::read_many(proofs, statement.partitions()) {
        Ok(_) => Err(error.context("upstream's verifier cannot run")),
        Err(_) => Ok(None),
    })
}
