//! Trouble of the machine, as opposed to a request's own, and the state of what the service depends on.

mod disk;

use std::fmt;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::{Span, error, info};
use utoipa::ToSchema;

pub use self::disk::Disk;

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
pub struct Health(Mutex<Option<Fault>>);

impl Health {
    pub fn fault(&self) -> Option<Fault> {
        self.0.lock().clone()
    }

    /// Logs the start and the end of a fault.
    pub fn set(&self, fault: Option<Fault>) {
        match (std::mem::replace(&mut *self.0.lock(), fault.clone()), fault) {
            (None, Some(fault)) => error!("{fault}"),
            (Some(past), None) => info!("this fault has passed: {past}"),
            _ => {}
        }
    }
}

/// Runs CPU work off the runtime's threads, in the caller's span. The fault is a panic.
pub async fn compute<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Fault> {
    let span = Span::current();
    let computed = tokio::task::spawn_blocking(move || span.in_scope(work)).await;
    computed.map_err(|error| Dependency::Host.fault(error))
}
