//! Downloads the network's keys from IPFS gateways.

mod download;
mod gateway;

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use rustix::fs::{FlockOperation, fcntl_lock};
use tracing::{info, warn};

pub use self::gateway::{Gateway, GatewayError, Patience};
use self::{download::Download, gateway::UNKNOWN};
use super::{KeyFolder, OWN_FOLDER, judge::Item};

/// Tries `get` on each gateway in turn, and leaves the one that served first in the list.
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

/// Locks a key folder for a fetch, waiting for any other fetch into it, Lotus's too. The lock keeps
/// proofd's other fetches out until the returned file is dropped.
pub fn lock_folder(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir.join(OWN_FOLDER))?;
    // Another user's file can be locked too, except on NFS.
    let path = dir.join(OWN_FOLDER).join("fetch.lock");
    let lock = File::create(&path).or_else(|error| File::open(&path).map_err(|_| error))?;
    if lock.try_lock().is_err() {
        info!("waiting for another fetch into {}", dir.display());
        lock.lock()?;
    }
    // Lotus's lock is never made here, since Lotus would fail on a file of another user.
    if let Ok(lotus) = File::open(dir.join("fetch.lock"))
        && fcntl_lock(&lotus, FlockOperation::NonBlockingLockShared).is_err()
    {
        info!("waiting for Lotus's fetch into {}", dir.display());
        fcntl_lock(&lotus, FlockOperation::LockShared)?;
    }
    Ok(lock)
}

/// The disk space that fetching a file needs, going by the size that a gateway states.
pub struct Estimate {
    /// The file's size, or zero if the gateway does not say.
    pub size: u64,
    pub target: PathBuf,
    /// The space that the download still needs on the target's disk.
    pub room: u64,
}

pub fn estimate(keys: &KeyFolder, item: &Item, gateways: &mut [Gateway]) -> Result<Estimate> {
    let download = from_any(gateways, |gateway| Download::new(keys, item, gateway));
    let download = download.with_context(|| format!("cannot fetch the {item}"))?;
    let size = if download.size == UNKNOWN { 0 } else { download.size };
    Ok(Estimate { size, room: download.room(), target: download.target })
}

/// Downloads a file into the folder.
pub fn download(
    keys: &KeyFolder,
    item: &Item,
    gateways: &mut [Gateway],
    connections: usize,
) -> Result<()> {
    let once = |gateway: &Gateway| {
        let download = Download::new(keys, item, gateway)?;
        let size = match download.size {
            UNKNOWN => "size unknown".into(),
            size => ByteSize(size).to_string(),
        };
        info!("fetching the {item} ({size}) from {}", gateway.name);
        download.run(keys, gateway, connections)
    };
    // Wrong bytes may come from a transient fault or from an earlier run, so each gateway gets a second try.
    let fetched = from_any(gateways, |gateway| match once(gateway) {
        Err(error) if matches!(error.downcast_ref(), Some(GatewayError::WrongBytes(_))) => {
            warn!("starting over, since {error:#}");
            once(gateway)
        }
        outcome => outcome,
    });
    fetched.with_context(|| format!("cannot fetch the {item}"))
}
