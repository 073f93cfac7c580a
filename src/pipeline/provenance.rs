//! Whether a stored job's proof is one of this service's keys.

use crate::{
    failure::Failure,
    keys::KeyStates,
    queue::{Job, JobState, JobStatus},
};

/// Whether a job is, or is to be, proved with the keys that this service has. `None` if that cannot be told.
///
/// There is only one network's key for a circuit, so two services without `--dev-params` always agree.
fn has_our_keys(keys: &KeyStates, job: &Job) -> Option<bool> {
    if job.is_dev()? != keys.folder.is_dev {
        return Some(false);
    }
    if !keys.folder.is_dev || job.status() != JobStatus::Succeeded {
        return Some(true);
    }
    Some(*job.verifying_key.as_ref()? == keys.verifying_digest(job.circuit()?)?)
}

/// Whether a submission that repeats a job is to get that job. A proof of unknown keys is made again,
/// except that a service with `--dev-params` takes an earlier release's for its own.
pub fn may_repeat(keys: &KeyStates, job: &Job) -> bool {
    let is_unmarked = job.verifying_key.is_none() && keys.folder.is_dev;
    has_our_keys(keys, job).unwrap_or(job.status() != JobStatus::Succeeded || is_unmarked)
}

/// The job, without a proof that is known to be of other keys.
pub fn shown(keys: &KeyStates, job: Job) -> Job {
    match job.status() == JobStatus::Succeeded && has_our_keys(keys, &job) == Some(false) {
        true => Job { state: JobState::Failed(Failure::KeysChanged), ..job },
        false => job,
    }
}
