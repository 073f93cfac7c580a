//! Clients that are many, slow or wrong, and a log that nobody reads.

use std::{
    io::{
        ErrorKind::{ConnectionReset, WouldBlock},
        Read, Write,
    },
    net::TcpStream,
    process::Stdio,
    thread,
    time::Duration,
};

use serde_json::json;

use crate::support::{PARAMS, Server, encode, gzip, in_shell, sample, serve, stalled_keys, until};

fn send(server: &Server, bytes: impl AsRef<[u8]>) -> TcpStream {
    let mut stream = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    stream.write_all(bytes.as_ref()).unwrap();
    stream
}

fn post_head(headers: &str) -> Vec<u8> {
    format!("POST /proofs HTTP/1.1\r\nHost: x\r\nConnection: close\r\n{headers}\r\n\r\n").into()
}

/// All that the service sends before it closes the connection.
fn rest(mut stream: &TcpStream) -> String {
    let mut answer = Vec::new();
    stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ConnectionReset);
    }
    String::from_utf8_lossy(&answer).into()
}

#[test]
fn a_full_listener_closes_idle_connections_before_waiting_ones() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--max-connections=8"]);
    let job = server.post(sample("--kind window_post"));
    let mut follower = send(&server, format!("GET {}/events HTTP/1.1\r\n\r\n", job.location()));
    follower.read_exact(&mut [0; 12]).unwrap();
    let silent: Vec<_> = (0..30).map(|_| send(&server, "GET / HTTP/1.1\r\nHost")).collect();
    silent.iter().for_each(|stream| stream.set_nonblocking(true).unwrap());
    let is_open =
        |stream: &&TcpStream| stream.peek(&mut [0]).is_err_and(|why| why.kind() == WouldBlock);
    until(|| silent.iter().filter(is_open).count() < 8);

    let cancel = format!("DELETE {} HTTP/1.1\r\nConnection: close\r\n\r\n", job.location());
    assert!(rest(&send(&server, cancel)).starts_with("HTTP/1.1 200"));
    let mut events = std::io::BufRead::lines(std::io::BufReader::new(follower));
    assert!(events.any(|line| line.unwrap().contains("cancelled")));
}

#[test]
fn idle_connections_are_closed_in_both_protocols() {
    let dir = tempfile::TempDir::new().unwrap();
    let socket = dir.path().join("grpc");
    let server =
        Server::start(&["--idle-timeout=1s", &format!("--grpc-listen=unix:{}", socket.display())]);
    let mut grpc = std::os::unix::net::UnixStream::connect(socket).unwrap();
    grpc.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    let [unfinished, used] =
        ["GET / HTTP/1.1\r\n", "GET /healthz HTTP/1.1\r\n\r\n"].map(|text| send(&server, text));
    assert!(rest(&unfinished).is_empty() && rest(&used).ends_with("ok\n"));
    grpc.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    grpc.read_to_end(&mut Vec::new()).unwrap();
}

#[test]
fn long_polls_leave_the_jobs_their_files() {
    let (keys, stall) = stalled_keys();
    let service = serve(keys.path(), &["--dev-params", "--backend=cpu"]);
    let (server, request) =
        (Server::of(&mut in_shell("ulimit -n 128", &service)), sample("--kind window_post"));
    let jobs = [(); 5].map(|()| server.post(&request));
    let poll = format!("GET {}?wait=1000 HTTP/1.1\r\n\r\n", jobs[4].location());
    let polls: Vec<_> = (0..200).map(|_| send(&server, &poll)).collect();
    drop(stall);
    until(|| server.spooled() == 0);
    drop(polls);
    let list = || rest(&send(&server, "GET /proofs HTTP/1.1\r\nConnection: close\r\n\r\n"));
    until(|| !list().contains("running"));
    assert_eq!(list().matches("succeeded").count(), 5, "{}", list());
}

#[test]
fn slow_senders_and_a_full_queue_keep_no_post_out() {
    let (keys, _stall) = stalled_keys();
    let flags = ["--dev-params", "--devices=0", "--max-uploads=2", "--max-queued=1"];
    let server = Server::with_keys(keys.path(), &flags);
    let drip = [post_head("Content-Length: 9000000"), vec![b' '; 2 << 20]].concat();
    let _dripping = [(); 4].map(|()| send(&server, &drip));
    until(|| server.get("/status").body["uploads"] == 4);

    let window = sample("--kind window_post").to_string() + &" ".repeat(2 << 20);
    (0..3).for_each(|_| server.await_running(&server.post(&window)));
    assert_eq!([(); 2].map(|()| server.post(&window).status), [202, 429]);
    assert_eq!(server.get("/status").body["queued_by_kind"]["window_post"], 1);

    let winning = sample("--kind winning_post").to_string();
    let packed = [gzip(winning.as_bytes()), zstd::encode_all(winning.as_bytes(), 1).unwrap()];
    for (name, body) in ["gzip", "zstd"].into_iter().zip(packed) {
        assert_eq!(server.post_with(&[("Content-Encoding", name)], body).status, 202);
    }
    let chunks = format!("{:x}\r\n{winning}\r\n0\r\n\r\n", winning.len());
    let chunked = send(&server, [post_head("Transfer-Encoding: chunked"), chunks.into()].concat());
    assert!(rest(&chunked).starts_with("HTTP/1.1 202"));
}

