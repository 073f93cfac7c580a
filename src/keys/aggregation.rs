//! The file of the inner-product key, which aggregates a non-interactive PoRep: four lists of
//! compressed points, each after its big-endian 32-bit count.

use std::{fs::File, os::unix::fs::FileExt};

use anyhow::{Context, Result, ensure};
use filecoin_proofs::{SECTOR_SIZE_64_GIB, get_porep_non_interactive_partitions};

const POINT_BYTES: [usize; 4] = [48, 48, 96, 96];
/// Upstream reads at most this many points of each list.
const MOST_READ: usize = (2 << 14) + 1;

/// The most proofs that one non-interactive PoRep aggregates.
pub(super) fn most_aggregated() -> usize {
    usize::from(get_porep_non_interactive_partitions(SECTOR_SIZE_64_GIB)).next_power_of_two()
}

/// Each list's offset and count. Upstream panics on a short file, on a list that is too short for a
/// PoRep, and on lists that differ as far as it reads them.
pub(super) fn lists(file: &File) -> Result<[(u64, usize); 4]> {
    let (mut end, mut count, mut lists) = (0, [0; 4], [(0, 0); 4]);
    for (list, point_bytes) in lists.iter_mut().zip(POINT_BYTES) {
        file.read_exact_at(&mut count, end).context("it is truncated")?;
        *list = (end + 4, u32::from_be_bytes(count) as usize);
        end = list.0 + (list.1 * point_bytes) as u64;
    }
    ensure!(end <= file.metadata()?.len(), "it is truncated");
    let counts = lists.map(|(_, count)| count);
    let (least, read) = (2 * most_aggregated(), counts[0].min(MOST_READ));
    ensure!(
        read >= least && counts.iter().all(|&count| count.min(MOST_READ) == read),
        "its lists have {counts:?} points, and must be equal and have {least} or more"
    );
    Ok(lists)
}

/// Returns a key file with only the points that upstream reads: 9 MB of the network's 288.
pub(super) fn abridged(file: &File) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    for ((offset, count), point_bytes) in lists(file)?.into_iter().zip(POINT_BYTES) {
        let count = count.min(MOST_READ);
        bytes.extend((count as u32).to_be_bytes());
        let start = bytes.len();
        bytes.resize(start + count * point_bytes, 0);
        file.read_exact_at(&mut bytes[start..], offset)?;
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[test]
    fn an_abridged_key_has_the_start_of_each_list() {
        let key = |count: usize| -> Vec<u8> {
            let list = |(list, point_bytes): (usize, usize)| {
                let points = (0..count * point_bytes).map(move |at| (at % 251 + list) as u8);
                (count as u32).to_be_bytes().into_iter().chain(points)
            };
            POINT_BYTES.into_iter().enumerate().flat_map(list).collect()
        };
        for (count, kept) in [(512, 512), (MOST_READ + 5, MOST_READ)] {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&key(count)).unwrap();
            assert!(abridged(&file).unwrap() == key(kept));
        }
    }
}
