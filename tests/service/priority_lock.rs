//! A miner on the same machine, which makes its own PoSts under bellperson's priority lock.

use std::fs::{self, File};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{Server, sample, until};

fn start(dir: &TempDir, flags: &[&str]) -> Server {
    let dir = dir.path().to_str().unwrap();
    let own = ["--devices=0", "--bellperson-lock-dir", dir, "--prover-faults", dir];
    Server::start(&[&own, flags].concat())
}

/// Takes the lock as bellperson does.
fn miners_post(dir: &TempDir) -> File {
    let file = File::create(dir.path().join("bellman.priority.lock")).unwrap();
    file.lock().unwrap();
    file
}

#[test]
fn a_miners_post_gets_the_memory_of_every_key_but_a_winning_posts() {
    let dir = TempDir::new().unwrap();
    let server = start(&dir, &["--preload=winning_post:2KiB,window_post:2KiB"]);
    until(|| server.is_ready());
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);

    let post = miners_post(&dir);
    until(|| server.prover(0)["resident_keys"] == json!(["2KiB WinningPoSt"]));
    let job = server.post(sample("--kind window_post"));
    assert!(server.waits(&job, "prover").contains("bellman.priority.lock"));
    server.prove(sample("--kind winning_post"));

    drop(post);
    assert_eq!(server.ended(&job)["status"], "succeeded");
    let prover = server.prover(0);
    assert!(prover["restarts"] == 0 && prover["last_fault"].is_null(), "{prover}");
}

#[test]
fn a_worker_that_does_not_make_way_is_killed_and_neither_it_nor_its_job_is_blamed() {
    let dir = TempDir::new().unwrap();
    let server = start(&dir, &[]);
    fs::write(dir.path().join("prover-0"), "hang").unwrap();
    let job = server.post(sample("--kind window_post"));
    // More often than a job may kill a worker.
    for _ in 0..4 {
        until(|| server.prover(0)["resident_keys"] != json!([]));
        let (worker, _post) = (server.prover(0)["pid"].as_u64().unwrap(), miners_post(&dir));
        until(|| !fs::exists(format!("/proc/{worker}")).unwrap());
    }
    fs::remove_file(dir.path().join("prover-0")).unwrap();
    assert_eq!(server.ended(&job)["status"], "succeeded");
    let prover = server.prover(0);
    assert!(prover["restarts"] == 0 && prover["last_fault"].is_null(), "{prover}");
}