#[test]
fn an_upload_has_a_time_limit() {
    let server = Server::start(&["--upload-timeout=1s"]);
    let answer = rest(&send(&server, [post_head("Content-Length: 9000000"), "{".into()].concat()));
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("within 1s"), "{answer}");
    assert_eq!(server.spooled(), 0);
}

#[test]
fn no_input_takes_the_service_past_its_memory_limit() {
    let (keys, _stall) = stalled_keys();
    let flags = ["--dev-params", "--backend=cpu", "--memory-limit=512MiB"];
    let server = Server::with_keys(keys.path(), &flags);
    // Of the limit, this is the jobs' share and the program's. The rest is the CPU prover's.
    let assert_within_limit = |after: &str| {
        until(|| server.get("/status").body["uploads"] == 0);
        let peak = server.get("/status").body["peak_host_bytes"].as_u64().unwrap();
        println!("{peak} bytes after {after}");
        assert!(peak < (128 + 64) << 20);
    };

    let long = "\x7f".repeat(30 << 20);
    let start = r#"{"kind":"porep","registered_proof":5,"miner_id":1,"sector_number":1"#;
    let inner = |json: String| format!(r#"{start},"vanilla_proof":{}}}"#, encode(json));
    let many = |item: &str| vec![item; 200_000].join(",");
    for (body, cause) in [
        (format!(r#"{start},"vanilla_proofs":"{long}"}}"#), "at vanilla_proofs"),
        (format!(r#"{start},"priority":"{long}"}}"#), "at priority"),
        (format!(r#"{start},"{long}":1,"deadline":1}}"#), "a field's name"),
        (format!(r#""{long}""#), "is a JSON string"),
        (inner(format!(r#"{{"seed":"{long}"}}"#)), "has a string of over"),
        (inner(format!(r#"{{"vanilla_proofs":{{"a":[{}]}}}}"#, many("[]"))), "more than 256"),
        (inner(format!(r#"{{"vanilla_proofs":{{{}}}}}"#, many(r#""a":[]"#))), "than one entry"),
    ] {
        let problem = server.refuses(body, "malformed_request", cause);
        assert!(problem.to_string().len() < 1000);
        assert_within_limit(cause);
    }

    let mut bomb = zstd::Encoder::new(Vec::new(), 1).unwrap();
    bomb.window_log(27).unwrap();
    std::io::copy(&mut std::io::repeat(b' ').take(100 << 20), &mut bomb).unwrap();
    let bomb = bomb.finish().unwrap();
    let head = post_head(&format!("Content-Encoding: zstd\r\nContent-Length: {}", bomb.len()));
    for _ in 0..8 {
        let _hangs_up = send(&server, [&head[..], &bomb].concat());
        thread::sleep(Duration::from_millis(30));
    }
    until(|| server.spooled() == 0);
    assert_within_limit("hang-ups");

    let window = sample("--kind window_post --sectors 3000").to_string();
    thread::scope(|scope| {
        for _ in 0..16 {
            scope.spawn(|| {
                let job = server.post_with(&[], &window);
                server.call("DELETE", job.location(), &[], &[]);
            });
        }
    });
    assert_within_limit("large WindowPoSts");
}

#[test]
fn unknown_names_are_pointed_out_and_ignored() {
    let ((keys, _stall), mut request) = (stalled_keys(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    assert!(!server.post(&request).headers.contains_key("warning"));
    (request["priorty"], request["\"\r\né"]) = (json!("low"), json!(1));
    let accepted = server.post(&request);
    let warnings: Vec<_> = accepted.headers.get_all("warning").iter().collect();
    let warnings = format!("{warnings:?}");
    assert!(warnings.contains("priorty is unknown, and was ignored; did you mean priority?"));
    assert!(warnings.contains("the field ???? is unknown"), "{warnings}");

    for (path, hint) in [
        (format!("{}?wiat=1", accepted.location()), "wait?"),
        ("/proofs?miner=1&limit=1".into(), "miner_id?"),
    ] {
        let answer = server.get(&path);
        assert!(answer.status == 200 && answer.headers["warning"].to_str().unwrap().contains(hint));
    }
}

#[test]
fn a_log_that_nobody_reads_drops_lines_and_stops_nothing() {
    let mut command = serve(&PARAMS, &["--dev-params", "--timeline"]);
    let mut server = Server::of(command.env("PROOFD_LOG", "debug").stderr(Stdio::piped()));
    until(|| {
        (0..100).for_each(|_| assert_eq!(server.post("{}").status, 400));
        !server.text("/metrics").contains("proofd_log_lines_dropped_total 0\n")
    });
    assert_eq!(server.prove(sample("--kind window_post")).len(), 192);
    server.signal("TERM");
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn a_workers_lines_are_dropped_and_counted_too() {
    let mut command = serve(&PARAMS, &["--dev-params", "--timeline"]);
    let filter = "proofd::worker=info,proofd::pipeline::refusals=warn";
    let server = Server::of(command.env("PROOFD_LOG", filter).stderr(Stdio::piped()));
    let dropped = || server.metric("proofd_log_lines_dropped_total");
    until(|| {
        (0..100).for_each(|_| assert_eq!(server.post("{}").status, 400));
        dropped() > 0
    });
    // The service's own lines are then those of the timeline, and the worker logs the key's load.
    let (before, job) = (dropped(), server.ended(&server.post(sample("--kind window_post"))));
    let own = || server.text("/timeline").matches(job["id"].as_str().unwrap()).count() as u64;
    until(|| dropped() > before + own());
}
