//! From a submitted request to its verified proof: intake, admission and running.

mod admission;
mod attempt;
mod body;
mod canary;
mod denials;
mod error;
mod forecast;
mod gate;
mod heap;
mod identity;
mod intake;
mod metrics;
mod miners;
mod provenance;
mod readiness;
mod refusals;
mod replicas;
mod resources;
mod retries;
mod runner;
mod service;
mod status;
mod trace;

pub use self::{
    admission::{LARGE_BODY_BYTES, UploadPermit, host_bytes},
    body::{Arriving, Body},
    denials::{Denial, DenialReason, Protocol},
    error::ServiceError,
    identity::{Identity, Role},
    intake::{Decoded, Format, Intake, Submission},
    readiness::ReadyFor,
    refusals::{Reason, Refusal},
    service::{Limits, Service},
    status::{KeyStatus, Replica, Status},
};
