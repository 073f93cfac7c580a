//! A server of JSON on loopback, for the other side of a protocol.

use std::{net::TcpListener, sync::Arc, thread};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode, request::Parts},
};
use parking_lot::Mutex;
use serde_json::{Value, json};
use uuid::Uuid;

/// Serves a router until the tests end.
fn serve_on(listener: TcpListener, router: Router) {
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

/// A service that gives every request the proof `Bw==`, and keeps the requests.
#[derive(Default)]
pub struct MockService {
    /// Each one's idempotency key and body.
    pub requests: Vec<(String, Value)>,
    pub is_full: bool,
}

impl MockService {
    pub fn start() -> (String, Arc<Mutex<Self>>) {
        let state = Arc::<Mutex<Self>>::default();
        let shared = state.clone();
        let port = serve_json(move |head, body| {
            let Some(key) = head.headers.get("idempotency-key") else { return (200, json!({})) };
            let mut service = shared.lock();
            service.requests.push((key.to_str().unwrap().into(), body));
            if service.is_full {
                return (
                    429,
                    json!({"title": "", "status": 429, "code": "queue_full", "detail": ""}),
                );
            }
            let job = json!({
                "id": Uuid::nil(), "kind": "porep", "miner_id": 1000, "priority": "normal",
                "accepted_at": "2030-01-01T00:00:00Z", "status": "succeeded", "proof": "Bw==",
                "progress": {"partitions_done": 1, "partitions": 1}, "trace_id": "",
                "timings": {"queued_ms": 0, "parse_ms": 0, "witness_ms": 0, "key_ms": 0,
                            "prove_ms": 0, "verify_ms": 0, "total_ms": 0},
            });
            (202, job)
        });
        (format!("http://127.0.0.1:{port}"), state)
    }
}
