//! The keys that one prover holds, within its back end's memory.

use std::collections::HashMap;

use anyhow::Result;
use bytesize::ByteSize;
use tracing::info;

use crate::{
    backend::{Backend, Demand},
    filecoin::{KeyFolder, KeyId},
    groth16::Key,
    store::Failure,
};

/// What a key that does not fit leaves free, so that a WinningPoSt's loads without evicting it.
const SPARE_BYTES: u64 = 384 << 20;

struct Resident<B: Backend> {
    key: Key<B>,
    bytes: u64,
    demand: Demand,
}

pub struct Residents<B: Backend>(HashMap<KeyId, Resident<B>>);

impl<B: Backend> Default for Residents<B> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<B: Backend> Residents<B> {
    pub fn get(&self, id: KeyId) -> Option<&Key<B>> {
        self.0.get(&id).map(|resident| &resident.key)
    }

    pub fn sizes(&self) -> impl Iterator<Item = (KeyId, u64)> {
        self.0.iter().map(|(&id, resident)| (id, resident.bytes))
    }

    fn demand(&self, own: Demand) -> Demand {
        self.0.values().fold(own, |demand, resident| demand.or(resident.demand))
    }

    /// The keys, and working memory that serves them and `own`.
    pub fn bytes(&self, backend: &B, own: Demand) -> u64 {
        backend.working_bytes(self.demand(own))
            + self.0.values().map(|resident| resident.bytes).sum::<u64>()
    }

    /// Frees a key, and the working memory that it alone needed. No witness may be loaded.
    pub fn evict(&mut self, backend: &mut B, id: KeyId) -> Result<()> {
        self.0.remove(&id);
        backend.reserve(self.demand(Demand::default()))
    }

    /// Loads a key, evicting the largest others until it fits. What still does not fit is streamed.
    /// No witness may be loaded.
    pub fn load(
        &mut self,
        backend: &mut B,
        keys: &KeyFolder,
        id: KeyId,
        witness_bytes: u64,
    ) -> Result<()> {
        self.0.remove(&id);
        let plan = keys.plan(id, backend)?;
        let mut demand = Demand { size: plan.size(), witness_bytes, streams: false };
        let mut resident_points = plan.point_bytes();
        let whole = plan.fixed_bytes() + plan.point_bytes();

        if backend.working_bytes(demand) + whole > backend.capacity() {
            demand.streams = true;
            let needed = backend.working_bytes(demand) + plan.fixed_bytes();
            let Some(room) = backend.capacity().checked_sub(needed) else {
                let (what, memory) =
                    (format!("a {}", id.circuit), format!("memory on {}", backend.describe()));
                return Err(Failure::TooLarge {
                    what,
                    memory,
                    needed,
                    available: backend.capacity(),
                }
                .into());
            };
            resident_points = room.saturating_sub(SPARE_BYTES);
        }
        let bytes = plan.fixed_bytes() + resident_points;
        while self.bytes(backend, demand) + bytes > backend.capacity() {
            let weight =
                |resident: &Resident<B>| resident.bytes + backend.working_bytes(resident.demand);
            let (&largest, _) =
                self.0.iter().max_by_key(|(_, resident)| weight(resident)).expect("alone, it fits");
            info!("evicting the {largest} key from {}", backend.describe());
            self.0.remove(&largest);
        }

        backend.reserve(self.demand(demand))?;
        let key = plan.load(backend, resident_points)?;
        let (resident, all) = (ByteSize(resident_points), ByteSize(plan.point_bytes()));
        info!("loaded the {id} key on {}: {resident} of {all} resident", backend.describe());
        self.0.insert(id, Resident { key, bytes, demand });
        Ok(())
    }
}
