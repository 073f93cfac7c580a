//! Downloads the network's keys from IPFS gateways.

mod download;
mod gateway;

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use tracing::{info, warn};

pub use self::gateway::{Gateway, GatewayError, Patience};
use self::{download::Download, gateway::UNKNOWN};
use super::{KeyFolder, OWN_FOLDER, judge::Item};

/// What this user may still write on a folder's disk.
pub fn free_bytes(dir: &Path) -> Result<u64> {
    let disk =
        rustix::fs::statvfs(dir).with_context(|| format!("cannot read {}", dir.display()))?;
    Ok(disk.f_bavail.saturating_mul(disk.f_frsize))
}

/// Tries each gateway in turn. The one that served stays first.
fn from_any<T>(gateways: &mut [Gateway], get: impl Fn(&Gateway) -> Result<T>) -> Result<T> {
    for _ in 1..gateways.len() {
        match get(&gateways[0]) {
            Err(error) if error.is::<GatewayError>() => warn!("{error:#}"),
            outcome => return outcome,
        }
        gateways.rotate_left(1);
    }
    get(&gateways[0])
}

/// Waits for any other fetch into the folder, and keeps others out until the file is dropped.
pub fn lock_folder(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir.join(OWN_FOLDER))?;
    let lock = File::create(dir.join(OWN_FOLDER).join("fetch.lock"))?;
    if lock.try_lock().is_err() {
        info!("waiting for another fetch into {}", dir.display());
        lock.lock()?;
    }
    Ok(lock)
}

/// Downloads `items` into the folder, if its disk has room for them all.
pub fn download(
    keys: &KeyFolder,
    items: &[Item],
    gateways: &mut [Gateway],
    connections: usize,
) -> Result<()> {
    let mut downloads = Vec::new();
    for item in items {
        let listed = keys.manifest.get(&item.path).context("the manifest does not list it")?;
        let size = from_any(gateways, |gateway| gateway.size(&listed.cid));
        let size = size.with_context(|| format!("cannot fetch the {item}"))?;
        downloads.push(Download { item, cid: &listed.cid, digest: &listed.digest, size });
    }
    let needed = downloads.iter().map(Download::room).fold(0, u64::saturating_add);
    let free = free_bytes(&keys.dir)?;
    ensure!(
        needed <= free,
        "the keys need {} more, and {} has {} free: make room, or choose another --params-dir",
        ByteSize(needed),
        keys.dir.display(),
        ByteSize(free)
    );
    for download in downloads {
        let Download { item, size, .. } = download;
        if let Some(damage) = &item.damage {
            warn!("replacing {}, since {damage}", item.path.display());
        }
        let size = if size == UNKNOWN { "size unknown".into() } else { ByteSize(size).to_string() };
        let once = |gateway: &Gateway| {
            info!("fetching the {item} ({size}) from {}", gateway.name);
            download.run(keys, gateway, connections)
        };
        // Wrong bytes may be a passing fault, or an earlier run's.
        let fetched = from_any(gateways, |gateway| match once(gateway) {
            Err(error) if matches!(error.downcast_ref(), Some(GatewayError::WrongBytes(_))) => {
                warn!("starting over, since {error:#}");
                once(gateway)
            }
            outcome => outcome,
        });
        fetched.with_context(|| format!("cannot fetch the {item}"))?;
    }
    Ok(())
}
