//! A mock of the part of `lotus-miner` that a worker sees, and `proofd lotus-worker` beside it.

use std::{
    io::{BufRead, BufReader},
    ops::Deref,
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};
use ureq::Agent;
use uuid::Uuid;

use crate::{
    mock::serve_json,
    support::{proofd, until},
};

/// The miner's tokens: the one in `MINER_API_INFO`, the one that it calls with, and a lesser one.
pub const WORKERS_TOKEN: &str = "admin.of.worker";
pub const MINERS_TOKEN: &str = "admin.of.miner";
pub const READERS_TOKEN: &str = "read.only.token";

#[derive(Default)]
pub struct MinerState {
    pub session: Uuid,
    /// The URL of each `WorkerConnect`.
    pub joins: Vec<String>,
    /// The method and the parameters of each result that it has taken.
    pub results: Vec<(String, Value)>,
    /// The error with which it answers a result, in place of taking it.
    pub refusal: Option<&'static str>,
    pub refused: usize,
    /// While this is set, its API answers as a proxy does whose miner is down.
    pub is_down: bool,
    /// How many `AuthVerify` calls have come while it was down.
    pub unverified: usize,
    /// Whether `WorkerConnect` succeeds without a call to the worker, as when another one has its URL.
    pub reaches_another: bool,
    /// How often its scheduler has been woken.
    pub wakes: usize,
    /// What `WorkerJobs` gives.
    pub jobs: Map<String, Value>,
    /// What its index gives for every sector but those that are `unlisted`.
    pub copies: Vec<Value>,
    pub unlisted: Vec<u64>,
    /// The parameters of each `StorageFindSector`.
    pub lookups: Vec<Value>,
    pub index_is_down: bool,
    /// Whether it gets no answer from its storage.
    pub storage_is_down: bool,
}

pub struct Miner {
    port: u16,
    pub state: Arc<Mutex<MinerState>>,
}

fn permissions(token: &str) -> Result<Value, &'static str> {
    match token {
        WORKERS_TOKEN | MINERS_TOKEN => Ok(json!(["read", "write", "sign", "admin"])),
        READERS_TOKEN => Ok(json!(["read"])),
        _ => Err("JWT Verification failed"),
    }
}

fn post(url: &str, authorization: &str, body: impl ToString) -> (u16, Value) {
    let agent: Agent =
        Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
    let post = agent.post(url).header("Authorization", authorization);
    let mut response = post.send(body.to_string()).unwrap();
    let body = serde_json::from_slice(&response.body_mut().read_to_vec().unwrap());
    (response.status().as_u16(), body.unwrap_or_default())
}

impl MinerState {
    fn answer(&mut self, method: &str, params: &Value) -> Result<Value, &'static str> {
        match method {
            "Filecoin.Session" => return Ok(json!(self.session)),
            "Filecoin.AuthVerify" => return permissions(params[0].as_str().unwrap()),
            "Filecoin.ActorAddress" => return Ok(json!("f01000")),
            "Filecoin.ActorSectorSize" if params[0] == "f01000" => return Ok(json!(2048)),
            "Filecoin.WorkerJobs" => return Ok(json!(self.jobs)),
            "Filecoin.StorageFindSector" if self.index_is_down => return Err("the index is down"),
            "Filecoin.StorageFindSector" => {
                self.lookups.push(params.clone());
                let is_listed = !self.unlisted.iter().any(|&number| params[0]["Number"] == number);
                return Ok(json!(is_listed.then_some(&self.copies)));
            }
            "Filecoin.StorageStat" if self.storage_is_down => return Err("all endpoints failed"),
            "Filecoin.StorageStat" => return Ok(json!({})),
            "Filecoin.SealingSchedDiag" => self.wakes += usize::from(params[0] == true),
            "Filecoin.WorkerConnect" => self.joins.push(params[0].as_str().unwrap().into()),
            _ => match self.refusal {
                Some(message) => {
                    self.refused += 1;
                    return Err(message);
                }
                None => self.results.push((method.into(), params.clone())),
            },
        }
        Ok(Value::Null)
    }
}

impl Miner {
    pub fn start() -> Self {
        let state = Arc::<Mutex<MinerState>>::default();
        let shared = state.clone();
        let port = serve_json(move |head, call| {
            assert_eq!(head.uri, "/rpc/v0");
            let token = head.headers["authorization"].to_str().unwrap().strip_prefix("Bearer ");
            if permissions(token.unwrap()).is_err() {
                return (401, Value::Null);
            }
            let method = call["method"].as_str().unwrap();
            if shared.lock().is_down {
                shared.lock().unverified += usize::from(method == "Filecoin.AuthVerify");
                return (502, Value::Null);
            }
            if method == "Filecoin.WorkerConnect" && !shared.lock().reaches_another {
                let version = json!({"method": "Filecoin.Version"});
                post(
                    call["params"][0].as_str().unwrap(),
                    &format!("Bearer {MINERS_TOKEN}"),
                    version,
                );
            }
            let mut response = json!({"jsonrpc": "2.0", "id": call["id"]});
            match shared.lock().answer(method, &call["params"]) {
                Ok(result) => response["result"] = result,
                Err(message) => response["error"] = json!({"code": 1, "message": message}),
            }
            (200, response)
        });
        Self { port, state }
    }

