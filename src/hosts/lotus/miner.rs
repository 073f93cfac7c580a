//! A client of the miner's JSON-RPC API. Every call blocks.

use std::time::Duration;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use ureq::{
    Agent,
    http::{StatusCode, header},
};
use uuid::Uuid;

use super::{
    ApiInfo,
    call::{Call, CallError},
};

const CALL_TIME: Duration = Duration::from_secs(30);

/// The miner's errors for a call that has a result already: one that was delivered though the answer
/// was lost, or that of `lotus-miner sealing abort`.
const HAS_RESULT: [&str; 2] = ["already reported", "already has a response"];

#[derive(Debug, thiserror::Error)]
pub enum MinerError {
    #[error("cannot reach the miner at {url}: {cause}")]
    Unreachable { url: String, cause: String },
    #[error("the miner refuses the token in MINER_API_INFO")]
    Unauthorized,
    #[error("the miner answers {method} with: {message}")]
    Answered { method: String, message: String },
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
}

impl Miner {
    pub fn new(api: ApiInfo) -> Self {
        let config = Agent::config_builder().timeout_global(Some(CALL_TIME));
        Self { agent: config.http_status_as_error(false).proxy(None).build().into(), api }
    }

    fn call<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T, MinerError> {
        let ApiInfo { token, url } = &self.api;
        let unreachable = |cause: String| MinerError::Unreachable { url: url.clone(), cause };
        let name = format!("Filecoin.{method}");
        let request = json!({"jsonrpc": "2.0", "id": 1, "method": name, "params": params});
        let post = self.agent.post(url).header(header::AUTHORIZATION, format!("Bearer {token}"));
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

    /// An id that changes when the miner restarts.
    pub(super) fn session(&self) -> Result<Uuid, MinerError> {
        self.call("Session", json!([]))
    }

    /// Whether the miner made this token, with the permission `admin`.
    pub(super) fn is_admin(&self, token: &str) -> Result<bool, MinerError> {
        match self.call::<Option<Vec<String>>>("AuthVerify", json!([token])) {
            Ok(permissions) => Ok(permissions.iter().flatten().any(|name| name == "admin")),
            Err(MinerError::Answered { .. }) => Ok(false),
            Err(other) => Err(other),
        }
    }

    pub(super) fn own_token_is_admin(&self) -> Result<bool, MinerError> {
        self.is_admin(&self.api.token)
    }

    /// Returns once the miner has called the worker at `url`, and added it.
    pub(super) fn connect_worker(&self, url: &str) -> Result<(), MinerError> {
        self.call::<Value>("WorkerConnect", json!([url])).map(drop)
    }

    /// Succeeds if the miner then has a result for the call.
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
