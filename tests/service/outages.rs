//! A store, a key or a prover that is away for a while. No job fails for that, and no PoSt waits for a store.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    path::{Path, PathBuf},
    sync::Arc,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::{
    cluster::Cluster,
    fleet::replica,
    grpc,
    grpc_client::Wire,
    support::{
        Answer, PARAMS, Server, own_window_key, sample, serve, stalled_keys, until, window_key,
    },
};

/// A folder that has been moved away, as if its disk were not mounted. It comes back when this is dropped.
struct Unmounted {
    path: PathBuf,
    elsewhere: TempDir,
}

impl Unmounted {
    fn new(path: &Path) -> Self {
        let elsewhere = TempDir::new_in(path.parent().unwrap()).unwrap();
        fs::rename(path, elsewhere.path().join("disk")).unwrap();
        fs::create_dir(path).unwrap();
        Self { path: path.into(), elsewhere }
    }
}

impl Drop for Unmounted {
    fn drop(&mut self) {
        fs::rename(&self.path, self.elsewhere.path().join("mount point")).unwrap();
        fs::rename(self.elsewhere.path().join("disk"), &self.path).unwrap();
    }
}

fn ready_for(server: &Server, purpose: &str) -> bool {
    server.call("GET", &format!("/readyz?for={purpose}"), &[], &[]).status() == 200
}

fn outline(job: &Value) -> Value {
    json!([job["status"], job["durable"]])
}

