//! A client of the miner's JSON-RPC API. Every call blocks.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    time::Duration,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::ValueEnum;
use parking_lot::Mutex;
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use ureq::{
    Agent,
    http::{StatusCode, header},
};
use uuid::Uuid;

use super::{
    ApiInfo,
    agent::agent,
    call::{Call, CallError, SealingTask, SectorId, task_type},
};
use crate::{filecoin::SectorSize, secrets::masked_url};

const CALL_TIME: Duration = Duration::from_secs(30);
/// The time limit of a call that asks only whether something can be used.
pub const PROBE_TIME: Duration = Duration::from_secs(5);

/// Lotus's `SectorFileType` for a replica with its cache, as sealed and as SnapDeals has updated it.
const SEALED_FILES: u8 = 2 | 4;
const UPDATED_FILES: u8 = 8 | 16;

/// The miner's errors for a call that has a result already: one that was delivered though the answer
/// was lost, or that of `lotus-miner sealing abort`.
const HAS_RESULT: [&str; 2] = ["already reported", "already has a response"];

#[derive(Debug, thiserror::Error)]
pub enum MinerError {
    #[error("cannot reach the miner at {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("the miner refuses the token in MINER_API_INFO, or in its section's api_info")]
    Unauthorized,
    #[error(
        "the miner's token lacks the permission admin: use `lotus-miner auth api-info --perm admin`"
    )]
    NotAdmin,
    #[error("the miner answers {method} with: {message}")]
    Answered { method: String, message: String },
}

impl MinerError {
    pub fn needs_other_token(&self) -> bool {
        matches!(self, Self::Unauthorized | Self::NotAdmin)
    }
}

/// Lotus's `WorkerJob`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct WorkerJob {
    #[serde(rename = "ID")]
    call: CallId,
    task: String,
    /// Zero once the worker has answered the call.
    run_wait: i64,
}

#[derive(Deserialize)]
struct CallId {
    #[serde(rename = "Sector")]
    sector: SectorId,
    #[serde(rename = "ID")]
    id: Uuid,
}

/// Lotus's `SectorStorageInfo`.
#[derive(Deserialize)]
struct StorageInfo {
    #[serde(rename = "ID")]
    id: String,
    #[serde(rename = "BaseURLs")]
    base_urls: Option<Vec<String>>,
}

/// Where a copy of a sector can be asked for.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Location {
    /// The storage's id, as `lotus-miner storage list` shows it.
    pub storage_id: String,
    /// The URL of one of the servers that have that storage.
    pub url: String,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&masked_url(&self.url))
    }
}

#[derive(Deserialize)]
struct Response {
    #[serde(default)]
    result: Value,
    error: Option<ResponseError>,
}

#[derive(Deserialize)]
struct ResponseError {
    message: String,
}

pub struct Miner {
    agent: Agent,
    api: ApiInfo,
    /// The tokens that the miner has vouched for, so that its calls are taken while its API is down.
    admin_tokens: Mutex<HashSet<String>>,
}

impl Miner {
    pub fn new(api: ApiInfo) -> Self {
        Self { agent: agent(), api, admin_tokens: Mutex::default() }
    }

    /// The admin token, which the miner's storage takes too.
    pub(super) fn token(&self) -> &str {
        &self.api.token
    }

    fn call<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, MinerError> {
        self.call_within(CALL_TIME, method, params)
    }

    fn call_within<T: DeserializeOwned>(
        &self,
        limit: Duration,
        method: &str,
        params: Value,
    ) -> Result<T, MinerError> {
        let ApiInfo { token, url } = &self.api;
        let unreachable = |cause: String| MinerError::Unreachable { url: masked_url(url), cause };
        let name = format!("Filecoin.{method}");
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": name, "params": params});
        let post = self.agent.post(url).header(header::AUTHORIZATION, format!("Bearer {token}"));
        let post = post.config().timeout_global(Some(limit)).build();
        let (status, body) = (post.content_type("application/json").send(request.to_string()))
            .and_then(|mut got| Ok((got.status(), got.body_mut().read_to_vec()?)))
            .map_err(|error| unreachable(error.to_string()))?;
        if status == StatusCode::UNAUTHORIZED {
            return Err(MinerError::Unauthorized);
        }
        let foreign = || unreachable(format!("it does not answer as Lotus does ({status})"));
        match serde_json::from_slice(&body).map_err(|_| foreign())? {
            Response { error: Some(ResponseError { message }), .. } => {
                Err(MinerError::Answered { method: method.into(), message })
            }
            Response { result, .. } if status.is_success() => {
                serde_json::from_value(result).map_err(|_| foreign())
            }
            _ => Err(foreign()),
        }
    }

    /// Asks for the id of the miner's process, which changes when the miner restarts.
    pub(super) fn session(&self) -> Result<Uuid, MinerError> {
        self.call("Session", json!([]))
    }

