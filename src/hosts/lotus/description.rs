//! What a session tells the miner about itself.

use serde_json::{Map, Value, json};
use uuid::{Builder, Uuid};

use super::call::task_type;
use crate::filecoin::Kind;

/// The memory that a session claims to have. No task is said to take any, but the miner divides by it.
const NOMINAL_MEMORY_BYTES: u64 = 1 << 30;

pub struct Description {
    /// The URL that the miner is told to call.
    pub url: String,
    /// The name under which the miner lists this worker.
    pub name: String,
    pub kinds: &'static [Kind],
    /// How many calls the miner may have open at once.
    pub max_tasks: u16,
}

impl Description {
    /// Lotus's `WorkerInfo`. By the miner's own table, one 32 GiB task takes up to 150 GiB and a whole
    /// GPU. Here a task takes one "CPU" and nothing else, so the CPUs are the number of tasks at once,
    /// of all types together.
    pub(super) fn info(&self) -> Value {
        let one_task = json!({
            "MinMemory": 0, "MaxMemory": 0, "BaseMinMemory": 0, "GPUUtilization": 0,
            "MaxParallelism": 1, "MaxParallelismGPU": 0, "MaxConcurrent": 0,
        });
        // The table goes by the type that a sector was sealed with, also for a PoSt.
        let by_seal_type: Map<_, _> =
            Kind::Porep.types().map(|seal| (seal.number().to_string(), one_task.clone())).collect();
        let by_task: Value =
            self.kinds.iter().map(|&kind| (task_type(kind), by_seal_type.clone())).collect();
        json!({
            "Hostname": self.name,
            "IgnoreResources": false,
            "Resources": {
                "MemPhysical": NOMINAL_MEMORY_BYTES, "MemUsed": 0, "MemSwap": 0, "MemSwapUsed": 0,
                "CPUs": self.max_tasks, "GPUs": [], "Resources": by_task,
            },
        })
    }

    /// An id that changes only with the description.
    pub(super) fn digest(&self) -> Uuid {
        let described = json!([self.url, self.info()]).to_string();
        let digest = blake2b_simd::blake2b(described.as_bytes());
        let bytes = digest.as_bytes().first_chunk().expect("a digest has 64 bytes");
        Builder::from_custom_bytes(*bytes).into_uuid()
    }
}
