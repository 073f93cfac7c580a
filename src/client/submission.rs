//! Takes one request to its end, through the service's trouble.

use std::{
    cell::RefCell,
    thread,
    time::{Duration, Instant},
};

use backon::{BlockingRetryable, ExponentialBuilder};
use base64::{Engine, prelude::BASE64_STANDARD};
use blake2b_simd::blake2bp;
use tracing::{info, warn};
use uuid::Uuid;

use super::{
    CALL_TIME, Client, Error, Failure, PROBE_TIME, PROGRESS_PERIOD, Sighting, Trouble, UPLOAD_TIME,
};
use crate::{api::http::Job, queue::JobStatus};

/// How long a host's read of a job waits for its end. A proxy often allows an answer a minute.
const LONG_POLL: Duration = Duration::from_secs(20);
/// The least time that a call gets, however little is left, so that a limit of zero still allows one try.
const LEAST_CALL_TIME: Duration = Duration::from_secs(1);
/// The pause between tries doubles from the first of these to the second, and a random part adds up
/// to as much again.
const FIRST_PAUSE: Duration = Duration::from_millis(100);
const LONGEST_PAUSE: Duration = Duration::from_secs(4);
const LONGEST_RETRY_AFTER: Duration = Duration::from_secs(60);
/// Pauses are this many times as long while an operator is needed, since each try may be an upload.
const OPERATOR_FACTOR: u32 = 4;
/// No pause is longer than the time limit divided by this, so that a WinningPoSt is tried again within
/// a second whatever `Retry-After` says.
const LEAST_TRIES: u32 = 20;

