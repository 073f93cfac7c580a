//! Repeating, listing, following and cancelling jobs.

use std::thread;

use serde_json::{Value, json};

use crate::support::{Answer, Server, afresh, sample, serve, stalled_keys, until};

fn ids(page: &Value) -> Vec<Value> {
    page["jobs"].as_array().unwrap().iter().map(|job| job["id"].clone()).collect()
}

#[test]
fn an_idempotency_key_gives_one_job_for_one_body() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    let (body, key) = (sample("--kind window_post").to_string(), [("Idempotency-Key", "a'; --")]);
    let answers = thread::scope(|scope| {
        [(); 6]
            .map(|()| scope.spawn(|| server.post_with(&key, &body)))
            .map(|post| post.join().unwrap())
    });
    assert!(answers.iter().all(|answer| answer.location() == answers[0].location()));
    assert_eq!(server.spooled(), 1);

    let server = server.restarted(keys.path());
    assert_eq!(server.post_with(&key, &body).location(), answers[0].location());
    let other = sample("--kind window_post --seed 5").to_string();
    assert_eq!(server.post_with(&key, other).refusal(), (409, "idempotency_key_reused"));
    assert_eq!(
        server.post_with(&[("Idempotency-Key", "")], &body).refusal(),
        (400, "malformed_request")
    );
    assert_ne!(server.post(&body).location(), server.post(&body).location());
}

#[test]
fn lists_are_filtered_and_paged_from_the_newest() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let mut request = sample("--kind window_post");
    let jobs = [json!(7), json!("f07"), json!(u64::MAX), json!(7), json!(7)].map(|miner| {
        request["miner_id"] = miner;
        server.post(&request)
    });
    server.call("DELETE", jobs[4].location(), &[], &[]);
    let listed = |query: &str| ids(&server.get(&format!("/proofs?{query}")).body);
    let these =
        |indices: &[usize]| indices.iter().map(|&i| jobs[i].body["id"].clone()).collect::<Vec<_>>();

    until(|| listed("status=running") == these(&[2, 1, 0]));
    assert_eq!(listed(""), these(&[4, 3, 2, 1, 0]));
    assert_eq!(listed("status=queued&kind=window_post&miner_id=t07"), these(&[3]));
    assert_eq!(listed("status=cancelled"), these(&[4]));
    assert_eq!(listed(&format!("miner_id={}", u64::MAX)), these(&[2]));
    assert_eq!(listed("kind=porep"), these(&[]));

    let first = server.get("/proofs?miner_id=7&limit=2").body;
    let second =
        server.get(&format!("/proofs?miner_id=7&limit=2&cursor={}", first["next_cursor"])).body;
    assert_eq!((ids(&first), ids(&second)), (these(&[4, 3]), these(&[1, 0])));
    assert_eq!(second["next_cursor"], Value::Null);
    for (query, cause) in
        [("status=done", "status"), ("limit=0", "limit"), ("miner_id=x", "miner_id")]
    {
        let answer = server.get(&format!("/proofs?{query}"));
        assert!(answer.status == 400 && answer.body["detail"].as_str().unwrap().contains(cause));
    }
}

#[test]
fn cancelling_frees_all_that_a_job_holds() {
    let (keys, stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let request = sample("--kind window_post --sectors 4");
    let jobs = [(); 4].map(|()| server.post(&request));
    server.await_running(&jobs[0]);
    let cancel = |job: &Answer| Answer::from(server.call("DELETE", job.location(), &[], &[])).body;
    for job in jobs.iter().rev() {
        assert_eq!(cancel(job)["status"], "cancelled");
    }
    // A job's memory comes free when its threads have ended, which is after its end.
    until(|| {
        let status = server.get("/status").body;
        status["queued"] == 0 && status["job_used_bytes"] == 0 && server.spooled() == 0
    });

    drop(stall);
    let next = server.post(sample("--kind window_post"));
    let succeeded = server.ended(&next);
    assert_eq!(succeeded["status"], "succeeded");
    assert_eq!(cancel(&next), succeeded);
    for job in &jobs {
        let job = server.ended(job);
        assert!(job["status"] == "cancelled" && job["progress"]["partitions_done"] == 0, "{job}");
    }
}

#[test]
fn events_follow_a_job_to_its_end() {
    let (keys, stall) = stalled_keys();
    let server = Server::of(afresh(&mut serve(keys.path(), &["--dev-params"])));
    let accepted = server.post(sample("--kind window_post --sectors 3"));
    let follow = || server.call("GET", &format!("{}/events", accepted.location()), &[], &[]);
    let read = |mut events: ureq::http::Response<ureq::Body>| -> Vec<Value> {
        assert_eq!(events.headers()["content-type"], "text/event-stream");
        let text = events.body_mut().read_to_string().unwrap();
        text.lines().filter_map(|line| line.strip_prefix("data: ")?.parse().ok()).collect()
    };
    let events = follow();
    drop(stall);
    let (events, ended) = (read(events), server.ended(&accepted));
    assert_eq!((&events[0]["proof"], events.last()), (&Value::Null, Some(&ended)));
    assert!(
        events
            .iter()
            .any(|job| job["status"] == "running" && job["progress"]["partitions_done"] == 1)
    );
    assert_eq!(read(follow()), [ended]);
}

#[test]
fn an_ended_job_is_forgotten_after_its_retention_and_a_waiting_one_never() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--retention=200ms"]);
    let request = sample("--kind window_post");
    let [waiting, ended] = [(); 2].map(|()| server.post(&request));
    server.call("DELETE", ended.location(), &[], &[]);
    until(|| server.get(ended.location()).status == 404);
    assert_eq!(ids(&server.get("/proofs").body), [waiting.body["id"].clone()]);
}