#[test]
fn stored_jobs_wait_for_keys_that_are_mounted_after_the_start() {
    let ((keys, _), request) = (own_window_key(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    server.call("PUT", "/provers/0/pause", &[], &[]);
    let jobs = [(); 5].map(|()| server.post(&request));
    assert!(server.waits(&jobs[0], "prover").contains("is paused"));

    // With --dev-params, a key that is missing from the start would be generated.
    let (data, absent) = (server.data.clone(), keys.path().with_extension("absent"));
    drop(server);
    fs::rename(keys.path(), &absent).unwrap();
    fs::write(keys.path(), "not a folder").unwrap();
    let server = Server::in_folder(&mut serve(keys.path(), &["--dev-params"]), data);
    jobs.iter().for_each(|job| assert!(server.waits(job, "key").contains("Not a directory")));
    assert_eq!(server.metric("proofd_jobs_stranded"), 5);
    assert!(!server.is_ready() && !ready_for(&server, "window_post&sector_size=2KiB"));

    fs::remove_file(keys.path()).unwrap();
    fs::rename(&absent, keys.path()).unwrap();
    assert!(jobs.iter().all(|job| server.ended(job)["status"] == "succeeded"));
    until(|| server.is_ready() && server.metric("proofd_jobs_stranded") == 0);
}

#[test]
fn a_loaded_key_proves_while_its_disk_is_away_and_is_not_evicted_or_made_again() {
    let ((keys, key), request) = (own_window_key(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0,0"]);
    server.prove(&request);
    let away = Unmounted::new(keys.path());
    until(|| server.get("/status").body["keys"].to_string().contains("is missing"));
    assert!(ready_for(&server, "window_post&sector_size=2KiB"));
    assert_eq!(server.prove(sample("--kind window_post --sectors 6")).len(), 3 * 192);

    for prover in ["0", "1"] {
        server.call("PUT", &format!("/provers/{prover}/pause"), &[], &[]);
        until(|| server.prover(prover.parse().unwrap())["state"] == "paused");
        server.call("DELETE", &format!("/provers/{prover}/pause"), &[], &[]);
    }
    let job = server.post(&request);
    assert!(server.waits(&job, "key").contains("is missing") && !key.exists());
    drop(away);
    assert_eq!(server.ended(&job)["status"], "succeeded");
}

#[test]
fn with_the_data_disk_away_a_post_is_proved_from_memory_and_stored_later() {
    let ((keys, stall), request) = (stalled_keys(), sample("--kind window_post").to_string());
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let before = [(); 4].map(|()| server.post(&request));
    let away = Unmounted::new(server.data.path());
    until(|| !server.is_ready());
    assert_eq!(server.metric(r#"proofd_dependency_faulty{dependency="data_disk"}"#), 1);
    assert!(
        ready_for(&server, "any")
            && ready_for(&server, "window_post")
            && !ready_for(&server, "porep")
    );
    assert_eq!(server.post(sample("--kind porep")).refusal(), (503, "storage_unavailable"));

    let keyed = |body: &str| server.post_with(&[("Idempotency-Key", "k")], body);
    let (during, cancelled) = (keyed(&request), server.post(&request));
    assert_eq!(outline(&during.body), json!(["queued", false]));
    assert_eq!(keyed(&request).location(), during.location());
    assert_eq!(keyed(&format!("{request} ")).refusal(), (409, "idempotency_key_reused"));
    let answer = Answer::from(server.call("DELETE", cancelled.location(), &[], &[]));
    assert_eq!(outline(&answer.body), json!(["cancelled", false]));
    drop(stall);
    let proved: Vec<&Answer> = before.iter().chain([&during]).collect();
    let ends: Vec<Value> = proved.iter().map(|job| server.ended(job)).collect();
    assert!(ends.iter().all(|job| outline(job) == json!(["succeeded", false])), "{ends:?}");
    assert!(server.text("/").contains("would not outlast a restart"));

    drop(away);
    until(|| server.is_ready() && server.metric("proofd_posts_volatile") == 0);
    let server = server.restarted(keys.path());
    for (job, end) in proved.iter().zip(ends) {
        let stored = server.ended(job);
        assert!(stored["durable"] == true && stored["proof"] == end["proof"], "{stored}");
    }
    assert_eq!(server.ended(&cancelled)["status"], "cancelled");
    assert_eq!(
        server.post_with(&[("Idempotency-Key", "k")], &request).location(),
        during.location()
    );
    assert_eq!(server.spooled(), 0);
}

#[test]
fn jobs_accepted_before_the_data_disk_is_mounted_join_those_on_it() {
    let ((keys, stall), request) = (stalled_keys(), sample("--kind window_post").to_string());
    let post = |server: &Server, key: &str| server.post_with(&[("Idempotency-Key", key)], &request);
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    let (on_disk, data) = (post(&server, "same"), server.data.clone());
    drop(server);
    let away = Unmounted::new(data.path());
    let server = Server::in_folder(&mut serve(keys.path(), &["--dev-params"]), data.clone());
    let early = ["same", "other", "cancelled"].map(|key| post(&server, key));
    server.call("DELETE", early[2].location(), &[], &[]);

    // A mount hides what is at its path, and does not delete it.
    let hidden = TempDir::new().unwrap();
    fs::rename(data.path(), &hidden).and_then(|()| fs::create_dir(data.path())).unwrap();
    drop(away);
    until(|| server.get(on_disk.location()).status == 200);
    drop(stall);
    let server = server.restarted(keys.path());
    for job in [&on_disk, &early[0], &early[1]] {
        assert_eq!(server.ended(job)["status"], "succeeded");
    }
    assert_eq!(server.ended(&early[2])["status"], "cancelled");
    assert_eq!(post(&server, "same").location(), on_disk.location());
    assert_eq!(post(&server, "other").location(), early[1].location());
}

#[test]
fn curios_call_for_sealing_is_held_until_the_store_is_back() {
    let (server, client, _socket) = grpc::start(&PARAMS, &[]);
    server.call("PUT", "/sealing/pause", &[], &[]);
    let (call, away) =
        (grpc::submission(&sample("--kind porep"), "a"), Unmounted::new(server.data.path()));
    until(|| !server.is_ready());
    client.refuses("SubmitProof", &call, Code::Unavailable, "storage_unavailable");
    let _prove = client.start("Prove", Wire::default().with(1, &call.0).framed(), true);
    until(|| server.get("/status").body["body_bytes"].as_u64() > Some(call.0.len() as u64));
    drop(away);
    until(|| server.get("/status").body["queued_by_kind"]["porep"] == 1);
    assert_eq!(server.get("/status").body["refusals"].as_array().unwrap().len(), 1);
}

#[test]
fn curios_call_is_held_until_the_queue_has_room() {
    let (server, client, _socket) = grpc::start(&PARAMS, &["--max-queued=1"]);
    server.call("PUT", "/provers/0/pause", &[], &[]);
    until(|| server.prover(0)["state"] == "paused");
    let request = sample("--kind window_post --partition-index 0");
    let (call, first) = (grpc::submission(&request, "a"), server.post(&request));
    client.refuses("SubmitProof", &call, Code::ResourceExhausted, "queue_full");
    let body_bytes = || server.get("/status").body["body_bytes"].as_u64().unwrap();
    let before = body_bytes();
    let _prove = client.start("Prove", Wire::default().with(1, &call.0).framed(), true);
    until(|| body_bytes() >= before + call.0.len() as u64);
    server.call("DELETE", first.location(), &[], &[]);
    until(|| server.get("/proofs?request_id=a").body["jobs"][0]["status"] == "queued");
    assert_eq!(server.get("/status").body["refusals"].as_array().unwrap().len(), 1);
}

#[test]
fn held_calls_for_sealing_hold_up_no_other_upload_and_each_gets_a_place() {
    let (server, client, _socket) = grpc::start(&PARAMS, &["--max-queued=1", "--max-uploads=1"]);
    server.call("PUT", "/sealing/pause", &[], &[]);
    let request = sample("--kind snap");
    let large = request.to_string() + &" ".repeat(2 << 20);
    assert_eq!(server.post(&request).status, 202);
    let _held = ["a", "b"].map(|id| {
        let call = grpc::submission(&request, id).with(99, vec![0; 2 << 20]);
        client.start("Prove", Wire::default().with(1, &call.0).framed(), true)
    });
    until(|| server.get("/status").body["body_bytes"].as_u64() > Some(4 << 20));
    assert_eq!(server.post(&large).status, 429);

    let queued = || server.get("/proofs?status=queued").body["jobs"][0].clone();
    let mut accepted = [(); 2].map(|()| {
        let path = format!("/proofs/{}", queued()["id"].as_str().unwrap());
        server.call("DELETE", &path, &[], &[]);
        until(|| !queued().is_null());
        queued()["request_id"].as_str().unwrap().to_string()
    });
    accepted.sort();
    assert_eq!(accepted, ["a", "b"]);
}

#[test]
fn a_data_disk_that_is_mounted_after_the_start_has_its_jobs_taken_up() {
    let server = Server::start(&["--devices=0"]);
    server.call("PUT", "/provers/0/pause", &[], &[]);
    let (job, data) = (server.post(sample("--kind window_post")), server.data.clone());
    drop(server);
    let away = Unmounted::new(data.path());
    let server = Server::in_folder(&mut serve(&PARAMS, &["--dev-params"]), data);
    assert_eq!(server.get(job.location()).status, 404);
    drop(away);
    until(|| server.get(job.location()).body["status"] == "succeeded");
}

#[test]
fn a_drain_waits_for_a_posts_upload_and_not_for_one_of_sealing() {
    let mut server = Server::start(&["--drain-timeout=1h"]);
    let start = |kind: &str| {
        let body = sample(&format!("--kind {kind}")).to_string().into_bytes();
        let mut stream = TcpStream::connect(server.address()).unwrap();
        write!(
            stream,
            "POST /proofs HTTP/1.1\r\nHost: localhost\r\nContent-Length: {}\r\n\r\n",
            body.len()
        )
        .unwrap();
        stream.write_all(&body[..1000]).unwrap();
        (stream, body[1000..].to_vec())
    };
    let (_sealing, (mut post, rest)) = (start("porep"), start("window_post"));
    until(|| server.get("/status").body["uploads"] == 2);
    server.signal("TERM");
    until(|| !server.is_ready());
    // With nothing to wait for, it would stop listening at once.
    for _ in 0..20 {
        assert!(ready_for(&server, "any"));
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    let mut answer = [0; 12];
    post.write_all(&rest).and_then(|()| post.read_exact(&mut answer)).unwrap();
    assert_eq!(&answer, b"HTTP/1.1 202");
    assert!(server.process.wait().unwrap().success());
    assert_eq!(server.restarted(&PARAMS).get("/proofs").body["jobs"][0]["status"], "succeeded");
}

/// `start` gives a service on the same store, with these keys and flags.
fn proofs_stay_with_their_keys(start: impl Fn(&Path, &[&str]) -> Server) {
    let request = sample("--kind window_post").to_string();
    let keyed = |server: &Server| server.post_with(&[("Idempotency-Key", "k")], &request);
    window_key();
    let trial = start(&PARAMS, &["--dev-params"]);
    let first = keyed(&trial);
    let end = trial.ended(&first);
    assert!(end["status"] == "succeeded" && end["dev_params"] == true, "{end}");
    until(|| trial.ended(&first)["durable"] == true);
    drop(trial);

    let other_keys = TempDir::new().unwrap();
    let production = start(other_keys.path(), &[]);
    let listed = production.get("/proofs").body["jobs"][0].take();
    for job in [production.ended(&first), listed] {
        assert!(job["proof"].is_null() && job["error"]["code"] == "keys_changed", "{job}");
    }
    let second = keyed(&production);
    assert!(second.location() != first.location() && second.body["dev_params"] == false);
    assert_eq!(keyed(&production).location(), second.location());
    drop(production);

    // Development keys of another setup make a proof of their own, and never the production job's.
    let other_trial = start(other_keys.path(), &["--dev-params"]);
    let third = keyed(&other_trial);
    assert!(![first.location(), second.location()].contains(&third.location()));
    assert_eq!(other_trial.ended(&third)["status"], "succeeded");
    assert_eq!(other_trial.get(second.location()).body["status"], "queued");
    drop(other_trial);

    let trial = start(&PARAMS, &["--dev-params"]);
    assert_eq!(keyed(&trial).body["proof"], end["proof"]);
}

#[test]
fn a_stored_proof_is_given_only_under_the_keys_that_made_it() {
    let data = Arc::new(TempDir::new().unwrap());
    proofs_stay_with_their_keys(|keys, flags| {
        Server::in_folder(&mut serve(keys, flags), data.clone())
    });
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_gives_a_stored_proof_only_under_the_keys_that_made_it() {
    let cluster = Cluster::start();
    proofs_stay_with_their_keys(|keys, flags| {
        Server::of(serve(keys, flags).args(["--database-url", &cluster.url()]))
    });
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_may_be_down_from_the_start_or_read_only_and_posts_are_proved() {
    let (cluster, request) = (Cluster::start(), sample("--kind window_post"));
    cluster.run("pg_ctl", &["stop", "-mfast"]);
    let server = replica(&cluster.url(), &PARAMS, &["--lease=2s"]);
    let proved_from_memory = |cause: &str| {
        until(|| server.get("/status").body["faults"].to_string().contains(cause));
        assert!(!server.is_ready() && ready_for(&server, "any"));
        assert_eq!(server.post(sample("--kind porep")).refusal(), (503, "storage_unavailable"));
        assert_eq!(outline(&server.ended(&server.post(&request))), json!(["succeeded", false]));
    };
    let stored = |count: &str| {
        until(|| server.is_ready() && server.metric("proofd_posts_volatile") == 0);
        assert_eq!(
            cluster.sql("SELECT count(*) FROM proofd_jobs WHERE status = 'succeeded'"),
            count
        );
    };
    proved_from_memory("the database cannot be used");
    cluster.run("pg_ctl", &["start", "-l", "log"]);
    stored("1");

    let set_read_only = |value: &str| {
        cluster.sql(&format!("ALTER SYSTEM SET default_transaction_read_only = {value}"));
        cluster.run("pg_ctl", &["reload"]);
    };
    set_read_only("on");
    proved_from_memory("read-only");
    set_read_only("off");
    stored("2");
}
