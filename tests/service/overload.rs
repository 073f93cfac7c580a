//! Bursts, long queues, and who gets room in them.

use std::{sync::Barrier, thread};

use jiff::Timestamp;
use serde_json::Value;

use crate::support::{Answer, Server, sample, stalled_keys, until};

fn figure(server: &Server, name: &str) -> u64 {
    server.get("/status").body[name].as_u64().unwrap()
}

#[test]
fn a_burst_of_300_stays_within_the_budget_and_every_202_is_proved() {
    let server = Server::start(&["--backend=cpu", "--memory-limit=512MiB", "--max-queued=4"]);
    // Together the bodies are larger than the budget.
    let (body, start) =
        (sample("--kind window_post").to_string() + &" ".repeat(2 << 20), Barrier::new(300));
    let answers: Vec<Answer> = thread::scope(|scope| {
        let post = || {
            start.wait();
            server.post_with(&[], &body)
        };
        let posts: Vec<_> = (0..300).map(|_| scope.spawn(post)).collect();
        posts.into_iter().map(|post| post.join().unwrap()).collect()
    });
    let (accepted, refused): (Vec<_>, Vec<_>) =
        answers.iter().partition(|answer| answer.status == 202);
    assert!(accepted.len() >= 4 && !refused.is_empty());
    assert!(refused.iter().all(|answer| answer.refusal() == (429, "queue_full")));
    assert!(accepted.iter().all(|answer| server.ended(answer)["status"] == "succeeded"));
    assert!(figure(&server, "peak_host_bytes") <= 512 << 20);
    assert_eq!((figure(&server, "job_used_bytes"), server.spooled()), (0, 0));
}

#[test]
fn waiting_jobs_keep_no_more_of_their_requests_in_memory_than_bodies_may_take() {
    let ((keys, _stall), body) =
        (stalled_keys(), sample("--kind window_post --sectors 16").to_string());
    let server =
        Server::with_keys(keys.path(), &["--dev-params", "--backend=cpu", "--memory-limit=128MiB"]);
    let [few, many] = [150, 450].map(|more| {
        (0..more).for_each(|_| assert_eq!(server.post(&body).status, 202));
        figure(&server, "host_bytes")
    });
    assert!(figure(&server, "queued") >= 597 && figure(&server, "body_bytes") <= 8 << 20);
    assert!(many.saturating_sub(few) < 450 * body.len() as u64 / 4, "{few} bytes, then {many}");
}

#[test]
fn sealing_leaves_places_and_memory_for_post() {
    let ((keys, _stall), post) = (stalled_keys(), sample("--kind window_post"));
    // Padded, so that a limit which is tight for these jobs still leaves the prover room for their key.
    let porep = sample("--kind porep").to_string() + &" ".repeat(12 << 20);
    let stalled = |flags: &[&str]| {
        let server =
            Server::with_keys(keys.path(), &[&["--dev-params", "--backend=cpu"], flags].concat());
        server.post(&post);
        until(|| server.text("/timeline").contains("KEY_LOAD_START"));
        let before = figure(&server, "job_used_bytes");
        server.await_running(&server.post(&porep));
        let porep_bytes = figure(&server, "job_used_bytes") - before;
        (server, porep_bytes)
    };
    // On the CPU, jobs get a quarter. That would hold three PoReps.
    let limit = format!("--memory-limit={}", 4 * 7 * stalled(&[]).1 / 2);
    let (server, _) = stalled(&[&limit, "--max-queued=10"]);
    (0..9).for_each(|_| assert_eq!(server.post(&porep).status, 202));
    assert_eq!(
        (server.post(&porep).refusal(), figure(&server, "queued")),
        ((429, "queue_full"), 9)
    );
    let mut post = post.clone();
    post["priority"] = "low".into();
    server.await_running(&server.post(&post));
}

#[test]
fn critical_sealing_waits_behind_a_post_of_low_priority() {
    let server = Server::start(&["--devices=0"]);
    server.call("PUT", "/provers/0/pause", &[], &[]);
    until(|| server.prover(0)["state"] == "paused");
    let jobs = [("porep", "critical"), ("window_post", "low")].map(|(kind, priority)| {
        let mut request = sample(&format!("--kind {kind}"));
        request["priority"] = priority.into();
        server.post(request)
    });
    let [sealing, post] = jobs.map(|job| server.get(job.location()).body["queue_position"].take());
    assert!(post.as_u64().unwrap() < sealing.as_u64().unwrap());
}

#[test]
fn a_low_priority_job_ends_while_higher_ones_still_wait() {
    let ((keys, stall), mut request) = (stalled_keys(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let fillers = [(); 3].map(|()| server.post(&request));
    request["priority"] = "low".into();
    let low = server.post(&request);
    request["priority"] = "critical".into();
    let later: Vec<Answer> = (0..21).map(|_| server.post(&request)).collect();
    fillers.iter().for_each(|job| drop(server.call("DELETE", job.location(), &[], &[])));
    drop(stall);

    let end = |job: &Answer| {
        let job: Value = server.ended(job);
        let accepted: Timestamp = job["accepted_at"].as_str().unwrap().parse().unwrap();
        assert_eq!(job["status"], "succeeded");
        accepted.as_millisecond() + job["timings"]["total_ms"].as_i64().unwrap()
    };
    let before = later.iter().filter(|job| end(job) < end(&low)).count();
    assert!((16..21).contains(&before), "{before} ended before it");
}

#[test]
#[ignore = "1,000 proofs take half an hour of one core: run it on a GPU"]
fn memory_is_flat_over_a_thousand_jobs() {
    let (server, request) =
        (Server::start(&["--devices=0"]), sample("--kind window_post").to_string());
    let [early, late] = [200, 1000].map(|jobs| {
        (0..jobs).for_each(|_| drop(server.prove(&request)));
        (figure(&server, "host_bytes"), server.prover(0)["device_used_bytes"].as_u64())
    });
    println!("host and device bytes: {early:?}, then {late:?}");
    assert!(late.0 < early.0 + (16 << 20) && late.1 <= early.1);
}