    pub fn api_info(&self, token: &str) -> String {
        format!("{token}:/ip4/127.0.0.1/tcp/{}/http", self.port)
    }

    pub fn worker_command(&self, service: &str, data: &Path) -> Command {
        self.worker_command_at("127.0.0.1:0", service, data)
    }

    pub fn worker_command_at(&self, listen: &str, service: &str, data: &Path) -> Command {
        let mut command = proofd();
        command.args(["lotus-worker", "--listen", listen, "--url", service, "--data-dir"]);
        command.arg(data).env("MINER_API_INFO", self.api_info(WORKERS_TOKEN));
        command.env("PROOFD_LOG", "error");
        command
    }

    /// Starts a worker, and waits until it has joined.
    pub fn joined_by(&self, command: &mut Command) -> Worker {
        let before = self.state.lock().joins.len();
        let worker = Worker::start(command);
        until(|| self.state.lock().joins.len() > before);
        worker
    }

    /// How often a session has joined.
    pub fn joins_of(&self, session: &Endpoint) -> usize {
        self.state.lock().joins.iter().filter(|url| **url == session.url).count()
    }

    pub fn has_result_of(&self, call: &Value) -> bool {
        self.state.lock().results.iter().any(|found| found.1[0] == *call)
    }

    /// The method and the parameters of the call that brings this call's result.
    pub fn result_of(&self, call: &Value) -> (String, Value) {
        let find = || self.state.lock().results.iter().find(|found| found.1[0] == *call).cloned();
        until(|| find().is_some());
        find().unwrap()
    }
}

/// A worker's process. It also stands for its session for sealing.
pub struct Worker {
    sealing: Endpoint,
    pub process: Child,
}

/// Where the miner calls one session.
pub struct Endpoint {
    pub url: String,
}

impl Deref for Worker {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.sealing
    }
}

impl Worker {
    pub fn start(command: &mut Command) -> Self {
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let url = format!("{}/rpc/v0", line.strip_prefix("listening on ").unwrap());
        Self { sealing: Endpoint { url }, process }
    }

    /// Its `HOST:PORT`.
    pub fn address(&self) -> String {
        self.url.replace("http://", "").replace("/rpc/v0", "")
    }

    /// The session under this path.
    pub fn at(&self, path: &str) -> Endpoint {
        Endpoint { url: format!("http://{}{path}/rpc/v0", self.address()) }
    }

    pub fn get(&self, path: &str) -> String {
        let agent: Agent = Agent::config_builder().proxy(None).build().into();
        let response = agent.get(format!("http://{}{path}", self.address())).call();
        response.unwrap().body_mut().read_to_string().unwrap()
    }
}

impl Endpoint {
    /// The status, and the body if it is JSON.
    pub fn post(&self, authorization: &str, body: impl ToString) -> (u16, Value) {
        post(&self.url, authorization, body)
    }

    /// The whole response to a call of the miner's.
    pub fn response(&self, method: &str, params: Value) -> Value {
        let method = format!("Filecoin.{method}");
        let request = json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params});
        let (status, response) = self.post(&format!("Bearer {MINERS_TOKEN}"), request);
        assert_eq!(
            (status, &response["jsonrpc"], &response["id"]),
            (200, &json!("2.0"), &json!(7))
        );
        response
    }

    #[track_caller]
    pub fn call(&self, method: &str, params: Value) -> Value {
        let mut response = self.response(method, params);
        assert!(response.get("error").is_none(), "{response}");
        response["result"].take()
    }

    #[track_caller]
    pub fn error(&self, method: &str, params: Value) -> Value {
        let mut response = self.response(method, params);
        assert!(response.get("result").is_none(), "{response}");
        response["error"].take()
    }

    #[track_caller]
    pub fn fails(&self, method: &str, params: Value, code: i32, cause: &str) {
        let error = self.error(method, params);
        let message = error["message"].as_str().unwrap();
        assert!(error["code"] == code && message.contains(cause), "{cause}: {error}");
    }

    /// Whether the heartbeat succeeds.
    pub fn is_well(&self) -> bool {
        self.response("Session", json!([])).get("error").is_none()
    }

    pub fn session_id(&self) -> Value {
        self.call("ProcessSession", json!([]))
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
