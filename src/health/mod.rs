//! Trouble of the machine, as opposed to a request's own, and the state of what the service depends on.

mod disk;

use std::{
    fmt,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{Span, error, info};
use utoipa::ToSchema;

pub use self::disk::Disk;
use crate::filecoin::Kind;

/// What a job may have to wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Dependency {
    /// The data folder, with a single service's jobs.
    DataDisk,
    /// The folder of keys.
    KeyDisk,
    /// A fleet's PostgreSQL.
    Database,
    Key,
    Prover,
    /// The machine's memory, threads and file descriptors.
    Host,
}

/// Trouble that is not a job's own. It may pass, so it never ends a job.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Deserialize, Serialize, ToSchema)]
#[error("{detail}")]
pub struct Fault {
    pub dependency: Dependency,
    /// Names the file, server or device, and what is wrong with it.
    pub detail: String,
}

impl Dependency {
    /// A fault of this dependency. Its detail has the error's whole chain of causes.
    pub fn fault(self, error: impl fmt::Display) -> Fault {
        let subject = match self {
            Self::DataDisk => "the data folder cannot be used: ",
            Self::KeyDisk => "the folder of keys cannot be used: ",
            Self::Database => "the database cannot be used: ",
            Self::Key | Self::Prover | Self::Host => "",
        };
        Fault { dependency: self, detail: format!("{subject}{error:#}") }
    }
}

/// The state of a disk or the database: sound, or with one fault.
#[derive(Default)]
pub struct Health {
    fault: Mutex<Option<Fault>>,
    /// When the latest fault ended.
    mended: Mutex<Option<Instant>>,
}

impl Health {
    pub fn fault(&self) -> Option<Fault> {
        self.fault.lock().clone()
    }

    /// Sets or clears the fault, and logs when one starts or ends.
    pub fn set(&self, fault: Option<Fault>) {
        match (std::mem::replace(&mut *self.fault.lock(), fault.clone()), fault) {
            (None, Some(fault)) => error!("{fault}"),
            (Some(past), None) => {
                *self.mended.lock() = Some(Instant::now());
                info!("this fault has passed: {past}")
            }
            _ => {}
        }
    }

    /// Sets the fault of a call that began at `start`, unless a fault has ended since then.
    pub fn note(&self, fault: &Fault, start: Instant) {
        if self.mended.lock().is_none_or(|mended| mended < start) {
            self.set(Some(fault.clone()));
        }
    }
}

/// How long a job or a key of this kind is left alone after a fault that follows `earlier_faults` others. The
/// pause doubles from a second: to about a minute for a PoSt, and 9 minutes for sealing.
pub fn pause_after_fault(kind: Kind, earlier_faults: u32) -> Duration {
    let most_doublings = if kind.is_post() { 6 } else { 9 };
    Duration::from_secs(1 << earlier_faults.min(most_doublings))
}

/// Runs CPU work off the runtime's threads, in the caller's span. A panic becomes a fault of the host.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Fault> {
    let span = Span::current();
    let computed = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    computed.map_err(|error| Dependency::Host.fault(error))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_call_from_before_the_mending_does_not_bring_the_fault_back() {
        let (health, fault, start) =
            (Health::default(), Dependency::Database.fault("down"), Instant::now());
        health.note(&fault, start);
        assert_eq!(health.fault(), Some(fault.clone()));
        health.set(None);
        health.note(&fault, start);
        assert_eq!(health.fault(), None);
        health.note(&fault, Instant::now() + std::time::Duration::from_millis(1));
        assert_eq!(health.fault(), Some(fault));
    }
}
