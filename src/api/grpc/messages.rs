//! The messages of `cuzk.v1.ProvingEngine`. Their field numbers are fixed by its clients.

use prost::{Enumeration, Message, bytes::Bytes};

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum ProofKind {
    Unspecified = 0,
    Porep = 1,
    Snap = 2,
    WindowPost = 3,
    WinningPost = 4,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum Priority {
    ByKind = 0,
    Low = 1,
    Normal = 2,
    High = 3,
    Critical = 4,
}

/// The request of `SubmitProof`. Field 3, the sector's size, follows from the proof's type.
#[derive(Message)]
pub struct SubmitRequest {
    #[prost(string, tag = "1")]
    pub request_id: String,
    #[prost(enumeration = "ProofKind", tag = "2")]
    pub proof_kind: i32,
    #[prost(uint64, tag = "4")]
    pub registered_proof: u64,
    #[prost(enumeration = "Priority", tag = "5")]
    pub priority: i32,
    #[prost(bytes = "bytes", tag = "10")]
    pub vanilla_proof: Bytes,
    #[prost(bytes = "bytes", repeated, tag = "11")]
    pub vanilla_proofs: Vec<Bytes>,
    #[prost(uint64, tag = "20")]
    pub sector_number: u64,
    #[prost(uint64, tag = "21")]
    pub miner_id: u64,
    #[prost(bytes = "bytes", tag = "22")]
    pub randomness: Bytes,
    #[prost(uint32, tag = "23")]
    pub partition_index: u32,
    #[prost(bytes = "bytes", tag = "30")]
    pub comm_r_old: Bytes,
    #[prost(bytes = "bytes", tag = "31")]
    pub comm_r_new: Bytes,
    #[prost(bytes = "bytes", tag = "32")]
    pub comm_d_new: Bytes,
}

/// The request of `Prove`: a [`SubmitRequest`], left encoded.
#[derive(Message)]
pub struct Wrapped {
    #[prost(bytes = "bytes", optional, tag = "1")]
    pub submit: Option<Bytes>,
}

/// Field 3, the assigned GPU, stays empty: a job's partitions go to any.
#[derive(Message)]
pub struct Submitted {
    #[prost(string, tag = "1")]
    pub job_id: String,
    #[prost(uint32, tag = "2")]
    pub queue_position: u32,
}

/// The request of `AwaitProof`, and without the time, of `CancelProof`.
#[derive(Message)]
pub struct AboutJob {
    #[prost(string, tag = "1")]
    pub job_id: String,
    /// Zero is no limit.
    #[prost(uint64, tag = "2")]
    pub timeout_ms: u64,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum Ending {
    Unknown = 0,
    Completed = 1,
    Failed = 2,
    Cancelled = 3,
    Timeout = 4,
}

#[derive(Message)]
pub struct Outcome {
    #[prost(string, tag = "1")]
    pub job_id: String,
    #[prost(enumeration = "Ending", tag = "2")]
    pub status: i32,
    #[prost(bytes, tag = "3")]
    pub proof: Vec<u8>,
    #[prost(string, tag = "4")]
    pub error_message: String,
    #[prost(uint64, tag = "10")]
    pub queue_wait_ms: u64,
    #[prost(uint64, tag = "11")]
    pub srs_load_ms: u64,
    #[prost(uint64, tag = "12")]
    pub synthesis_ms: u64,
    #[prost(uint64, tag = "13")]
    pub gpu_compute_ms: u64,
    #[prost(uint64, tag = "14")]
    pub total_ms: u64,
}

#[derive(Message)]
pub struct Proved {
    #[prost(message, optional, tag = "1")]
    pub result: Option<Outcome>,
}

#[derive(Message)]
pub struct Cancelled {
    #[prost(bool, tag = "1")]
    pub was_running: bool,
}

#[derive(Message)]
pub struct Engine {
    #[prost(message, repeated, tag = "1")]
    pub gpus: Vec<Gpu>,
    #[prost(message, repeated, tag = "2")]
    pub loaded_srs: Vec<LoadedKey>,
    #[prost(message, repeated, tag = "3")]
    pub queues: Vec<Queue>,
    #[prost(uint64, tag = "4")]
    pub total_proofs_completed: u64,
    #[prost(uint64, tag = "5")]
    pub total_proofs_failed: u64,
    #[prost(uint64, tag = "6")]
    pub uptime_seconds: u64,
    /// These two give the host memory that jobs share.
    #[prost(uint64, tag = "7")]
    pub pinned_memory_bytes: u64,
    #[prost(uint64, tag = "8")]
    pub pinned_memory_limit_bytes: u64,
}

#[derive(Message)]
pub struct Gpu {
    #[prost(uint32, tag = "1")]
    pub ordinal: u32,
    #[prost(string, tag = "2")]
    pub name: String,
    #[prost(uint64, tag = "3")]
    pub vram_total_bytes: u64,
    #[prost(uint64, tag = "4")]
    pub vram_free_bytes: u64,
    #[prost(string, tag = "5")]
    pub current_job_id: String,
    #[prost(string, tag = "6")]
    pub current_proof_kind: String,
}

/// Field 2, the tier, stays 0, which is "hot".
#[derive(Message)]
pub struct LoadedKey {
    #[prost(string, tag = "1")]
    pub circuit_id: String,
    #[prost(uint64, tag = "3")]
    pub size_bytes: u64,
    #[prost(uint32, tag = "4")]
    pub ref_count: u32,
}

#[derive(Message)]
pub struct Queue {
    #[prost(string, tag = "1")]
    pub proof_kind: String,
    #[prost(uint32, tag = "2")]
    pub pending: u32,
    #[prost(uint32, tag = "3")]
    pub in_progress: u32,
}

#[derive(Message)]
pub struct Metrics {
    #[prost(string, tag = "1")]
    pub prometheus_text: String,
}

/// The request of `PreloadSRS` and of `EvictSRS`.
#[derive(Message)]
pub struct AboutKey {
    #[prost(string, tag = "1")]
    pub circuit_id: String,
}

#[derive(Message)]
pub struct Preloaded {
    #[prost(bool, tag = "1")]
    pub already_loaded: bool,
    #[prost(uint64, tag = "2")]
    pub load_time_ms: u64,
}

#[derive(Message)]
pub struct Evicted {
    #[prost(bool, tag = "1")]
    pub was_loaded: bool,
    #[prost(uint64, tag = "2")]
    pub freed_bytes: u64,
}
