//! The file of a derived key. It holds all that a prover reads of a key, in this order:
//!
//! - `MAGIC`, and the format's version as a big-endian 32-bit number;
//! - the BLAKE2b-512 digest of all that follows, up to the points;
//! - the fields of [`Counts`], as such numbers too;
//! - the verifying key, as in a `.vk` file;
//! - the [`Tables`];
//! - H, with a point for each row, and then L, A and B in G2, encoded as in upstream's file.
//!
//! While it is being derived, it starts with `UNFINISHED` and the number of steps that are on the
//! disk, in the place of `MAGIC`, and all that follows H is scratch space.

mod tables;
pub mod version_1;

use std::{fs::File, io::Write, os::unix::fs::FileExt, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use blake2b_simd::{OUTBYTES, blake2b};
use blstrs::{G1Projective as G1, G2Projective as G2};

pub use self::tables::Tables;
use super::{KeyFile, Plan, key_file::Section};

const MAGIC: &[u8] = b"proofd derived key\n";
/// Its number changes whenever the steps or their scratch space do.
const UNFINISHED: &[u8; MAGIC.len() - 1] = b"proofd deriving 2\n";
const VERSION: u32 = 2;
const DIGEST_AT: usize = MAGIC.len() + 4;
const HEADER_BYTES: usize = DIGEST_AT + OUTBYTES;
const TRUNCATED: &str = "it is truncated";

/// The sizes of a file's parts.
#[derive(Clone, Copy)]
struct Counts {
    verifying_key_bytes: usize,
    table_bytes: usize,
    variables: usize,
    /// Of H, L, A and B.
    points: [usize; 4],
}

impl Counts {
    const BYTES: usize = 4 * 7;

    fn encode(self) -> Vec<u8> {
        let sizes = [self.verifying_key_bytes, self.table_bytes, self.variables];
        sizes
            .into_iter()
            .chain(self.points)
            .flat_map(|count| (count as u32).to_be_bytes())
            .collect()
    }

    fn decode(bytes: &[u8; Self::BYTES]) -> Self {
        let count = |index: usize| u32::from_be_bytes(bytes.as_chunks().0[index]) as usize;
        let [verifying_key_bytes, table_bytes, variables, points @ ..]: [usize; 7] =
            std::array::from_fn(count);
        Self { verifying_key_bytes, table_bytes, variables, points }
    }

    /// Of the counts, the verifying key and the tables.
    fn digested_bytes(self) -> usize {
        Self::BYTES + self.verifying_key_bytes + self.table_bytes
    }

    fn sections(self, file: File, path: &Path) -> [Section; 4] {
        let (file, mut offset) = (Arc::new(file), (HEADER_BYTES + self.digested_bytes()) as u64);
        self.points.map(|count| {
            let section = Section { path: path.into(), file: file.clone(), offset, count };
            offset = section.end::<G1>();
            section
        })
    }
}

fn read(file: &File, offset: usize, len: usize) -> Result<Vec<u8>> {
    ensure!((offset + len) as u64 <= file.metadata()?.len(), TRUNCATED);
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset as u64)?;
    Ok(bytes)
}

/// A derived key in this release's format, whose file is long enough for all of its parts.
pub struct DerivedFile {
    pub key: KeyFile,
    counts: Counts,
}

/// The counts of a key's derived key, and all that its file has between `MAGIC` and the points.
fn preamble(plan: &Plan, tables: &Tables) -> (Counts, Vec<u8>) {
    let (verifying_key, encoded) = (&plan.file.verifying_key, tables.encode());
    let counts = Counts {
        verifying_key_bytes: verifying_key.len(),
        table_bytes: encoded.len(),
        variables: plan.matrices.variables,
        points: [plan.matrices.rows, tables.l.count(), tables.a.count(), tables.b.count()],
    };
    let digested = [&counts.encode()[..], verifying_key, &encoded].concat();
    (counts, [&VERSION.to_be_bytes()[..], blake2b(&digested).as_bytes(), &digested].concat())
}

impl DerivedFile {
    /// Writes all that comes before the points.
    pub(super) fn start(mut file: &File, plan: &Plan, tables: &Tables) -> Result<()> {
        Ok(file.write_all(&[MAGIC, &preamble(plan, tables).1].concat())?)
    }

    /// Takes up a file that was being derived from this key, with the number of steps that it has.
    /// Any other file is started anew.
    pub(super) fn resume(
        file: &File,
        path: &Path,
        plan: &Plan,
        tables: &Tables,
    ) -> Result<(Self, u8)> {
        let (counts, preamble) = preamble(plan, tables);
        let header = |steps: u8| [UNFINISHED, &[steps][..], &preamble].concat();
        let steps = match read(file, 0, MAGIC.len() + preamble.len()) {
            Ok(found) if found == header(found[UNFINISHED.len()]) => found[UNFINISHED.len()],
            _ => {
                file.set_len(0)?;
                file.write_all_at(&header(0), 0)?;
                0
            }
        };
        let [h, l, a, b] = counts.sections(file.try_clone()?, path);
        Ok((Self { key: KeyFile { h, l, a, b, ..plan.file.clone() }, counts }, steps))
    }

    fn file(&self) -> &File {
        &self.key.h.file
    }

    /// Notes that this many steps are done, once they are on the disk.
    pub(super) fn note_steps(&self, steps: u8) -> Result<()> {
        self.file().sync_data()?;
        self.file().write_all_at(&[steps], UNFINISHED.len() as u64)?;
        Ok(self.file().sync_data()?)
    }

    /// Cuts off the scratch space, and makes the file a key.
    pub(super) fn finish(&self) -> Result<()> {
        self.file().set_len(self.key.b.end::<G2>())?;
        Ok(self.file().write_all_at(MAGIC, 0)?)
    }

    /// Reads only the verifying key. `None` is a file of [version 1](version_1), which has none.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        let file = File::open(path)?;
        let header = read(&file, 0, HEADER_BYTES)?;
        let rest = header.strip_prefix(MAGIC).context("it is not a derived key")?;
        let version = u32::from_be_bytes(*rest.first_chunk().expect("the header has a version"));
        if version == 1 {
            return Ok(None);
        }
        ensure!(version == VERSION, "its format, {version}, is not this release's, {VERSION}");

        let counts = read(&file, HEADER_BYTES, Counts::BYTES)?;
        let counts = Counts::decode(counts.first_chunk().expect("that many were read"));
        let verifying_key = read(&file, HEADER_BYTES + Counts::BYTES, counts.verifying_key_bytes)?;
        let (size, sections) = (file.metadata()?.len(), counts.sections(file, path));
        ensure!(sections[3].end::<G2>() <= size, TRUNCATED);
        Ok(Some(Self { key: KeyFile::new(verifying_key, sections)?, counts }))
    }

    /// Reads and checks all but the points, which are checked as they load.
    pub(super) fn tables(&self) -> Result<Tables> {
        let bytes = read(self.file(), DIGEST_AT, OUTBYTES + self.counts.digested_bytes())?;
        let (stated, digested) = bytes.split_at(OUTBYTES);
        ensure!(blake2b(digested) == *stated, "it is damaged");
        let encoded = &digested[digested.len() - self.counts.table_bytes..];
        Tables::decode(encoded, self.counts.variables).context("its tables are damaged")
    }
}