/// What a caller is told while it waits.
pub enum News<'a> {
    Submitted(&'a Job),
    /// Sent each time that the job has been read.
    Progress(&'a Job),
    /// Sent each time that the cause of the wait changes.
    Trouble(&'a Trouble),
}

/// How a caller wants its request followed.
struct Terms {
    /// The first idempotency key, which finds the job of any earlier submission that had it.
    key: String,
    /// Part of each later idempotency key, so that no other submission has the same keys.
    attempt: Uuid,
    /// How long trouble may last without a break.
    retry_timeout: Duration,
    waits_for_operator: bool,
    read_period: Duration,
}

struct Submission<'a> {
    client: &'a Client,
    request: &'a [u8],
    terms: Terms,
    tell: &'a mut dyn FnMut(News),
    /// How many idempotency keys have been used up by jobs that gave no proof.
    spent_keys: u32,
    /// Whether the service has accepted a job. A proving key that goes missing after that is waited for.
    was_accepted: bool,
    /// The job that the next try reads. Without one, the try posts the request.
    job_id: Option<Uuid>,
    /// When the submission began, or its job was last seen to be in no trouble.
    last_well: Instant,
    /// The trouble that the caller was last told of, while it lasts.
    told: Option<String>,
}

impl Client {
    /// For a command: submits a request as a new job, and follows the job to its end.
    ///
    /// It outlasts trouble for up to `retry_timeout`, but not trouble that needs an operator, nor a
    /// service that does not answer at the start, since the URL may then be wrong.
    pub fn follow(
        &self,
        request: &[u8],
        retry_timeout: Duration,
        mut tell: impl FnMut(News),
    ) -> Result<Job, Error> {
        match self.check_access_within(retry_timeout.clamp(LEAST_CALL_TIME, PROBE_TIME)) {
            Ok(()) | Err(Error::Trouble(Trouble::Unavailable { .. })) => {}
            Err(other) => return Err(other),
        }
        let attempt = Uuid::new_v4();
        let terms = Terms {
            key: attempt.to_string(),
            attempt,
            retry_timeout,
            waits_for_operator: false,
            read_period: PROGRESS_PERIOD,
        };
        Submission::new(self, request, terms, &mut tell).run()
    }

    /// For a host: gets a request's proof. It logs any trouble, and outlasts it for up to `retry_timeout`.
    ///
    /// The same bytes find the same job. If that job has failed or was cancelled, the request gets a
    /// job of its own for each `attempt`.
    pub fn prove(
        &self,
        request: &[u8],
        attempt: Uuid,
        retry_timeout: Duration,
    ) -> Result<Vec<u8>, Error> {
        let terms = Terms {
            key: blake2bp::Params::new().hash_length(32).hash(request).to_hex().to_string(),
            attempt,
            retry_timeout,
            waits_for_operator: true,
            read_period: LONG_POLL,
        };
        let mut log = |news: News| match news {
            News::Submitted(job) => info!(job = %job.id, "submitted"),
            News::Progress(_) => {}
            News::Trouble(trouble) => warn!(cause = trouble.to_string(), "waiting for the service"),
        };
        let job = Submission::new(self, request, terms, &mut log).run()?;
        match (job.proof, job.error) {
            (Some(proof), _) => BASE64_STANDARD.decode(proof).map_err(|error| self.foreign(error)),
            (None, Some(problem)) => Err(Error::of_job(problem)),
            (None, None) => Err(Failure::Cancelled(job.id).into()),
        }
    }
}

impl<'a> Submission<'a> {
    fn new(
        client: &'a Client,
        request: &'a [u8],
        terms: Terms,
        tell: &'a mut dyn FnMut(News),
    ) -> Self {
        let last_well = Instant::now();
        let (spent_keys, was_accepted, job_id, told) = Default::default();
        Self { client, request, terms, tell, spent_keys, was_accepted, job_id, last_well, told }
    }

    /// Returns the job once it has ended in a way that no further try would change.
    fn run(self) -> Result<Job, Error> {
        let pauses = ExponentialBuilder::new()
            .with_min_delay(FIRST_PAUSE)
            .with_max_delay(LONGEST_PAUSE)
            .with_jitter()
            .without_max_times();
        let this = RefCell::new(self);
        // `pause` does the sleeping, since the length depends on the trouble.
        (|| this.borrow_mut().try_once())
            .retry(pauses)
            .when(|error| this.borrow().waits_out(error) && !this.borrow().time_left().is_zero())
            .notify(|error, usual| this.borrow_mut().pause(error, usual))
            .sleep(drop)
            .call()
    }

    fn waits_out(&self, error: &Error) -> bool {
        let Error::Trouble(trouble) = error else { return false };
        self.terms.waits_for_operator || !trouble.needs_operator()
    }

    fn time_left(&self) -> Duration {
        self.terms.retry_timeout.saturating_sub(self.last_well.elapsed())
    }

    /// The time limit of a call that would otherwise get `usual`.
    fn call_time(&self, usual: Duration) -> Duration {
        self.time_left().clamp(LEAST_CALL_TIME, usual)
    }

    fn pause(&mut self, error: &Error, usual: Duration) {
        let Error::Trouble(trouble) = error else { return };
        self.tell_trouble(trouble);
        let pause = match trouble {
            Trouble::Unavailable { retry_after: Some(asked), .. } => {
                usual.max(LONGEST_RETRY_AFTER.min(*asked))
            }
            _ if trouble.needs_operator() => OPERATOR_FACTOR * usual,
            _ => usual,
        };
        thread::sleep(pause.min(self.terms.retry_timeout / LEAST_TRIES).min(self.time_left()));
    }

    fn tell_trouble(&mut self, trouble: &Trouble) {
        let cause = Some(trouble.to_string());
        if self.told != cause {
            self.told = cause;
            (self.tell)(News::Trouble(trouble));
        }
    }

    /// Follows the job until it has ended, a call fails, or the job has been held up for too long.
    fn try_once(&mut self) -> Result<Job, Error> {
        let mut seen = match self.job_id {
            Some(id) => self.read(id, Duration::ZERO)?,
            None => self.post()?,
        };
        // While a fleet's database is down, only the replica that took a PoSt can read its job, but
        // any replica proves it. Sealing is spared the upload.
        self.job_id = (!seen.job.kind.is_post()).then_some(seen.job.id);
        while !seen.has_ended() {
            (self.tell)(News::Progress(&seen.job));
            match seen.trouble() {
                Some(trouble) if self.time_left().is_zero() => return Err(trouble.into()),
                Some(trouble) => self.tell_trouble(&trouble),
                None => {}
            }
            seen = self.read(seen.job.id, self.terms.read_period)?;
        }
        match seen.job.error.clone().map(Error::of_job) {
            Some(error) if self.waits_out(&error) => {
                (self.job_id, self.spent_keys) = (None, self.spent_keys + 1);
                Err(error)
            }
            _ => Ok(seen.job),
        }
    }

    /// Posts the request. The first idempotency key is always tried, since the service may have
    /// forgotten its job, and it is the key that a later submission looks for.
    fn post(&mut self) -> Result<Sighting, Error> {
        let Terms { key, attempt, .. } = &self.terms;
        let mut seen = self.client.post(self.request, Some(key), self.call_time(UPLOAD_TIME))?;
        // A new job would be queued, so this is an earlier job, whose end does not bind this submission.
        if matches!(seen.job.status, JobStatus::Failed | JobStatus::Cancelled) {
            self.spent_keys = self.spent_keys.max(1);
            let key = format!("{key}-{attempt}-{}", self.spent_keys);
            seen = self.client.post(self.request, Some(&key), self.call_time(UPLOAD_TIME))?;
        }
        if !self.terms.waits_for_operator && !self.was_accepted {
            self.client.take_back_if_keyless(&seen)?;
        }
        self.was_accepted = true;
        (self.tell)(News::Submitted(&seen.job));
        Ok(seen)
    }

    fn read(&mut self, id: Uuid, wait: Duration) -> Result<Sighting, Error> {
        let limit = self.call_time(CALL_TIME);
        let read = self.client.read(id, wait.min(limit / 2), limit);
        match &read {
            Ok(seen) if !seen.has_ended() && seen.waiting_for.is_none() => {
                (self.last_well, self.told) = (Instant::now(), None)
            }
            Err(Error::Trouble(Trouble::JobLost(_))) => self.job_id = None,
            _ => {}
        }
        read
    }
}
