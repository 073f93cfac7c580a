//! The part of Lotus's worker API that the miner calls, as JSON-RPC over HTTP, and the routes that
//! supervisors poll.

use std::{
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    extract::State,
    http::{HeaderMap, StatusCode, header},
    routing::{get, post},
};
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tokio::{task::spawn_blocking, time::sleep};
use tracing::warn;
use uuid::Uuid;

use super::{
    Families, Scheduler, Worker,
    call::{Call, SealingTask, SectorRef, parameter, task_type},
    metrics::Ending,
    post_call::{PostCall, method_of},
    session::Session,
};
use crate::filecoin::json;

/// The worker API's version, 1.7.0, with a byte for each part. The miner requires its own major and
/// minor version.
const API_VERSION: u32 = 0x01_07_00;
/// A 64 GiB non-interactive PoRep is about 0.9 GB.
const MAX_BODY_BYTES: usize = 2 << 30;
/// A full partition's call is about 0.7 MB.
const MAX_POST_BODY_BYTES: usize = 16 << 20;
const METRICS_FORMAT: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
/// The pause between two tries to have the miner check a token.
const TOKEN_PAUSE: Duration = Duration::from_millis(500);

/// JSON-RPC's error codes.
const PARSE_ERROR: i32 = -32700;
const METHOD_NOT_FOUND: i32 = -32601;
const INVALID_PARAMS: i32 = -32602;
/// The error code that Lotus's own methods fail with.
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
/// An HTTP status and text, for a request that gets no JSON-RPC answer.
type HttpError = (StatusCode, String);

/// How a request is answered: at once, or after some waiting or work.
enum Reply {
    Now(Result<Value, RpcError>),
    /// The answer to `WaitQuiet`.
    WhenQuiet,
    Post(PostCall),
}

/// Routes each session's JSON-RPC endpoint, and `/healthz` and `/metrics`, which need no token.
pub fn router(workers: &[Arc<Worker>], metrics: Families) -> Router {
    let all = workers.to_vec();
    let figures = async move || ([(header::CONTENT_TYPE, METRICS_FORMAT)], metrics.text(&all));
    let mut router =
        Router::new().route("/healthz", get(async || "ok\n")).route("/metrics", get(figures));
    for worker in workers {
        for Session { path, scheduler, .. } in &worker.sessions {
            router = router.route(path, post(handle).with_state((worker.clone(), *scheduler)));
        }
    }
    router
}

async fn handle(
    State((worker, scheduler)): State<(Arc<Worker>, Scheduler)>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Value>, HttpError> {
    let exchange = worker.calls.begin_request();
    authorize(&worker, &headers).await?;
    let most = if scheduler.is_post() { MAX_POST_BODY_BYTES } else { MAX_BODY_BYTES };
    let body = (to_bytes(body, most).await)
        .map_err(|error| (StatusCode::BAD_REQUEST, format!("cannot read the body: {error}")))?;
    let (id, reply) = blocking(&worker, move |worker| respond(worker, scheduler, &body)).await?;
    let result = match reply {
        Reply::Now(result) => result,
        Reply::WhenQuiet => {
            drop(exchange);
            worker.wait_quiet(scheduler).await;
            Ok(Value::Null)
        }
        Reply::Post(call) => {
            let _open = worker.session(scheduler).open_posts.token();
            drop(exchange);
            let answer = worker.answer_post(scheduler, call).await;
            answer.map_err(|error| (METHOD_FAILED, format!("{error:#}")))
        }
    };
    Ok(Json(match result {
        Ok(result) => json!({"jsonrpc": "2.0", "id": id, "result": result}),
        Err((code, message)) => {
            json!({"jsonrpc": "2.0", "id": id, "error": {"code": code, "message": message}})
        }
    }))
}

async fn blocking<T: Send + 'static>(
    worker: &Arc<Worker>,
    work: impl FnOnce(&Arc<Worker>) -> T + Send + 'static,
) -> Result<T, HttpError> {
    let worker = worker.clone();
    let done = spawn_blocking(move || work(&worker)).await;
    done.map_err(|error| (StatusCode::INTERNAL_SERVER_ERROR, error.to_string()))
}

/// Checks that a request has an admin token, which only the miner can tell. While the miner's API is down, a
/// request with a token that it has not vouched for yet is held, since a refusal would fail the task.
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

/// The request's id, and its reply.
fn respond(worker: &Arc<Worker>, scheduler: Scheduler, body: &[u8]) -> (Value, Reply) {
    let Request { id, method, params } = match json::value("the request", body) {
        Ok(request) => request,
        Err(error) => return (Value::Null, Reply::Now(Err((PARSE_ERROR, error.to_string())))),
    };
    let (params, kind) = (params.unwrap_or_default(), scheduler.kinds()[0]);
    let reply = match method.strip_prefix("Filecoin.") {
        Some("WaitQuiet") => Reply::WhenQuiet,
        Some(name) if scheduler.is_post() && name == method_of(kind) => {
            PostCall::parse(kind, &params).map(Reply::Post).unwrap_or_else(|error| {
                warn!(method = name, cause = error.to_string(), "refused a bad call");
                worker.metrics.count_call(kind, Ending::Failed, Duration::ZERO);
                Reply::Now(Err((INVALID_PARAMS, error.to_string())))
            })
        }
        _ => Reply::Now(dispatch(worker, worker.session(scheduler), &method, &params)),
    };
    (id, reply)
}

fn dispatch(
    worker: &Arc<Worker>,
    session: &Session,
    method: &str,
    params: &[&RawValue],
) -> Result<Value, RpcError> {
    let Session { availability, description, scheduler, .. } = session;
    let failed = |cause: &str| (METHOD_FAILED, cause.to_owned());
    Ok(match method.strip_prefix("Filecoin.").unwrap_or_default() {
        "Version" => {
            session.was_asked_version.store(true, Ordering::SeqCst);
            API_VERSION.into()
        }
        "Session" => {
            // The miner may send a PoSt until it has read this heartbeat's failure.
            if scheduler.is_post() && availability.offer().is_err() && availability.is_counted_on()
            {
                worker.calls.stir();
            }
            availability.heartbeat().map(|()| json!(session.id())).map_err(failed)?
        }
        "ProcessSession" => json!(session.id()),
        "TaskTypes" => {
            let kinds = availability.offer().map_err(failed)?;
            kinds.into_iter().map(|kind| (task_type(kind), json!({}))).collect()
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
        name => match SealingTask::of_method(name).filter(|_| !scheduler.is_post()) {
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

fn start(worker: &Arc<Worker>, task: SealingTask, params: &[&RawValue]) -> Result<Call, RpcError> {
    let sector: SectorRef = first_parameter("the sector", params)?;
    let call = Call { task, sector: sector.id, id: Uuid::new_v4() };
    worker.accept(call, task.request(sector, &params[1..]));
    Ok(call)
}
