//! Whether a stored job's proof was made with this service's keys.

use crate::{
    failure::Failure,
    keys::KeyStates,
    queue::{Job, JobState, JobStatus},
};

/// Whether a job was, or will be, proved with this service's keys. `None` if that is unknown.
///
/// The network has only one key for each circuit, so two services without `--dev-params` always agree.
fn has_our_keys(keys: &KeyStates, job: &Job) -> Option<bool> {
    if job.is_dev()? != keys.folder.is_dev {
        return Some(false);
    }
    if !keys.folder.is_dev || job.status() != JobStatus::Succeeded {
        return Some(true);
    }
    Some(*job.verifying_key.as_ref()? == keys.verifying_digest(job.circuit()?)?)
}

/// Whether a submission that repeats `job` may be answered with it. A proof made with unknown keys is
/// made again, except that a service with `--dev-params` takes an earlier release's proof for its own.
pub fn may_repeat(keys: &KeyStates, job: &Job) -> bool {
    let is_unmarked = job.verifying_key.is_none() && keys.folder.is_dev;
    has_our_keys(keys, job).unwrap_or(job.status() != JobStatus::Succeeded || is_unmarked)
}

/// The job as clients see it: failed with `KeysChanged`, if its proof is known to be made with other keys.
pub fn shown(keys: &KeyStates, job: Job) -> Job {
    match job.status() == JobStatus::Succeeded && has_our_keys(keys, &job) == Some(false) {
        true => Job { state: JobState::Failed(Failure::KeysChanged), ..job },
        false => job,
    }
}
