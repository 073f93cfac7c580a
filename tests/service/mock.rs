//! A server of JSON on loopback, for the other side of a protocol.

use std::{
    collections::{BTreeSet, VecDeque},
    net::TcpListener,
    sync::Arc,
    thread,
    time::Duration,
};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    http::{Method, Request, StatusCode, request::Parts},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use uuid::Uuid;

/// Serves a router until the tests end.
pub fn serve_on(listener: TcpListener, router: Router) {
    listener.set_nonblocking(true).unwrap();
    thread::spawn(|| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            axum::serve(tokio::net::TcpListener::from_std(listener).unwrap(), router).await
        })
    });
}

/// Returns the port. `answer` gets null for a body that is not JSON, and may block.
pub fn serve_json(answer: impl Fn(Parts, Value) -> (u16, Value) + Send + Sync + 'static) -> u16 {
    let (listener, answer) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(answer));
    let port = listener.local_addr().unwrap().port();
    let handle = move |request: Request<Body>| async move {
        let (head, body) = request.into_parts();
        let body = to_bytes(body, usize::MAX).await.unwrap_or_default();
        let body = serde_json::from_slice(&body).unwrap_or_default();
        let (status, body) = tokio::task::spawn_blocking(move || answer(head, body)).await.unwrap();
        (StatusCode::from_u16(status).unwrap(), Json(body))
    };
    serve_on(listener, Router::new().fallback(handle));
    port
}

/// A status, and a problem's code.
pub type Refusal = (u16, &'static str);

/// A service that gives every request the proof `Bw==`, unless its fields say otherwise.
#[derive(Default)]
pub struct MockService {
    /// Each POST's idempotency key and body.
    pub requests: Vec<(String, Value)>,
    pub jobs: Vec<MockJob>,
    /// How many reads of a job there have been.
    pub reads: usize,
    /// The query of the latest call of `/readyz`.
    pub readiness_query: String,
    /// The kinds that `/readyz` fails for.
    pub unready: Vec<&'static str>,
    /// The answers to every call that needs a token, to every POST, and to every read of a job.
    pub refusal: Option<Refusal>,
    pub post_refusal: Option<Refusal>,
    pub read_refusal: Option<Refusal>,
    /// What the next jobs fail with.
    pub failures: VecDeque<Refusal>,
    /// While this is set, no job ends.
    pub is_held: bool,
    /// The `waiting_for` that a read gives for a job that has not ended.
    pub waiting_for: Value,
}

pub struct MockJob {
    id: Uuid,
    key: String,
    kind: Value,
    failure: Option<Refusal>,
    has_ended: bool,
}

fn problem((status, code): Refusal) -> (u16, Value) {
    (status, json!({"title": "", "status": status, "code": code, "detail": "the mock says so"}))
}

impl MockService {
    pub fn start() -> (String, Arc<Mutex<Self>>) {
        let state = Arc::<Mutex<Self>>::default();
        let shared = state.clone();
        let port = serve_json(move |head, body| {
            let (status, body) = shared.lock().answer(&head, body);
            if head.method == Method::GET && body["status"] == "queued" {
                // In place of the wait that the read asks for.
                thread::sleep(Duration::from_millis(20));
            }
            (status, body)
        });
        (format!("http://127.0.0.1:{port}"), state)
    }

    /// The idempotency keys of the POSTs, without repeats.
    pub fn keys(&self) -> BTreeSet<String> {
        self.requests.iter().map(|(key, _)| key.clone()).collect()
    }

    fn answer(&mut self, head: &Parts, body: Value) -> (u16, Value) {
        if head.uri.path() == "/readyz" {
            self.readiness_query = head.uri.query().unwrap().into();
            let is_unready = self.unready.iter().any(|kind| self.readiness_query.contains(kind));
            return if is_unready { problem((503, "not_ready")) } else { (200, json!("ok")) };
        }
        let answer = match (self.refusal, &head.method) {
            (Some(refusal), _) => Err(refusal),
            (None, &Method::POST) => self.post(head, body).map(|index| (202, index)),
            (None, &Method::GET) => self.read(head).map(|index| (200, index)),
            (None, _) => Err((404, "job_not_found")),
        };
        answer.map_or_else(problem, |(status, index)| (status, self.show(index, status == 200)))
    }

    fn post(&mut self, head: &Parts, body: Value) -> Result<usize, Refusal> {
        let key = head.headers["idempotency-key"].to_str().unwrap().to_owned();
        let kind = body["kind"].clone();
        self.requests.push((key.clone(), body));
        self.post_refusal.map_or(Ok(()), Err)?;
        Ok(self.jobs.iter().position(|job| job.key == key).unwrap_or_else(|| {
            let (id, failure) = (Uuid::new_v4(), self.failures.pop_front());
            self.jobs.push(MockJob { id, key, kind, failure, has_ended: false });
            self.jobs.len() - 1
        }))
    }

    fn read(&mut self, head: &Parts) -> Result<usize, Refusal> {
        self.reads += 1;
        self.read_refusal.map_or(Ok(()), Err)?;
        let index = self.jobs.iter().position(|job| head.uri.path().ends_with(&job.id.to_string()));
        let index = index.ok_or((404, "job_not_found"))?;
        self.jobs[index].has_ended |= !self.is_held;
        Ok(index)
    }

    fn show(&self, index: usize, is_read: bool) -> Value {
        let MockJob { id, kind, failure, has_ended, .. } = &self.jobs[index];
        let (status, proof, error) = match (has_ended, *failure) {
            (false, _) => ("queued", None, None),
            (true, None) => ("succeeded", Some("Bw=="), None),
            (true, Some(failure)) => ("failed", None, Some(problem(failure).1)),
        };
        json!({
            "id": id, "kind": kind, "miner_id": 1000, "priority": "normal", "durable": true,
            "accepted_at": "2030-01-01T00:00:00Z", "status": status, "proof": proof, "error": error,
            "waiting_for": if *has_ended || !is_read { &Value::Null } else { &self.waiting_for },
            "progress": {"partitions_done": 0, "partitions": 1}, "trace_id": "",
            "timings": {"queued_ms": 0, "parse_ms": 0, "witness_ms": 0, "key_ms": 0,
                        "prove_ms": 0, "verify_ms": 0, "total_ms": 0},
        })
    }
}
