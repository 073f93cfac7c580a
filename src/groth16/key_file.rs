//! Upstream's `.params` file: the verifying key, then the queries H, L, A, B in G1 and B in G2,
//! each a big-endian 32-bit count and that many uncompressed points. A key from a ceremony may go on
//! with the ceremony's transcript, which provers ignore.

use std::{fs::File, ops::Range, os::unix::fs::FileExt, path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};
use blstrs::{G1Projective, G2Projective};
use group::prime::PrimeCurveAffine;

use super::{Header, layout::PointBytes};
use crate::{
    backend::{Curve, PointSource},
    r1cs::Mask,
};

const G1: usize = G1Projective::BYTES;
const G2: usize = G2Projective::BYTES;

/// Where the verifying key keeps alpha and beta in G1, beta and gamma in G2, and delta in each.
const BETA_G2: usize = 2 * G1;
const DELTA_G2: usize = 3 * G1 + 2 * G2;
const FIXED_BYTES: usize = DELTA_G2 + G2;

const DAMAGED: &str = "its verifying key is damaged";

/// A list of points in a file.
#[derive(Clone)]
pub struct Section {
    pub path: Arc<Path>,
    pub file: Arc<File>,
    pub offset: u64,
    pub count: usize,
}

impl Section {
    pub fn end<C: Curve>(&self) -> u64 {
        self.offset + (self.count * C::BYTES) as u64
    }

    /// Fails unless it has a point for each of these variables.
    pub fn check_count(&self, variables: &Mask) -> Result<()> {
        let (path, found, expected) = (self.path.display(), self.count, variables.count());
        ensure!(
            found == expected,
            "{path} is for another circuit: a query has {found} points, not {expected}"
        );
        Ok(())
    }

    pub fn points<C: Curve>(&self, range: Range<usize>) -> PointSource<'_> {
        PointSource::new(&self.file, self.offset + (range.start * C::BYTES) as u64, range.len())
    }
}

/// A key file that holds all of its sections. Opening it reads only the verifying key.
#[derive(Clone)]
pub struct KeyFile {
    /// As a `.vk` file holds it.
    pub verifying_key: Vec<u8>,
    pub header: Header,
    pub inputs: usize,
    pub h: Section,
    pub l: Section,
    pub a: Section,
    pub b: Section,
}

impl KeyFile {
    pub fn open(path: &Path) -> Result<Self> {
        let file = Arc::new(File::open(path)?);
        let size = file.metadata()?.len();
        let mut end = FIXED_BYTES as u64;
        let mut section = |name: &str, point_bytes: usize| -> Result<Section> {
            let truncated = || format!("it is truncated: its {size} bytes end in {name}");
            let (offset, mut count) = (end + 4, [0; 4]);
            ensure!(offset <= size, truncated());
            file.read_exact_at(&mut count, end)?;
            let count = u32::from_be_bytes(count) as usize;
            end = offset + (count * point_bytes) as u64;
            ensure!(end <= size, truncated());
            Ok(Section { path: path.into(), file: file.clone(), offset, count })
        };
        let inputs = section("the verifying key", G1)?;
        let (h, l, a) = (section("query H", G1)?, section("query L", G1)?, section("query A", G1)?);
        section("query B in G1", G1)?;
        let b = section("query B in G2", G2)?;

        let mut verifying_key = vec![0; inputs.offset as usize + inputs.count * G1];
        file.read_exact_at(&mut verifying_key, 0)?;
        Self::new(verifying_key, [h, l, a, b])
    }

    pub(super) fn new(verifying_key: Vec<u8>, [h, l, a, b]: [Section; 4]) -> Result<Self> {
        let input_bytes = verifying_key.len().checked_sub(FIXED_BYTES + 4).context(DAMAGED)?;
        let header = Header {
            alpha: fixed_point(&verifying_key, 0)?,
            beta: fixed_point(&verifying_key, BETA_G2)?,
            delta: fixed_point(&verifying_key, DELTA_G2)?,
        };
        Ok(Self { verifying_key, header, inputs: input_bytes / G1, h, l, a, b })
    }

    /// The size of the points that proving reads.
    pub fn point_bytes(&self) -> PointBytes {
        let sums = (self.l.count + self.a.count) * G1 + self.b.count * G2;
        PointBytes { h: (self.h.count * G1) as u64, sums: sums as u64 }
    }
}

/// At infinity, delta would leave a proof unblinded.
fn fixed_point<C: Curve>(verifying_key: &[u8], offset: usize) -> Result<C> {
    let point = C::decode(&verifying_key[offset..offset + C::BYTES]);
    let point = point.filter(|point| !bool::from(point.is_identity()));
    Ok(point.context(DAMAGED)?.to_curve())
}