    pub(super) fn sector_size(&self) -> Result<SectorSize, MinerError> {
        const METHOD: &str = "ActorSectorSize";
        let address: String = self.call("ActorAddress", json!([]))?;
        let bytes: u64 = self.call(METHOD, json!([address]))?;
        let size = SectorSize::value_variants().iter().find(|size| size.bytes() == bytes);
        size.copied().ok_or_else(|| MinerError::Answered {
            method: METHOD.into(),
            message: format!("{bytes}, which is no sector size"),
        })
    }

    /// Every location that the miner's index has for a sector's files.
    pub(super) fn find(
        &self,
        sector: SectorId,
        is_updated: bool,
        limit: Duration,
    ) -> Result<Vec<Location>, MinerError> {
        let params =
            json!([sector, if is_updated { UPDATED_FILES } else { SEALED_FILES }, 0, false]);
        let found: Option<Vec<StorageInfo>> =
            self.call_within(limit.min(CALL_TIME), "StorageFindSector", params)?;
        let locations = found.into_iter().flatten().flat_map(|StorageInfo { id, base_urls }| {
            let at = move |url: String| Location {
                storage_id: id.clone(),
                url: self.api.storage_url(&url),
            };
            base_urls.into_iter().flatten().map(at)
        });
        Ok(locations.collect())
    }

    /// Succeeds if the index answers.
    pub(super) fn check_index(&self) -> Result<(), MinerError> {
        self.find(SectorId { miner: 0, number: 0 }, false, PROBE_TIME).map(drop)
    }

    /// Whether the miner gets an answer from the storage of a location.
    pub(super) fn reaches(&self, location: &Location) -> bool {
        self.call_within::<Value>(PROBE_TIME, "StorageStat", json!([location.storage_id])).is_ok()
    }

    /// Whether the miner made this token, with the permission `admin`.
    pub(super) fn is_admin(&self, token: &str) -> Result<bool, MinerError> {
        if self.admin_tokens.lock().contains(token) {
            return Ok(true);
        }
        let is_admin = match self.call::<Option<Vec<String>>>("AuthVerify", json!([token])) {
            Ok(permissions) => permissions.iter().flatten().any(|name| name == "admin"),
            Err(MinerError::Answered { .. }) => false,
            Err(other) => return Err(other),
        };
        self.admin_tokens.lock().extend(is_admin.then(|| token.to_owned()));
        Ok(is_admin)
    }

    /// Forgets the tokens that the miner has vouched for. Called after its restart, the only time that
    /// it can revoke any.
    pub(super) fn forget_tokens(&self) {
        self.admin_tokens.lock().clear();
    }

    pub(super) fn check_own_token(&self) -> Result<(), MinerError> {
        self.is_admin(&self.api.token)?.then_some(()).ok_or(MinerError::NotAdmin)
    }

    /// Has the scheduler try to assign its waiting tasks, as `lotus-miner sealing sched-diag --force-sched` does.
    pub(super) fn wake_scheduler(&self) -> Result<(), MinerError> {
        self.call::<Value>("SealingSchedDiag", json!([true])).map(drop)
    }

    /// The calls that the worker with this session has answered, and whose results the miner awaits.
    pub(super) fn awaited_calls(&self, session: Uuid) -> Result<Vec<Call>, MinerError> {
        let mut by_worker: HashMap<Uuid, Vec<WorkerJob>> = self.call("WorkerJobs", json!([]))?;
        let awaited = |WorkerJob { call: CallId { sector, id }, task, run_wait }| {
            let task =
                SealingTask::ALL.into_iter().find(|known| task_type(known.kind()) == task)?;
            (run_wait == 0).then_some(Call { task, sector, id })
        };
        Ok(by_worker.remove(&session).into_iter().flatten().filter_map(awaited).collect())
    }

    /// Returns once the miner has called the worker at `url`, and added it.
    pub(super) fn connect_worker(&self, url: &str) -> Result<(), MinerError> {
        self.call::<Value>("WorkerConnect", json!([url])).map(drop)
    }

    /// Delivers a call's result. Also succeeds if the miner has a result for the call already.
    pub(super) fn deliver(
        &self,
        call: Call,
        result: &Result<Vec<u8>, CallError>,
    ) -> Result<(), MinerError> {
        let proof = result.as_ref().ok().map(|proof| BASE64_STANDARD.encode(proof));
        let params = json!([call, proof, result.as_ref().err()]);
        match self.call::<Value>(&format!("Return{}", call.task.method()), params) {
            Err(MinerError::Answered { message, .. })
                if HAS_RESULT.iter().any(|words| message.contains(words)) =>
            {
                Ok(())
            }
            answer => answer.map(drop),
        }
    }
}
