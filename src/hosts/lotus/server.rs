//! The part of Lotus's worker API that the miner calls, as JSON-RPC over HTTP.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::State,
    http::{HeaderMap, StatusCode, header},
    routing::post,
};
use serde::Deserialize;
use serde_json::{Map, Value, json, value::RawValue};
use tokio::task::spawn_blocking;
use uuid::Uuid;

use super::{
    Worker,
    call::{Call, SectorRef, Task, parameter},
};
use crate::filecoin::{Kind, json};

/// 1.7.0, with a byte for each part. The miner requires its own major and minor version.
const API_VERSION: u32 = 0x01_07_00;
/// A 64 GiB non-interactive PoRep is about 0.9 GB.
const MAX_BODY_BYTES: usize = 2 << 30;
/// No task is said to take any of it, but the miner divides by a worker's memory.
const NOMINAL_MEMORY_BYTES: u64 = 1 << 30;

/// JSON-RPC's error codes.
const PARSE_ERROR: i32 = -32700;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
const INTERNAL_ERROR: i32 = -32603;

#[derive(Deserialize)]
struct Request<'a> {
    #[serde(default)]
    id: Value,
    method: String,
    #[serde(borrow)]
    params: Option<Vec<&'a RawValue>>,
}

/// A JSON-RPC error's code and message.
type RpcError = (i32, String);
/// An answer below JSON-RPC.
type HttpError = (StatusCode, String);

pub fn router(worker: Arc<Worker>) -> Router {
    Router::new().route("/rpc/v0", post(handle)).with_state(worker)
}

async fn handle(
    State(worker): State<Arc<Worker>>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, HttpError> {
    authorize(worker.clone(), &headers).await?;
    let body = to_bytes(body, MAX_BODY_BYTES).await;
    let body =
        body.map_err(|error| (StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
    blocking(move || Json(respond(&worker, &body))).await
}

async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, HttpError> {
    let done = spawn_blocking(work).await;
    done.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Only the miner knows its tokens, so it is asked about each.
async fn authorize(worker: Arc<Worker>, headers: &HeaderMap) -> Result<(), HttpError> {
    let refusal =
        || (StatusCode::UNAUTHORIZED, "this worker needs an admin token of its miner".to_owned());
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = value.and_then(|value| value.strip_prefix("Bearer ")).ok_or_else(refusal)?;
    let token = token.to_owned();
    match blocking(move || worker.miner.is_admin(&token)).await? {
        Ok(true) => Ok(()),
        Ok(false) => Err(refusal()),
        Err(_) => Err((StatusCode::SERVICE_UNAVAILABLE, "the miner cannot check the token".into())),
    }
}

fn respond(worker: &Arc<Worker>, body: &[u8]) -> Value {
    let (id, result) = match json::value::<Request>("the request", body) {
        Ok(Request { id, method, params }) => {
            (id, dispatch(worker, &method, &params.unwrap_or_default()))
        }
        Err(error) => (Value::Null, Err((PARSE_ERROR, error.to_string()))),
    };
    match result {
        Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        Err((code, message)) => {
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
        }
    }
}

fn dispatch(worker: &Arc<Worker>, method: &str, params: &[&RawValue]) -> Result<Value, RpcError> {
    Ok(match method.strip_prefix("Filecoin.").unwrap_or_default() {
        "Version" => API_VERSION.into(),
        "Session" | "ProcessSession" => json!(worker.session),
        "Enabled" => true.into(),
        "TaskTypes" => for_each_task(&json!({})),
        "Paths" => json!([]),
        "Info" => info(worker),
        name => match Task::of_method(name) {
            Some(task) => json!(start(worker, task, params)?),
            None => return Err((METHOD_NOT_FOUND, format!("method '{method:.80}' not found"))),
        },
    })
}

fn start(worker: &Arc<Worker>, task: Task, params: &[&RawValue]) -> Result<Call, RpcError> {
    let [sector, rest @ ..] = params else {
        return Err((INVALID_PARAMS, "the sector is missing".into()));
    };
    let sector: SectorRef =
        parameter("the sector", sector).map_err(|error| (INVALID_PARAMS, error.to_string()))?;
    let call = Call { task, sector: sector.id, id: Uuid::new_v4() };
    let accepted = worker.accept(call, task.request(sector, rest));
    accepted.map_err(|error| (INTERNAL_ERROR, format!("cannot start the call: {error}")))?;
    Ok(call)
}

fn for_each_task(value: &Value) -> Value {
    Task::ALL.into_iter().map(|task| (task.task_type(), value.clone())).collect()
}

/// By the miner's own table, one 32 GiB task takes up to 150 GiB and a whole GPU. Here a task takes one
/// "CPU" and nothing else, so the CPUs are the number of tasks at once, of both types together.
fn info(worker: &Worker) -> Value {
    let one_task = json!({
        "MinMemory": 0, "MaxMemory": 0, "BaseMinMemory": 0, "GPUUtilization": 0,
        "MaxParallelism": 1, "MaxParallelismGPU": 0, "MaxConcurrent": 0,
    });
    let by_seal_type: Map<_, _> =
        Kind::Porep.types().map(|seal| (seal.number().to_string(), one_task.clone())).collect();
    json!({
        "Hostname": worker.name,
        "IgnoreResources": false,
        "Resources": {
            "MemPhysical": NOMINAL_MEMORY_BYTES, "MemUsed": 0, "MemSwap": 0, "MemSwapUsed": 0,
            "CPUs": worker.max_tasks, "GPUs": [], "Resources": for_each_task(&by_seal_type.into()),
        },
    })
}
