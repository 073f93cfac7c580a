//! A server of JSON on loopback, for the other side of a protocol.

use std::{net::TcpListener, sync::Arc, thread};

use axum::{
    Json, Router,
    body::{Body, to_bytes},
    http::{Request, StatusCode, request::Parts},
};
use serde_json::Value;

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
