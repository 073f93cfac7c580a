//! The calls about the service itself and its keys.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use axum::{Extension, extract::State};

use super::{
    messages::{
        Empty, EvictReply, Gpu, KeyRequest, LoadedKey, MetricsReply, PreloadReply, QueueLength,
        StatusReply,
    },
    wire::{Message, Reply},
};
use crate::{
    api::error::ApiError,
    filecoin::{Circuit, Kind, SectorSize},
    pipeline::{Identity, Service},
    provers::Activity,
    queue::{JobStatus, ms},
};

fn kind_name(kind: Kind) -> String {
    let name = match kind {
        Kind::Porep => "porep-c2",
        Kind::Snap => "snap-update",
        Kind::WindowPost => "window-post",
        Kind::WinningPost => "winning-post",
    };
    name.into()
}

/// A circuit's name in cuzk's form, such as `wpost-32g`.
fn circuit_id(Circuit { kind, size }: Circuit) -> String {
    let kind = match kind {
        Kind::Porep => "porep",
        Kind::Snap => "snap",
        Kind::WindowPost => "wpost",
        Kind::WinningPost => "winning",
    };
    let size = match size {
        SectorSize::KiB2 => "2k",
        SectorSize::MiB8 => "8m",
        SectorSize::MiB512 => "512m",
        SectorSize::GiB32 => "32g",
        SectorSize::GiB64 => "64g",
    };
    format!("{kind}-{size}")
}

fn circuit_of(request: &KeyRequest) -> Result<Circuit, ApiError> {
    let found = Circuit::all()
        .find(|&circuit| circuit_id(circuit).eq_ignore_ascii_case(request.circuit_id.trim()));
    found.ok_or_else(|| {
        ApiError::malformed(
            "circuit_id is not porep, snap, wpost or winning, a hyphen, and 2k, 8m, 512m, 32g or 64g",
        )
    })
}

/// The bytes that each prover holds of a circuit's key.
fn resident(service: &Service, circuit: Circuit) -> Vec<u64> {
    let bytes = |Activity { keys, .. }: Activity| {
        keys.iter().filter(|(key, _)| key.circuit == circuit).map(|(_, bytes)| bytes).sum()
    };
    service.provers.activities().into_iter().map(bytes).collect()
}

pub async fn status(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    _: Message<Empty>,
) -> Message<StatusReply> {
    let (activities, status) = (service.provers.activities(), service.status());
    let mut keys = BTreeMap::<String, LoadedKey>::new();
    for Activity { keys: held, task, .. } in &activities {
        for &(key, size_bytes) in held {
            let circuit_id = circuit_id(key.circuit);
            let new = LoadedKey { circuit_id: circuit_id.clone(), size_bytes, ref_count: 0 };
            let in_use = task.is_some_and(|(_, used)| used == key);
            keys.entry(circuit_id).or_insert(new).ref_count += u32::from(in_use);
        }
    }
    let gpus = (0..).zip(activities).map(|(ordinal, Activity { status, task, .. })| Gpu {
        ordinal,
        name: status.name,
        vram_total_bytes: status.capacity_bytes,
        vram_free_bytes: status
            .capacity_bytes
            .saturating_sub(status.reserved_bytes + status.others_bytes.unwrap_or(0)),
        current_job_id: task
            .filter(|_| !identity.is_limited())
            .map(|(job, _)| job.to_string())
            .unwrap_or_default(),
        current_proof_kind: task.map(|(_, key)| kind_name(key.circuit.kind)).unwrap_or_default(),
    });
    let queues = service.queue.census().into_iter().map(|count| QueueLength {
        proof_kind: kind_name(count.kind),
        pending: count.queued as u32,
        in_progress: count.running as u32,
    });
    Message(StatusReply {
        gpus: gpus.collect(),
        loaded_srs: keys.into_values().collect(),
        queues: queues.collect(),
        total_proofs_completed: service.metrics.ended(JobStatus::Succeeded),
        total_proofs_failed: service.metrics.ended(JobStatus::Failed),
        uptime_seconds: service.uptime().as_secs(),
        pinned_memory_bytes: status.job_used_bytes,
        pinned_memory_limit_bytes: status.job_budget_bytes,
    })
}

pub async fn metrics(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    _: Message<Empty>,
) -> Message<MetricsReply> {
    Message(MetricsReply { prometheus_text: service.metrics_text(&identity) })
}

pub async fn preload(
    State(service): State<Arc<Service>>,
    Message(request): Message<KeyRequest>,
) -> Reply<PreloadReply> {
    let (circuit, start) = (circuit_of(&request)?, Instant::now());
    let already_loaded = !resident(&service, circuit).contains(&0);
    service.provers.load(circuit).await?;
    Ok(Message(PreloadReply { already_loaded, load_time_ms: ms(start.elapsed()) }))
}

pub async fn evict(
    State(service): State<Arc<Service>>,
    Message(request): Message<KeyRequest>,
) -> Reply<EvictReply> {
    let circuit = circuit_of(&request)?;
    let freed_bytes = resident(&service, circuit).iter().sum();
    service.provers.evict(circuit).await;
    Ok(Message(EvictReply { was_loaded: freed_bytes > 0, freed_bytes }))
}
