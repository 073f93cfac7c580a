//! What the service can offer its fleet, and the start of each job that it claims.

use std::{path::PathBuf, sync::Arc};

use tracing::info;

use super::{Service, trace};
use crate::{
    filecoin::{Circuit, Kind},
    fleet::{Claim, Key, Offer, Replica},
    provers::{Activity, Class, ProverState},
    store::name,
};

impl Service {
    /// How the fleet's queue names a key. A replica with development keys must never take a job that
    /// was meant for the network's: its own verifier would accept the proof.
    pub(super) fn key_name(&self, Circuit { kind, size }: Circuit) -> String {
        format!("{}:{size}{}", name(kind), if self.dev_params { ":dev" } else { "" })
    }

    fn offer(&self, keys: &[(Circuit, PathBuf)], held: &[(Kind, u64)]) -> Offer {
        let (mut provers, mut loaded) = (0, Vec::new());
        for Activity { status, keys, .. } in self.provers.activities() {
            provers += usize::from(status.state == ProverState::Ready);
            loaded.extend(keys.iter().map(|(key, _)| key.circuit));
        }
        let used = |class: Class| {
            held.iter()
                .filter(|&&(kind, _)| Class::from(kind) <= class)
                .map(|(_, bytes)| bytes)
                .sum()
        };
        let keys = keys.iter().filter(|(circuit, path)| {
            (self.dev_params || path.exists()) && !self.provers.are_too_small_for(*circuit)
        });
        let keys = keys.map(|&(circuit, _)| Key {
            name: self.key_name(circuit),
            loaded: loaded.contains(&circuit),
            host_bytes: self.gate.room(circuit.kind.into(), used),
        });
        Offer { provers, keys: keys.collect() }
    }

    pub(super) async fn claim_jobs(self: Arc<Self>, replica: Arc<Replica>) {
        let keys: Vec<_> = Circuit::all()
            .filter_map(|circuit| Some((circuit, self.provers.keys.params_path(circuit).ok()?)))
            .collect();
        let start = |claim: Claim| {
            let job = claim.job.borrow().clone();
            let _span = trace::resumed_span(&job).entered();
            info!(start = claim.lease.starts, "claimed a {}", job.kind);
            self.enrol(job, Some(claim)).start(None, None);
        };
        replica.claim_jobs(|held| self.offer(&keys, held), start, &self.draining).await;
    }
}
