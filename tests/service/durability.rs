//! Accepted jobs across kills, stops, a full disk and releases.

use std::{fs, process::Command, thread, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rusqlite::Connection;
use serde_json::{Value, json};

use crate::support::{
    Answer, PARAMS, Server, complaint, in_shell, proofd, sample, serve, stalled_keys, stdout, until,
};

#[test]
fn kills_at_random_moments_lose_no_job_and_end_none_twice() {
    let (mut server, request) = (Server::start(&[]), sample("--kind window_post"));
    let (mut rng, first) = (ChaCha8Rng::seed_from_u64(3), server.post(&request));
    let mut seen = vec![(Some(server.ended(&first)), first)];
    for _ in 0..6 {
        seen.push((None, server.post(&request)));
        thread::sleep(Duration::from_millis(rng.gen_range(0..600)));
        for (end, accepted) in &mut seen {
            let job = server.get(accepted.location()).body;
            *end =
                end.take().or((job["proof"].is_string() && job["durable"] == true).then_some(job));
        }
        fs::write(server.data.path().join("spool/cut-off.request"), "{").unwrap();
        server = server.restarted(&PARAMS);
    }
    for (end, accepted) in &seen {
        let job = server.ended(accepted);
        assert_eq!(
            (&job["status"], &job["trace_id"]),
            (&json!("succeeded"), &accepted.body["trace_id"])
        );
        // Proofs are blinded, so a second end would differ from the first.
        assert!(end.as_ref().is_none_or(|end| *end == job));
    }
    assert_eq!(server.spooled(), 0);
}

#[test]
fn a_job_that_is_running_at_every_crash_fails_in_the_end() {
    let (keys, _stall) = stalled_keys();
    let mut server = Server::with_keys(keys.path(), &["--dev-params"]);
    let accepted = server.post(sample("--kind window_post"));
    for _ in 0..3 {
        until(|| server.get("/proofs?status=running").body["jobs"] != json!([]));
        server = server.restarted(keys.path());
    }
    // From here on each start first goes without the job for a while, and a crash then is not its fault.
    assert!(server.waits(&accepted, "host").contains("stopped 3 times"));
    let data = server.data.clone();
    drop(server);
    let database = Connection::open(data.path().join("jobs.sqlite")).unwrap();
    assert_eq!(database.execute("UPDATE jobs SET starts = 10 WHERE starts = 3", []), Ok(1));
    let server = Server::in_folder(&mut serve(keys.path(), &["--dev-params"]), data);
    let error = &server.ended(&accepted)["error"];
    assert!(error["detail"].as_str().unwrap().contains("stopped 10 times"), "{error}");
}

#[test]
fn the_drain_is_bounded() {
    let (keys, _stall) = stalled_keys();
    let mut server = Server::with_keys(keys.path(), &["--dev-params", "--drain-timeout=50ms"]);
    let accepted = server.post(sample("--kind window_post"));
    server.await_running(&accepted);
    server.signal("TERM");
    assert!(server.process.wait().unwrap().success());
    assert_eq!(server.restarted(&PARAMS).ended(&accepted)["status"], "succeeded");
}

/// A limit on the size of files stands in for a full disk, since it needs no mount.
#[test]
fn a_full_disk_gives_sealing_503_holds_back_its_ends_and_recovers() {
    let (keys, _stall) = stalled_keys();
    let (service, request) = (serve(keys.path(), &["--dev-params"]), sample("--kind porep"));
    let server = Server::of(&mut in_shell("trap '' XFSZ", &service));
    let limit = |bytes: &str| {
        stdout(
            Command::new("prlimit")
                .args([format!("--pid={}", server.process.id()), format!("--fsize={bytes}:")]),
        );
    };
    server.call("PUT", "/sealing/pause", &[], &[]);
    let jobs = [(); 3].map(|()| server.post(&request));
    // First the database has no room, then not even the request.
    for bytes in [request.to_string().len().to_string(), "1".into()] {
        limit(&bytes);
        let refused = server.post(&request);
        assert_eq!(refused.refusal(), (503, "storage_unavailable"));
        assert!(refused.headers.contains_key("retry-after"));
    }
    thread::scope(|scope| {
        let cancel =
            scope.spawn(|| Answer::from(server.call("DELETE", jobs[2].location(), &[], &[])));
        let held = server.get(&format!("{}?wait=1.5", jobs[2].location())).body;
        assert!(held["status"] != "cancelled" && server.spooled() == 3, "{held}");
        limit("unlimited");
        assert_eq!(cancel.join().unwrap().body["status"], "cancelled");
    });

    until(|| server.is_ready());
    assert_eq!(server.post(&request).status, 202);
    assert_eq!(server.get("/proofs?status=queued").body["jobs"].as_array().unwrap().len(), 3);
}

/// Every later release must read these rows.
#[test]
fn the_first_format_opens_and_a_later_one_is_refused() {
    let mut server = Server::start(&[]);
    server.process.kill().unwrap();
    server.process.wait().unwrap();
    let (data, request) = (server.data.clone(), sample("--kind window_post").to_string());
    for name in ["jobs.sqlite", "jobs.sqlite-wal", "jobs.sqlite-shm"] {
        fs::remove_file(data.path().join(name)).unwrap();
    }
    let database = Connection::open(data.path().join("jobs.sqlite")).unwrap();
    database.execute_batch(include_str!("../../src/queue/store/sqlite/1.sql")).unwrap();
    database.pragma_update(None, "user_version", 1).unwrap();

    let too_large = json!({"too_large": {"what": "a", "memory": "b", "needed": 2, "available": 1}});
    let failures = [
        (json!({"invalid": {"malformed": "x"}}), "malformed_request"),
        (json!({"invalid": {"inconsistent": "x"}}), "invalid_input"),
        (json!({"invalid": {"bad_sectors": {"sectors": [4], "detail": "x"}}}), "bad_sectors"),
        (too_large, "job_too_large"),
        (json!({"key": "x"}), "key_unavailable"),
        (json!({"storage": "x"}), "storage_unavailable"),
        (json!({"database": "x"}), "storage_unavailable"),
        (json!({"prover": "x"}), "prover_failed"),
        (json!("rejected"), "proof_rejected"),
    ];
    let mut cases = vec![
        (json!("queued"), "/status", "succeeded"),
        (json!("cancelled"), "/status", "cancelled"),
        (json!({"succeeded": "00ff"}), "/proof", "AP8="),
    ];
    cases.extend(failures.map(|(failure, code)| (json!({"failed": failure}), "/error/code", code)));
    let id = |index: usize| format!("00000000-0000-4000-8000-{index:012}");
    for (index, (state, ..)) in cases.iter().enumerate() {
        let job = json!({
            "id": id(index), "kind": "window_post", "miner_id": 1000, "priority": "high",
            "deadline": "2026-01-01T01:00:00Z", "accepted_at": "2026-01-01T00:00:00Z",
            "state": state, "progress": {"partitions_done": 0, "partitions": 1},
            "timings": {"queued_ms": 0, "parse_ms": 0, "witness_ms": 0, "key_ms": 0,
                        "prove_ms": 0, "verify_ms": 0, "total_ms": 0},
            "trace_id": "0af7651916cd43dd8448eb211c80319c", "span_id": "b7ad6b7169203331",
            "body_bytes": request.len(), "witness_bytes": 1 << 20,
        });
        let insert = "INSERT INTO jobs (job, status, ended_at, body_digest) VALUES (?, '', ?, x'')";
        database.execute(insert, (job.to_string(), (index > 0).then_some(i64::MAX))).unwrap();
    }
    fs::write(data.path().join(format!("spool/{}.request", id(0))), request).unwrap();

    let server = server.restarted(&PARAMS);
    for (index, (_, pointer, expected)) in cases.into_iter().enumerate() {
        let job = server.get(&format!("/proofs/{}?wait=1500", id(index))).body;
        assert_eq!(job.pointer(pointer), Some(&Value::from(expected)), "{job}");
    }
    drop(server);
    database.pragma_update(None, "user_version", 1000).unwrap();
    assert!(
        complaint(proofd().args(["serve", "--data-dir"]).arg(data.path()))
            .contains("a later release")
    );
}
