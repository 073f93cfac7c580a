//! From a submitted request to its verified proof: intake, admission and running.

mod admission;
mod attempt;
mod forecast;
mod gate;
mod heap;
mod identity;
mod intake;
mod metrics;
mod refusals;
mod resources;
mod retries;
mod runner;
mod service;
mod status;
mod trace;

pub use self::{
    admission::{LARGE_BODY_BYTES, host_bytes},
    identity::{Identity, Role},
    intake::{Intake, Repeats, Submission, Upload},
    metrics::{Denial, Metrics},
    refusals::{Reason, Refusal},
    service::{Limits, Service},
    status::{KeyStatus, Status},
};
