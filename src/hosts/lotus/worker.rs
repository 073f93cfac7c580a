//! The worker's life: it stays joined to the miner, and takes each call to its delivered result.

use std::{io, sync::Arc, thread, time::Duration};

use anyhow::{Error, Result, anyhow};
use tracing::{Span, info, info_span, warn};
use uuid::Uuid;

use super::{
    CallFolder, Miner,
    call::{Call, CallError, SectorId},
    miner::MinerError,
};
use crate::{
    filecoin::Invalid,
    hosts::{Service, Unproved},
};

/// Between two looks at the miner's session, and between two tries of anything else.
const PAUSE: Duration = Duration::from_secs(1);
/// Each try with a token that the service refuses may upload a request.
const REFUSED_TOKEN_PAUSE: Duration = Duration::from_secs(30);

pub struct Worker {
    pub miner: Miner,
    pub service: Service,
    pub calls: CallFolder,
    /// What the miner lists this worker as.
    pub name: String,
    /// How many calls the miner may have open at once.
    pub max_tasks: u16,
    /// The miner's id for this process.
    pub session: Uuid,
}

/// Why the worker has not joined the miner.
enum NotJoined {
    /// Only another token can help.
    Refused(Error),
    Later(Error),
}

impl From<MinerError> for NotJoined {
    fn from(error: MinerError) -> Self {
        match error {
            MinerError::Unauthorized => Self::Refused(error.into()),
            _ => Self::Later(error.into()),
        }
    }
}

/// Logs a failure that repeats only when its cause changes.
#[derive(Default)]
struct Retries(Option<String>);

impl Retries {
    fn pause(&mut self, what: &str, cause: impl ToString) {
        let cause = cause.to_string();
        if self.0.as_ref() != Some(&cause) {
            warn!(cause, "{what}, and keeps trying");
        }
        self.0 = Some(cause);
        thread::sleep(PAUSE);
    }
}

fn span_of(Call { task, sector: SectorId { miner, number }, id }: Call) -> Span {
    info_span!("call", method = task.method(), miner, sector = number, %id)
}

impl Worker {
    /// Takes up the calls that an earlier process left.
    pub fn resume(self: &Arc<Self>) -> io::Result<()> {
        self.calls.recover()?.into_iter().try_for_each(|call| {
            span_of(call).in_scope(|| info!("resumed"));
            self.spawn(call, Ok(()))
        })
    }

    /// Has the miner call this worker at `url`, and again whenever it has restarted. It returns only
    /// when a token is refused.
    pub fn stay_joined(&self, url: &str) -> Error {
        let (mut joined, mut retries) = (None, Retries::default());
        loop {
            match self.join(url, joined) {
                Ok(session) => {
                    (joined, retries) = (Some(session), Retries::default());
                    thread::sleep(PAUSE);
                }
                Err(NotJoined::Later(error)) => retries.pause("the worker cannot join", error),
                Err(NotJoined::Refused(error)) => return error,
            }
        }
    }

    /// Returns the miner's session, after joining it unless it is `joined`.
    fn join(&self, url: &str, joined: Option<Uuid>) -> Result<Uuid, NotJoined> {
        let session = self.miner.session()?;
        if joined == Some(session) {
            return Ok(session);
        }
        if !self.miner.own_token_is_admin()? {
            return Err(NotJoined::Refused(anyhow!(
                "the token in MINER_API_INFO lacks the permission admin: use `lotus-miner auth api-info --perm admin`"
            )));
        }
        // A worker with a wrong --url would take tasks, and hold them for ever.
        self.service.check().map_err(|error| match error {
            Unproved::Unauthorized(_) => NotJoined::Refused(error.into()),
            _ => NotJoined::Later(error.into()),
        })?;
        self.miner.connect_worker(url)?;
        info!("joined the miner, which calls {url}");
        Ok(session)
    }

    /// Stores a call and starts on it. A fault of its input becomes its result: the miner never
    /// repeats a task whose call itself failed, until it restarts.
    pub(super) fn accept(
        self: &Arc<Self>,
        call: Call,
        request: Result<Vec<u8>, Invalid>,
    ) -> io::Result<()> {
        let stored = request.map_err(CallError::failed).and_then(|request| {
            self.calls.insert(call, &request).map_err(|error| {
                CallError::no_space(format!("the worker cannot store the call: {error}"))
            })
        });
        self.spawn(call, stored).inspect_err(|_| self.calls.remove(call))
    }

    fn spawn(self: &Arc<Self>, call: Call, stored: Result<(), CallError>) -> io::Result<()> {
        let worker = self.clone();
        let run = move || {
            let _span = span_of(call).entered();
            worker.deliver(call, stored.and_then(|()| worker.prove(call)));
        };
        thread::Builder::new().name("call".into()).spawn(run).map(drop)
    }

    /// Waits out every fault of the way to the service, since the miner seals a sector again from
    /// PreCommit1 after its third failed Commit2.
    fn prove(&self, call: Call) -> Result<Vec<u8>, CallError> {
        loop {
            match self.service.prove(|| self.calls.request(call), call.id, Duration::MAX) {
                Err(error @ Unproved::Unauthorized(_)) => {
                    warn!(cause = error.to_string(), "waiting for the service")
                }
                result => return result.map_err(CallError::failed),
            }
            thread::sleep(REFUSED_TOKEN_PAUSE);
        }
    }

    fn deliver(&self, call: Call, result: Result<Vec<u8>, CallError>) {
        let mut retries = Retries::default();
        while let Err(error) = self.miner.deliver(call, &result) {
            retries.pause("the worker cannot deliver the result", error);
        }
        self.calls.remove(call);
        match result {
            Ok(_) => info!("delivered the proof"),
            Err(error) => warn!(cause = error.message, "delivered an error"),
        }
    }
}
