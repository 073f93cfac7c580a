//! The part of Lotus's worker API that the miner calls, as JSON-RPC over HTTP.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::State,
    http::{HeaderMap, StatusCode, header},
    routing::post,
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tokio::{task::spawn_blocking, time::sleep};
use uuid::Uuid;

use super::{
    Worker,
    call::{Call, SectorRef, Task, parameter},
};
use crate::filecoin::json;

/// 1.7.0, with a byte for each part. The miner requires its own major and minor version.
const API_VERSION: u32 = 0x01_07_00;
/// A 64 GiB non-interactive PoRep is about 0.9 GB.
const MAX_BODY_BYTES: usize = 2 << 30;
/// Between two tries to have the miner check a token.
const TOKEN_PAUSE: Duration = Duration::from_millis(500);

/// JSON-RPC's error codes.
const PARSE_ERROR: i32 = -32700;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
/// What Lotus's own methods fail with.
const METHOD_FAILED: i32 = 1;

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
    let exchange = worker.calls.begin_request();
    authorize(&worker, &headers).await?;
    let body = to_bytes(body, MAX_BODY_BYTES).await;
    let body =
        body.map_err(|error| (StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
    let (response, waits_for_quiet) =
        blocking(&worker, move |worker| respond(worker, &body)).await?;
    drop(exchange);
    if waits_for_quiet {
        worker.wait_quiet().await;
    }
    Ok(Json(response))
}

async fn blocking<T: Send + 'static>(
    worker: &Arc<Worker>,
    work: impl FnOnce(&Arc<Worker>) -> T + Send + 'static,
) -> Result<T, HttpError> {
    let worker = worker.clone();
    let done = spawn_blocking(move || work(&worker)).await;
    done.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Only the miner knows its tokens. While its API is down, a request with a token that it has not
/// vouched for yet is held, since a refusal would fail the task.
async fn authorize(worker: &Arc<Worker>, headers: &HeaderMap) -> Result<(), HttpError> {
    let refusal =
        || (StatusCode::UNAUTHORIZED, "this worker needs an admin token of its miner".to_owned());
    let value = headers.get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = value.and_then(|value| value.strip_prefix("Bearer ")).ok_or_else(refusal)?;
    loop {
        let token = token.to_owned();
        match blocking(worker, move |worker| worker.miner.is_admin(&token)).await? {
            Ok(is_admin) => return is_admin.then_some(()).ok_or_else(refusal),
            Err(_) => sleep(TOKEN_PAUSE).await,
        }
    }
}

/// The response, and whether it is that of `WaitQuiet`, which the caller holds back.
fn respond(worker: &Arc<Worker>, body: &[u8]) -> (Value, bool) {
    let (id, result, waits_for_quiet) = match json::value::<Request>("the request", body) {
        Ok(Request { id, method, .. }) if method == "Filecoin.WaitQuiet" => {
            (id, Ok(Value::Null), true)
        }
        Ok(Request { id, method, params }) => {
            (id, dispatch(worker, &method, &params.unwrap_or_default()), false)
        }
        Err(error) => (Value::Null, Err((PARSE_ERROR, error.to_string())), false),
    };
    let response = match result {
        Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        Err((code, message)) => {
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
        }
    };
    (response, waits_for_quiet)
}

fn dispatch(worker: &Arc<Worker>, method: &str, params: &[&RawValue]) -> Result<Value, RpcError> {
    let Worker { availability, description, .. } = &**worker;
    let failed = |cause: &str| (METHOD_FAILED, cause.to_owned());
    Ok(match method.strip_prefix("Filecoin.").unwrap_or_default() {
        "Version" => {
            worker.was_asked_version.store(true, Ordering::SeqCst);
            API_VERSION.into()
        }
        "Session" => {
            availability.heartbeat().map(|()| json!(description.session())).map_err(failed)?
        }
        "ProcessSession" => json!(description.session()),
        "TaskTypes" => {
            let tasks = availability.offer().map_err(failed)?;
            tasks.into_iter().map(|task| (task.task_type(), json!({}))).collect()
        }
        "Enabled" => availability.is_enabled().into(),
        "SetEnabled" => {
            availability.set_enabled(first_parameter("enabled", params)?);
            // The miner may just have been offered tasks, which `WaitQuiet` must wait for.
            worker.calls.stir();
            Value::Null
        }
        "Paths" => json!([]),
        "Info" => description.info(),
        name => match Task::of_method(name) {
            Some(task) => json!(start(worker, task, params)?),
            None => return Err((METHOD_NOT_FOUND, format!("method '{method:.80}' not found"))),
        },
    })
}

fn first_parameter<'a, T: Deserialize<'a>>(
    name: &str,
    params: &[&'a RawValue],
) -> Result<T, RpcError> {
    let first = params.first().ok_or_else(|| (INVALID_PARAMS, format!("{name} is missing")))?;
    parameter(name, first).map_err(|error| (INVALID_PARAMS, error.to_string()))
}

fn start(worker: &Arc<Worker>, task: Task, params: &[&RawValue]) -> Result<Call, RpcError> {
    let sector: SectorRef = first_parameter("the sector", params)?;
    let call = Call { task, sector: sector.id, id: Uuid::new_v4() };
    worker.accept(call, task.request(sector, &params[1..]));
    Ok(call)
}
