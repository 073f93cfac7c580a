//! Where a key's bytes go, and whether the disks have room for them.

use std::{
    collections::BTreeMap,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

/// The longest chain of symbolic links, which may be a loop. Linux has the same limit.
const MOST_LINKS: usize = 40;

/// Follows symbolic links to the file that a write to `path` would reach, which need not exist.
/// Providers link large keys to other disks.
pub fn link_target(path: &Path) -> PathBuf {
    let follow = |link: &PathBuf| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let chain = std::iter::successors(Some(path.to_owned()), follow);
    chain.take(MOST_LINKS).last().expect("it starts with the path")
}

/// How many bytes this user may still write on a folder's disk.
pub fn free_bytes(dir: &Path) -> Result<u64> {
    let disk =
        rustix::fs::statvfs(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// The most disk space that a derived key takes, for a public key of this size.
pub fn derived_bytes(public_bytes: u64) -> u64 {
    public_bytes / 5 * 4
}

/// The most scratch space that deriving a key takes besides, until the derived key is whole.
pub fn scratch_bytes(public_bytes: u64) -> u64 {
    public_bytes / 10 * 3
}

/// Fails unless each disk has room for the bytes that are to go to these files on it.
pub fn check_room(files: impl IntoIterator<Item = (PathBuf, u64)>) -> Result<()> {
    let mut disks = BTreeMap::<u64, (PathBuf, u64)>::new();
    for (file, bytes) in files {
        let file = std::path::absolute(link_target(&file))?;
        let dir = file.ancestors().skip(1).find(|dir| dir.exists()).expect("the root exists");
        let (_, needed) = disks.entry(dir.metadata()?.dev()).or_insert((dir.into(), 0));
        *needed = needed.saturating_add(bytes);
    }
    disks.values().try_for_each(|(dir, needed)| {
        let free = free_bytes(dir)?;
        ensure!(
            *needed <= free,
            "the keys need {} more, and {} has {} free: make room, or choose another --params-dir",
            ByteSize(*needed),
            dir.display(),
            ByteSize(free)
        );
        Ok(())
    })
}
