//! The file of a derived key.
//!
//! It holds `MAGIC`; the format's version, as a big-endian 32-bit number; the BLAKE2b-512 digest of
//! the verifying key and then the shift; the shift, a bit for each row in little-endian 64-bit
//! words; H, a point for each row; and L, a point for each variable, the public ones too. Points are
//! encoded as in upstream's file.

use std::{
    fs::File,
    io::{Read, Write},
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{Hash, OUTBYTES};
use blstrs::G1Projective;

use super::{Plan, key_file::Section};
use crate::{backend::Curve, r1cs::Bits};

const MAGIC: &[u8] = b"proofd derived key\n";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = MAGIC.len() + 4 + OUTBYTES;

pub struct DerivedFile {
    pub shift: Bits,
    pub h: Section,
    pub l: Section,
}

fn digest(plan: &Plan, shift: &[u8]) -> Hash {
    blake2b_simd::State::new().update(&plan.file.verifying_key).update(shift).finalize()
}

impl DerivedFile {
    /// Writes all that comes before the points.
    pub fn start(mut file: &File, path: &Path, plan: &Plan, shift: Bits) -> Result<Self> {
        let bytes: Vec<u8> = shift.words().iter().flat_map(|word| word.to_le_bytes()).collect();
        let digest = digest(plan, &bytes);
        file.write_all(&[MAGIC, &VERSION.to_be_bytes(), digest.as_bytes(), &bytes].concat())?;
        Ok(Self::laid_out(file.try_clone()?, path, plan, shift))
    }

    /// Reads all but the points, which are checked as they load.
    pub fn open(path: &Path, plan: &Plan) -> Result<Self> {
        let (mut file, rows) = (File::open(path)?, plan.matrices.rows);
        let mut header = [0; HEADER_BYTES];
        file.read_exact(&mut header).context("it is truncated")?;
        let rest = header.strip_prefix(MAGIC).context("it is not a derived key")?;
        let (&version, stated) = rest.split_first_chunk().expect("the header has a version");
        let version = u32::from_be_bytes(version);
        ensure!(version == VERSION, "its format, {version}, is not this release's, {VERSION}");

        let mut bytes = vec![0; 8 * rows.div_ceil(64)];
        file.read_exact(&mut bytes).context("it is truncated")?;
        ensure!(digest(plan, &bytes) == *stated, "it is damaged, or derived from another key");
        let mut shift = Bits::default();
        for &word in bytes.as_chunks().0 {
            shift.push(u64::from_le_bytes(word), (rows - shift.len()).min(64) as u32);
        }
        let derived = Self::laid_out(file, path, plan, shift);
        let Section { file, offset, count, .. } = &derived.l;
        let end = offset + (count * G1Projective::BYTES) as u64;
        ensure!(end <= file.metadata()?.len(), "it is truncated");
        Ok(derived)
    }

    fn laid_out(file: File, path: &Path, plan: &Plan, shift: Bits) -> Self {
        let (offset, count) = ((HEADER_BYTES + size_of_val(shift.words())) as u64, shift.len());
        let h = Section { path: path.into(), file: Arc::new(file), offset, count };
        let offset = offset + (count * G1Projective::BYTES) as u64;
        Self { shift, l: Section { offset, count: plan.matrices.variables, ..h.clone() }, h }
    }
}
