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
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.write_all(bytes.as_ref()).unwrap();
    stream
}

fn post_head(headers: &str) -> Vec<u8> {
    format!("POST /proofs HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{headers}\r\n\r\n")
        .into()
}

/// All that the service sends before it closes the connection.
fn rest(mut stream: &TcpStream) -> String {
    let mut answer = Vec::new();
    stream.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
    if let Err(error) = stream.read_to_end(&mut answer) {
        assert_eq!(error.kind(), ConnectionReset, "the connection is still open");
    }
    String::from_utf8_lossy(&answer).into()
}

/// Whether the service has neither answered on a connection nor closed it.
fn is_waiting(stream: &TcpStream) -> bool {
    stream.set_nonblocking(true).unwrap();
    stream.peek(&mut [0]).is_err_and(|why| why.kind() == WouldBlock)
}

#[test]
fn a_full_listener_closes_idle_connections_before_waiting_ones() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--max-connections=8"]);
    let job = server.post(sample("--kind window_post"));
    let mut follower = send(&server, format!("GET {}/events HTTP/1.1\r\n\r\n", job.location()));
    follower.read_exact(&mut [0; 12]).unwrap();
    let silent: Vec<_> = (0..30).map(|_| send(&server, "GET / HTTP/1.1\r\nHost")).collect();
    until(|| silent.iter().filter(|stream| is_waiting(stream)).count() < 8);

    let cancel = format!("DELETE {} HTTP/1.1\r\nConnection: close\r\n\r\n", job.location());
    assert!(rest(&send(&server, cancel)).starts_with("HTTP/1.1 200"));
    let mut events = std::io::BufRead::lines(std::io::BufReader::new(follower));
    assert!(events.any(|line| line.unwrap().contains("cancelled")));
}

#[test]
fn a_burst_of_connections_waits_for_a_busy_service() {
    let server = Server::start(&[]);
    let address = server.address();
    server.signal("STOP");
    let burst =
        [(); 300].map(|()| TcpStream::connect_timeout(&address, Duration::from_secs(10)).unwrap());
    server.signal("CONT");
    for mut stream in burst {
        stream.write_all(b"GET /healthz HTTP/1.1\r\nConnection: close\r\n\r\n").unwrap();
        assert!(rest(&stream).starts_with("HTTP/1.1 200"));
    }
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
    until(|| {
        ["\"status\":\"queued", "\"status\":\"running"].iter().all(|open| !list().contains(open))
    });
    assert_eq!(list().matches("succeeded").count(), 5, "{}", list());
}

#[test]
fn slow_senders_keep_no_post_out() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--max-uploads=2"]);
    let start = [post_head("Content-Length: 9000000"), br#"{"kind": "porep""#.into()].concat();
    let drip = [start, vec![b' '; 2 << 20]].concat();
    let dripping = [(); 2].map(|()| send(&server, &drip));
    until(|| server.spooled() == 2);

    let window = sample("--kind window_post").to_string() + &" ".repeat(2 << 20);
    let winning = sample("--kind winning_post").to_string();
    let packed = [gzip(winning.as_bytes()), zstd::encode_all(winning.as_bytes(), 1).unwrap()];
    for (name, body) in ["gzip", "zstd"].into_iter().zip(packed) {
        assert_eq!(server.post_with(&[("Content-Encoding", name)], body).status, 202);
    }
    let chunks = format!("{:x}\r\n{winning}\r\n0\r\n\r\n", winning.len());
    let chunked = send(&server, [post_head("Transfer-Encoding: chunked"), chunks.into()].concat());
    assert!(rest(&chunked).starts_with("HTTP/1.1 202"));
    assert_eq!(server.post(&window).status, 202);
    assert!(dripping.iter().all(is_waiting), "a PoSt waited until a slow sender had timed out");
    until(|| server.get("/status").body["uploads"] == 2);
}

