//! The file of a derived key.
//!
//! It holds `MAGIC`; the format's version, as a big-endian 32-bit number; the BLAKE2b-512 digest of
//! the verifying key and then the shift; the shift, a bit for each row in little-endian 64-bit
//! words; H, a point for each row; and L, a point for each variable, the public ones too. Points are
//! encoded as in upstream's file.
//!
//! While it is being derived, it starts with `UNFINISHED` and the number of steps that are on the
//! disk, in the place of `MAGIC`, and it has scratch space after L.

use std::{
    fs::File,
    io::{Read, Write},
    os::unix::fs::FileExt,
    path::Path,
    sync::Arc,
};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{Hash, OUTBYTES};
use blstrs::G1Projective;

use super::{Plan, key_file::Section};
use crate::r1cs::Bits;

const MAGIC: &[u8] = b"proofd derived key\n";
/// Its number changes whenever the steps or their scratch space do.
const UNFINISHED: &[u8; MAGIC.len() - 1] = b"proofd deriving 1\n";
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

/// All that is between `MAGIC` and the points.
fn preamble(plan: &Plan, shift: &Bits) -> Vec<u8> {
    let bytes: Vec<u8> = shift.words().iter().flat_map(|word| word.to_le_bytes()).collect();
    [&VERSION.to_be_bytes()[..], digest(plan, &bytes).as_bytes(), &bytes].concat()
}

impl DerivedFile {
    /// Writes all that comes before the points.
    pub fn start(mut file: &File, path: &Path, plan: &Plan, shift: Bits) -> Result<Self> {
        file.write_all(&[MAGIC, &preamble(plan, &shift)].concat())?;
        Ok(Self::laid_out(file.try_clone()?, path, plan, shift))
    }

    /// Takes up a file that was being derived from this key, with the number of steps that it has.
    /// Any other file is started anew.
    pub fn resume(file: &File, path: &Path, plan: &Plan, shift: Bits) -> Result<(Self, u8)> {
        let header = |steps: u8, preamble: &[u8]| [UNFINISHED, &[steps][..], preamble].concat();
        let preamble = preamble(plan, &shift);
        let mut found = vec![0; MAGIC.len() + preamble.len()];
        let steps = match file.read_exact_at(&mut found, 0).map(|()| found[UNFINISHED.len()]) {
            Ok(steps) if found == header(steps, &preamble) => steps,
            _ => {
                file.set_len(0)?;
                file.write_all_at(&header(0, &preamble), 0)?;
                0
            }
        };
        Ok((Self::laid_out(file.try_clone()?, path, plan, shift), steps))
    }

    /// Notes that this many steps are done, once they are on the disk.
    pub fn note_steps(&self, steps: u8) -> Result<()> {
        let file = &self.h.file;
        file.sync_data()?;
        file.write_all_at(&[steps], UNFINISHED.len() as u64)?;
        Ok(file.sync_data()?)
    }

    /// Cuts off the scratch space, and makes the file a key.
    pub fn finish(&self) -> Result<()> {
        self.l.file.set_len(self.l.end::<G1Projective>())?;
        Ok(self.l.file.write_all_at(MAGIC, 0)?)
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
        ensure!(
            derived.l.end::<G1Projective>() <= derived.l.file.metadata()?.len(),
            "it is truncated"
        );
        Ok(derived)
    }

    fn laid_out(file: File, path: &Path, plan: &Plan, shift: Bits) -> Self {
        let (offset, count) = ((HEADER_BYTES + size_of_val(shift.words())) as u64, shift.len());
        let h = Section { path: path.into(), file: Arc::new(file), offset, count };
        let l = Section {
            offset: h.end::<G1Projective>(),
            count: plan.matrices.variables,
            ..h.clone()
        };
        Self { shift, h, l }
    }
}
