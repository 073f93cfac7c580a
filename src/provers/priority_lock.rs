//! bellperson's priority lock, which a miner holds while it makes a PoSt on this machine's GPUs.
//!
//! The miner opens the lock file for writing, and panics if it cannot, as when another user has made the
//! file. It then waits for the lock, and for `bellman.gpu.lock`, without a limit. So this module only
//! watches: it makes no file and keeps no lock.

use std::{
    fs::{File, TryLockError},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use tracing::info;

use crate::{
    filecoin::Kind,
    health::{Dependency, Fault},
    queue::Class,
};

const FILE_NAME: &str = "bellman.priority.lock";
const LOOK_PERIOD: Duration = Duration::from_millis(50);

/// Whether another process has the lock. bellperson's own provers ask in the same way.
fn is_taken(path: &Path) -> bool {
    // Anyone can put a pipe in the temporary folder, and opening that would block.
    let Ok(file) = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path) else {
        return false;
    };
    // Unlock explicitly: closing is not enough, since a child that is being started may share the file.
    let tried = file.try_lock_shared().inspect(|()| drop(file.unlock()));
    matches!(tried, Err(TryLockError::WouldBlock))
}

/// The watched state of the lock. The default value watches nothing, and is never taken.
#[derive(Default)]
pub struct PriorityLock {
    path: PathBuf,
    taken: Mutex<Option<Instant>>,
}

impl PriorityLock {
    /// Watches the lock in `dir` from a thread of its own.
    pub fn watch(dir: &Path) -> Result<Arc<Self>> {
        let lock = Arc::new(Self { path: dir.join(FILE_NAME), taken: Mutex::default() });
        let own = lock.clone();
        thread::Builder::new().name("priority-lock".into()).spawn(move || own.keep_looking())?;
        Ok(lock)
    }

    fn keep_looking(&self) -> ! {
        let mut was_taken = false;
        loop {
            let is_taken = is_taken(&self.path);
            let mut taken = self.taken.lock();
            match (was_taken && is_taken, *taken) {
                // bellperson's sealing takes the lock for an instant, so one look is not enough.
                (true, None) => *taken = Some(Instant::now()),
                (false, Some(since)) => {
                    *taken = None;
                    info!("another program's PoSt has ended, after {:.1?}", since.elapsed());
                }
                _ => {}
            }
            drop(taken);
            was_taken = is_taken;
            thread::sleep(LOOK_PERIOD);
        }
    }

    /// For how long the lock has been held, if jobs of `kind` must leave the GPUs to its holder.
    pub fn keeps_out(&self, kind: Kind) -> Option<Duration> {
        self.taken
            .lock()
            .map(|since| since.elapsed())
            .filter(|&time| time < Class::from(kind).lock_patience())
    }

    /// The fault that a job of `kind` waits for, if the lock keeps it off the GPUs.
    pub fn fault(&self, kind: Kind) -> Option<Fault> {
        let path = self.path.display();
        let detail = format_args!("another program holds {path}, and has the GPUs for its PoSt");
        self.keeps_out(kind).map(|_| Dependency::Prover.fault(detail))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_look_makes_no_file_and_keeps_no_lock() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join(FILE_NAME);
        assert!(!is_taken(&path) && !path.exists());
        let miner = File::create(&path).unwrap();
        assert!(!is_taken(&path));
        miner.try_lock().unwrap();
        assert!(is_taken(&path));

        let pipe = dir.path().join("pipe");
        rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, 0o600.into()).unwrap();
        assert!(!is_taken(&pipe));
    }

    #[test]
    fn a_holder_that_is_stuck_keeps_no_kind_out_for_good() {
        let kept_out = |seconds: u64| {
            let kinds = [Kind::Porep, Kind::Snap, Kind::WindowPost, Kind::WinningPost];
            kinds.map(|kind| Duration::from_secs(seconds) < Class::from(kind).lock_patience())
        };
        assert_eq!(kept_out(0), [true, true, true, false]);
        assert_eq!(kept_out(300), [true, true, false, false]);
        assert_eq!(kept_out(1800), [false; 4]);
    }
}
