//! A derived key of version 1, which has only H and L, and takes the rest from its public key.
//!
//! Its digest is of the verifying key and then the "shift". The shift follows the digest, as a set of
//! rows. Those rows have the baseline (1, 0), and the others (0, 0). Then come H, with a point for
//! each row, and L, with a point for each variable.

use std::{fs::File, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{OUTBYTES, State};
use blstrs::G1Projective as G1;

use super::{DIGEST_AT, HEADER_BYTES, TRUNCATED, read, tables::take_set};
use crate::{
    groth16::{KeyFile, key_file::Section},
    r1cs::{Bits, Matrices},
};

/// The public key with the file's H and L, and the shift.
pub fn open(path: &Path, public: KeyFile, matrices: &Matrices) -> Result<(KeyFile, Bits)> {
    let (file, rows) = (File::open(path)?, matrices.rows);
    let bytes = read(&file, DIGEST_AT, OUTBYTES + 8 * rows.div_ceil(64))?;
    let (stated, mut shift) = bytes.split_at(OUTBYTES);
    let digest = State::new().update(&public.verifying_key).update(shift).finalize();
    ensure!(digest == *stated, "it is damaged, or derived from another key");

    let offset = (HEADER_BYTES + shift.len()) as u64;
    let h = Section { path: path.into(), file: Arc::new(file), offset, count: rows };
    let l = Section { offset: h.end::<G1>(), count: matrices.variables, ..h.clone() };
    ensure!(l.end::<G1>() <= l.file.metadata()?.len(), TRUNCATED);
    Ok((KeyFile { h, l, ..public }, take_set(&mut shift, rows).context(TRUNCATED)?))
}
