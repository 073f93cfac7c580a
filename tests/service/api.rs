//! Routes, statuses and the queue.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
};

use serde_json::{Value, json};

use crate::support::{Server, sample, stalled_keys, until};

/// Run with `UPDATE_OPENAPI=1` to rewrite the file.
#[test]
fn the_committed_openapi_document_is_the_served_one() {
    let (served, path) = (Server::start(&[]).get("/openapi.json").body, "openapi/openapi.json");
    if std::env::var_os("UPDATE_OPENAPI").is_some() {
        fs::write(path, format!("{served:#}\n")).unwrap();
    }
    assert_eq!(serde_json::from_slice::<Value>(&fs::read(path).unwrap()).unwrap(), served);
}

/// Generators of clients, such as openapi-python-client, read JSON into a model and `text/*` as a string.
#[test]
fn every_answer_has_a_form_that_a_generated_client_reads() {
    let server = Server::start(&[]);
    let document = server.get("/openapi.json").body;
    let values = |map: &Value| map.as_object().unwrap().values().cloned().collect::<Vec<_>>();
    let operations = values(&document["paths"]).into_iter().flat_map(|path| values(&path));
    for answer in operations.flat_map(|operation| values(&operation["responses"])) {
        let is_read = |(name, form): (&String, &Value)| {
            name.ends_with("json")
                || (name.starts_with("text/") && form["schema"]["type"] == "string")
        };
        assert!(answer["content"].as_object().unwrap().iter().any(is_read), "{answer}");
    }
    for (accept, label) in [("*/*", "application/openmetrics-text"), ("text/plain", "text/plain")] {
        let answer = server.call("GET", "/metrics", &[("Accept", accept)], &[]);
        assert!(answer.headers()["content-type"].to_str().unwrap().starts_with(label));
    }
}

#[test]
fn the_status_has_the_version() {
    assert_eq!(Server::start(&[]).get("/status").body["version"], env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_job_reports_its_progress_timings_and_trace() {
    let server = Server::start(&[]);
    let accepted = server.post(sample("--kind window_post --sectors 3"));
    assert_eq!(
        accepted.headers["location"],
        format!("/proofs/{}", accepted.body["id"].as_str().unwrap())
    );
    assert!(["queued", "running"].contains(&accepted.body["status"].as_str().unwrap()));
    assert_eq!(accepted.body.get("proof"), Some(&Value::Null));

    let job = server.ended(&accepted);
    assert_eq!(
        (&job["kind"], &job["priority"], &job["error"]),
        (&json!("window_post"), &json!("high"), &Value::Null)
    );
    assert_eq!(job["progress"], json!({"partitions_done": 2, "partitions": 2}));
    let ms = |stage: &str| job["timings"][stage].as_u64().unwrap();
    assert!(ms("total_ms") >= ms("queued_ms").max(ms("verify_ms")), "{job}");
    assert_ne!(u128::from_str_radix(job["trace_id"].as_str().unwrap(), 16).unwrap(), 0);
    until(|| server.spooled() == 0);
}

#[test]
fn other_mistakes_are_problems_too() {
    let (server, id) = (Server::start(&[]), "/proofs/00000000-0000-0000-0000-000000000000");
    let cases = [
        (id, 404, "job_not_found"),
        ("/proofs/7", 404, "job_not_found"),
        ("/nowhere", 404, "route_not_found"),
        (&format!("{id}?wait=-1"), 400, "malformed_request"),
    ];
    for (path, status, code) in cases {
        let answer = server.get(path);
        assert_eq!((answer.status, answer.body["code"].as_str()), (status, Some(code)), "{path}");
    }

    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.write_all(b"POST /proofs HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 3000000000\r\n\r\n").unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 413") && answer.contains("body_too_large"), "{answer}");
}

#[test]
fn a_full_queue_gives_429_and_an_urgent_job_overtakes() {
    let (keys, stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--max-queued=2", "--devices=0"]);
    let mut request = sample("--kind window_post --sectors 2");
    let mut post = |priority: &str| {
        request["priority"] = priority.into();
        server.post(&request)
    };
    let mut accepted = Vec::new();
    for priority in ["low", "low", "low", "critical"] {
        accepted.push(post(priority));
        server.await_running(accepted.last().unwrap());
    }
    accepted.extend([post("low"), post("low")]);
    let refused = post("low");
    assert_eq!((refused.status, refused.body["code"].as_str()), (429, Some("queue_full")));
    assert!(refused.headers.contains_key("retry-after"));

    let event =
        |name: &str, job: usize| format!(",{name},{}", accepted[job].body["id"].as_str().unwrap());
    until(|| server.text("/timeline").matches(&event("GPU_QUEUE", 3)).count() == 2);
    drop(stall);
    let jobs: Vec<Value> = accepted.iter().map(|answer| server.ended(answer)).collect();
    assert!(jobs.iter().all(|job| job["status"] == "succeeded"));
    // Both tasks of the critical job start before any of the job that came before it.
    let timeline = server.text("/timeline");
    let last_of_critical = timeline.rfind(&event("GPU_START", 3)).unwrap();
    assert!(last_of_critical < timeline.find(&event("GPU_START", 2)).unwrap());
}