#[test]
fn a_queue_full_of_window_posts_takes_a_winning_post() {
    let ((keys, _stall), window) = (stalled_keys(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0", "--max-queued=1"]);
    (0..3).for_each(|_| server.await_running(&server.post(&window)));
    assert_eq!([(); 2].map(|()| server.post(&window).status), [202, 429]);
    assert_eq!(server.post(sample("--kind winning_post")).status, 202);
    assert_eq!(server.get("/status").body["queued_by_kind"]["window_post"], 1);
}

#[test]
fn an_upload_has_a_time_limit() {
    let server = Server::start(&["--upload-timeout=1s"]);
    let answer = rest(&send(&server, [post_head("Content-Length: 9000000"), "{".into()].concat()));
    assert!(answer.starts_with("HTTP/1.1 408") && answer.contains("within 1s"), "{answer}");
    until(|| server.spooled() == 0);
}

/// Runs clients against a service of 512 MiB whose prover is stalled.
fn with_memory_limit(clients: impl FnOnce(&Server)) {
    let (keys, _stall) = stalled_keys();
    let flags = ["--dev-params", "--backend=cpu", "--memory-limit=512MiB"];
    clients(&Server::with_keys(keys.path(), &flags));
}

#[track_caller]
fn assert_within_limit(server: &Server, after: &str) {
    until(|| server.spooled() == 0);
    let peak = server.get("/status").body["peak_host_bytes"].as_u64().unwrap();
    // Of the limit, this is the jobs' share and the program's. The rest is the CPU prover's.
    assert!(peak < (128 + 64) << 20, "{} MiB after {after}", peak >> 20);
}

#[test]
fn no_json_takes_the_service_past_its_memory_limit() {
    let long = "\x7f".repeat(30 << 20);
    let start = r#"{"kind":"porep","registered_proof":5,"miner_id":1,"sector_number":1"#;
    let inner = |json: String| format!(r#"{start},"vanilla_proof":{}}}"#, encode(json));
    let many = |item: &str| vec![item; 200_000].join(",");
    let cases = [
        (format!(r#"{start},"vanilla_proofs":"{long}"}}"#), "at vanilla_proofs"),
        (format!(r#"{start},"priority":"{long}"}}"#), "at priority"),
        (format!(r#"{start},"{long}":1,"deadline":1}}"#), "a field's name"),
        (format!(r#""{long}""#), "is a JSON string"),
        (inner(format!(r#"{{"seed":"{long}"}}"#)), "has a string of over"),
        (inner(format!(r#"{{"vanilla_proofs":{{"a":[{}]}}}}"#, many("[]"))), "more than 256"),
        (inner(format!(r#"{{"vanilla_proofs":{{{}}}}}"#, many(r#""a":[]"#))), "than one entry"),
    ];
    with_memory_limit(|server| {
        for (body, cause) in cases {
            let problem = server.problem(body);
            assert_within_limit(server, cause);
            let text = problem.to_string();
            assert!(text.len() < 1000 && text.contains(cause), "{text:.1000}");
            assert_eq!(problem["code"], "malformed_request");
        }
    });
}

#[test]
fn hang_ups_while_bodies_are_unpacked_stay_within_the_memory_limit() {
    let mut bomb = zstd::Encoder::new(Vec::new(), 1).unwrap();
    bomb.window_log(27).unwrap();
    std::io::copy(&mut std::io::repeat(b' ').take(100 << 20), &mut bomb).unwrap();
    let bomb = bomb.finish().unwrap();
    let head = post_head(&format!("Content-Encoding: zstd\r\nContent-Length: {}", bomb.len()));
    with_memory_limit(|server| {
        for _ in 0..8 {
            let _hangs_up = send(server, [&head[..], &bomb].concat());
            thread::sleep(Duration::from_millis(30));
        }
        assert_within_limit(server, "hang-ups");
    });
}

#[test]
fn large_window_posts_stay_within_the_memory_limit() {
    let window = sample("--kind window_post --sectors 3000").to_string();
    with_memory_limit(|server| {
        thread::scope(|scope| {
            for _ in 0..16 {
                scope.spawn(|| {
                    let job = server.post_with(&[], &window);
                    server.call("DELETE", job.location(), &[], &[]);
                });
            }
        });
        assert_within_limit(server, "large WindowPoSts");
    });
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
    let refused = [post_head("Content-Length: 2"), "{}".into()].concat();
    let refuse = |count: usize| {
        (0..count).for_each(|_| assert!(rest(&send(&server, &refused)).starts_with("HTTP/1.1 400")))
    };
    // Their lines are more than a pipe holds.
    refuse(1000);
    until(|| {
        refuse(100);
        server.metric("proofd_log_lines_dropped_total") > 0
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
