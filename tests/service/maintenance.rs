//! Pausing sealing, and taking a prover out, with no restart.

use std::path::Path;

use serde_json::Value;

use crate::{
    cluster::Cluster,
    fleet::replica,
    support::{Answer, PARAMS, Server, exits, proofd, sample, signal, stdout, until},
};

fn run(server: &Server, words: &str) -> String {
    stdout(proofd().args(words.split(' ')).args(["--url", &server.url]))
}

fn read(server: &Server, job: &Answer, wait: f64) -> Value {
    server.get(&format!("{}?wait={wait}", job.location())).body
}

#[test]
fn paused_sealing_waits_while_posts_go_on() {
    // Three sealing jobs run at once, and none can end while the worker is stopped.
    let (server, snap) = (Server::start(&["--devices=0"]), sample("--kind snap"));
    signal("STOP", server.prover(0)["pid"].as_u64().unwrap());
    let started = [(); 3].map(|()| server.post(&snap));
    started.iter().for_each(|job| server.await_running(job));
    let waiting = server.post(&snap);

    assert_eq!(run(&server, "pause sealing"), "sealing is paused\n");
    let later = server.post(&snap);
    assert_eq!(read(&server, &started[0], 0.0)["status"], "running");
    started.iter().for_each(|job| drop(server.call("DELETE", job.location(), &[], &[])));
    server.await_running(&server.post(sample("--kind window_post")));
    assert_eq!(read(&server, &waiting, 1.5)["queue_position"], 1);
    assert_eq!(read(&server, &later, 0.0)["queue_position"], 2);
    assert!(server.get("/status").body["sealing_paused"] == true && server.is_ready());
    assert_eq!(server.metric("proofd_sealing_paused"), 1);
    assert!(server.text("/").contains("Sealing is paused"));

    assert_eq!(run(&server, "resume sealing"), "sealing goes on\n");
    [waiting, later].iter().for_each(|job| server.await_running(job));
}

#[test]
fn a_prover_is_taken_out_and_put_back_and_no_job_is_lost() {
    let (server, request) =
        (Server::start(&["--backend=cpu", "--devices=0,0"]), sample("--kind window_post"));
    run(&server, "pause prover 1");
    let worker = server.prover(0)["pid"].as_u64().unwrap();
    signal("STOP", worker);
    let job = server.post(&request);
    until(|| server.text("/timeline").contains("KEY_LOAD_START"));

    // It keeps its worker until that has answered.
    assert_eq!(
        Answer::from(server.call("PUT", "/provers/0/pause", &[], &[])).body["state"],
        "pausing"
    );
    assert!(server.waits(&job, "prover").contains("is paused"));
    assert_eq!(server.prover(0)["pid"], worker);
    signal("CONT", worker);
    assert!(run(&server, "pause prover 0").ends_with("is paused\n"));
    assert!(!Path::new(&format!("/proc/{worker}")).exists());
    assert!(server.get("/readyz").body["detail"].as_str().unwrap().contains("is paused"));
    assert_eq!(read(&server, &job, 0.0)["status"], "queued");

    assert!(run(&server, "resume prover 1").ends_with("is in service\n"));
    assert!(server.ended(&job)["status"] == "succeeded" && server.is_ready());
    let provers = [0, 1].map(|index| server.prover(index));
    assert!(
        provers[0]["state"] == "paused"
            && provers[0]["pid"].is_null()
            && provers[0]["busy_ms"] == 0
    );
    assert!(provers.iter().all(|prover| prover["restarts"] == 0 && prover["last_fault"].is_null()));
    let said = exits(2, proofd().args(["pause", "prover", "2", "--url", &server.url]));
    assert!(said.contains("numbered from 0 to 1"), "{said}");
}

#[test]
fn only_an_admin_pauses() {
    let tokens = "{a = {token = 'a', role = 'admin'}, s = {token = 's', role = 'submit'}}";
    let server = Server::start(&["--named-tokens", tokens]);
    for words in ["pause sealing", "resume sealing", "pause prover 0", "resume prover 0"] {
        let mut command = proofd();
        command.args(words.split(' ')).args(["--url", &server.url]);
        assert!(exits(6, command.env("PROOFD_TOKEN", "s")).contains("needs the role admin"));
        stdout(command.env("PROOFD_TOKEN", "a"));
    }
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_gives_the_job_of_a_paused_prover_to_another_replica() {
    let cluster = Cluster::start();
    let first = replica(&cluster.url(), &PARAMS, &[]);
    let worker = first.prover(0)["pid"].as_u64().unwrap();
    signal("STOP", worker);
    let job = first.post(sample("--kind window_post"));
    first.await_running(&job);
    first.call("PUT", "/provers/0/pause", &[], &[]);
    until(|| read(&first, &job, 0.0)["status"] == "queued");

    let _second = replica(&cluster.url(), &PARAMS, &[]);
    assert_eq!(first.ended(&job)["status"], "succeeded");
    assert_eq!(cluster.sql("SELECT claims, starts FROM proofd_jobs"), "2|1");
}
