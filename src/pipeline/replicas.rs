//! How the replicas of a fleet learn of each other's provers.

use std::sync::Arc;

use super::{Replica, Service};
use crate::{health::Fault, provers::Provers, queue::Queue};

/// Keeps publishing this replica's provers to the fleet. Returns at once for a single service, and never
/// in a fleet.
pub async fn keep_reporting(queue: Arc<Queue>, provers: Arc<Provers>) {
    let report = || {
        let replica = Replica {
            name: queue.store.replica_name().unwrap_or_default().into(),
            version: env!("CARGO_PKG_VERSION").into(),
            is_this: false,
            provers: provers.activities().into_iter().map(|activity| activity.status).collect(),
        };
        serde_json::to_string(&replica).expect("a replica has no map")
    };
    queue.store.keep_reporting(report).await;
}

impl Service {
    /// The replicas that have reported recently, sorted by name. During an upgrade, any whose report this
    /// release cannot read is left out.
    pub async fn replicas(&self) -> Result<Vec<Replica>, Fault> {
        let read = |(report, is_this): (String, bool)| {
            Some(Replica { is_this, ..serde_json::from_str(&report).ok()? })
        };
        let reports = self.queue.store.reports().await?;
        let mut replicas: Vec<_> = reports.into_iter().filter_map(read).collect();
        replicas.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(replicas)
    }
}
