//! Workers that die, hang or give wrong points.

use std::{fs, io, path::Path, ptr, thread, time::Duration};

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, generate, sample, signal, until};

fn worker(server: &Server) -> u64 {
    until(|| server.prover(0)["state"] == "ready");
    server.prover(0)["pid"].as_u64().unwrap()
}

fn kill_worker(server: &Server) {
    let restarts = server.prover(0)["restarts"].clone();
    signal("KILL", worker(server));
    until(|| server.prover(0)["restarts"] != restarts);
}

/// A service whose provers misbehave as [`misbehave`] tells them to.
fn faulty(faults: &TempDir, flags: &[&str]) -> Server {
    Server::start(&[flags, &["--prover-faults", faults.path().to_str().unwrap()]].concat())
}

fn misbehave(faults: &TempDir, prover: usize, how: &str) {
    fs::write(faults.path().join(format!("prover-{prover}")), how).unwrap();
}

fn last_fault(server: &Server, prover: usize) -> String {
    server.prover(prover)["last_fault"].as_str().unwrap_or_default().into()
}

#[test]
fn kills_of_the_worker_at_random_moments_lose_no_job() {
    let (server, request) = (Server::start(&["--devices=0"]), sample("--kind window_post"));
    let mut rng = ChaCha8Rng::seed_from_u64(4);
    for _ in 0..5 {
        let accepted = server.post(&request);
        thread::sleep(Duration::from_millis(rng.gen_range(0..300)));
        kill_worker(&server);
        assert_eq!(server.ended(&accepted)["status"], "succeeded");
    }
    assert!(last_fault(&server, 0).contains("SIGKILL"));
    assert!(server.text("/metrics").contains("proofd_prover_restarts_total{prover=\"0\"} 5"));
}

#[test]
fn the_watchdog_replaces_a_worker_that_hangs() {
    let (server, request) =
        (Server::start(&["--devices=0", "--task-timeout=5s"]), sample("--kind window_post"));
    server.prove(&request);
    let hung = worker(&server);
    signal("STOP", hung);
    assert_eq!(server.prove(&request).len(), 192);
    assert!(last_fault(&server, 0).contains("no answer within"));
    assert!(!Path::new(&format!("/proc/{hung}")).exists());
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_job_that_keeps_killing_a_sound_prover_fails_alone() {
    let (faults, other) = (TempDir::new().unwrap(), sample("--kind window_post"));
    let server = faulty(&faults, &["--devices=0"]);
    misbehave(&faults, 0, "crash 8MiB WindowPoSt");
    server.prove(&other);
    let deadly = server.post(sample("--kind window_post --sector-size 8MiB"));
    // Each proof of another job shows that the prover is sound again.
    until(|| {
        server.prove(&other).len() == 192
            && server.get(deadly.location()).body["status"] == "failed"
    });
    let error = &server.ended(&deadly)["error"];
    assert!(
        error["code"] == "prover_failed"
            && error["detail"].as_str().unwrap().contains("3 sound provers"),
        "{error}"
    );
    until(|| server.is_ready());
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_prover_that_has_gone_bad_fails_no_job() {
    let (faults, request) = (TempDir::new().unwrap(), sample("--kind window_post"));
    let server = faulty(&faults, &["--devices=0"]);
    server.prove(&request);
    misbehave(&faults, 0, "crash");
    let job = server.post(&request);
    until(|| server.prover(0)["restarts"].as_u64() >= Some(5));
    assert!(server.waits(&job, "prover").contains("a worker was lost"));
    misbehave(&faults, 0, "");
    assert_eq!(server.ended(&job)["status"], "succeeded");
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_job_waits_for_a_large_prover_that_is_late_to_start() {
    let faults = TempDir::new().unwrap();
    misbehave(&faults, 1, "gone");
    let server =
        faulty(&faults, &["--backend=cpu", "--devices=0,0", "--gpu-memory-limit=4MiB,1GiB"]);
    let job = server.post(sample("--kind window_post"));
    until(|| server.waits(&job, "prover").contains("the device is gone"));
    misbehave(&faults, 1, "");
    assert_eq!(server.ended(&job)["status"], "succeeded");
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_service_that_can_start_no_worker_exits_and_keeps_its_jobs() {
    let faults = TempDir::new().unwrap();
    let mut server = faulty(&faults, &["--devices=0", "--worker-start-timeout=3s"]);
    misbehave(&faults, 0, "gone");
    let job = server.post(sample("--kind window_post"));
    assert_eq!(server.process.wait().unwrap().code(), Some(5));
    assert_eq!(server.restarted(&PARAMS).ended(&job)["status"], "succeeded");
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_prover_whose_every_proof_is_rejected_gets_none_out_and_is_set_aside() {
    let (faults, request) = (TempDir::new().unwrap(), sample("--kind window_post"));
    let server = faulty(&faults, &["--devices=0"]);
    misbehave(&faults, 0, "wrong");
    let first = server.post(&request);
    assert!(server.waits(&first, "prover").contains("verifier rejected"));
    assert!(
        server.metric(r#"proofd_job_setbacks_total{kind="window_post",dependency="prover"}"#) > 0
    );

    let others = [(); 2].map(|()| server.post(&request));
    until(|| server.prover(0)["state"] == "set_aside");
    assert_eq!(server.get("/readyz").refusal(), (503, "not_ready"));
    assert!(!server.text("/proofs").contains("succeeded"));
    misbehave(&faults, 0, "");
    assert!(others.iter().chain([&first]).all(|job| server.ended(job)["status"] == "succeeded"));
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_prover_that_gives_wrong_points_fails_no_job_and_is_set_aside() {
    let (server, request) =
        (Server::start(&["--devices=0,0", "--wrong-points=1"]), sample("--kind window_post"));
    until(|| server.prove(&request).len() == 192 && server.prover(1)["restarts"] != 0);
    until(|| server.prover(1)["state"] == "set_aside");
    assert_eq!([0, 1].map(|prover| last_fault(&server, prover)), ["", "it gave a wrong point"]);
    assert_eq!(server.call("GET", "/readyz", &[], &[]).status(), 200);
}

#[test]
#[cfg_attr(not(feature = "fault-injection"), ignore = "needs --features fault-injection")]
fn a_wrong_point_costs_no_other_prover_its_key_and_no_derived_key_its_use() {
    let (keys, request) = (TempDir::new().unwrap(), sample("--kind window_post --sectors 8"));
    generate(keys.path(), &["--kind=window_post", "--derived"]);
    let server =
        Server::with_keys(keys.path(), &["--dev-params", "--devices=0,0", "--wrong-points=1"]);
    until(|| server.prove(&request).len() == 4 * 192 && !last_fault(&server, 1).is_empty());
    server.prove(&request);

    let timeline = server.text("/timeline");
    let loads = timeline.lines().filter(|line| line.contains("KEY_LOAD_START"));
    assert_eq!(loads.filter(|line| line.contains("worker=0")).count(), 1, "{timeline}");
    assert_eq!(server.prover(0)["resident_keys"], json!(["2KiB WindowPoSt (derived)"]));
}

/// A process that is being traced cannot be reaped by its parent until its tracer lets go.
#[test]
#[allow(unsafe_code)]
fn a_worker_that_cannot_be_reaped_takes_its_prover_out_of_service() {
    let server = Server::start(&["--devices=0"]);
    let pid = worker(&server);
    // SAFETY: this request reads neither of its last arguments as an address.
    let seized = unsafe { libc::ptrace(libc::PTRACE_SEIZE, pid as libc::pid_t, 0usize, 0usize) };
    assert_eq!(seized, 0, "{}", io::Error::last_os_error());
    signal("KILL", pid);
    until(|| server.prover(0)["state"] == "set_aside");
    assert!(last_fault(&server, 0).contains("does not end when killed"));
    assert_eq!(server.get("/readyz").refusal(), (503, "not_ready"));

    // SAFETY: no status is asked for.
    unsafe { libc::waitpid(pid as libc::pid_t, ptr::null_mut(), libc::__WALL) };
    assert_ne!(worker(&server), pid);
}

#[test]
fn with_its_only_prover_set_aside_the_service_is_not_ready_and_jobs_wait() {
    let server = Server::start(&["--devices=0"]);
    (0..3).for_each(|_| kill_worker(&server));
    until(|| server.prover(0)["state"] == "set_aside");
    assert_eq!(server.get("/readyz").refusal(), (503, "not_ready"));
    assert_eq!(server.prove(sample("--kind window_post")).len(), 192);
}

#[test]
fn a_worker_sees_one_device_outlasts_sigterm_and_dies_with_the_service() {
    let server = Server::start(&["--devices=0"]);
    let pid = worker(&server);
    let visible = if server.prover(0)["device_used_bytes"].is_null() { "\0" } else { "GPU-" };
    let variables = fs::read(format!("/proc/{pid}/environ")).unwrap();
    let expected = format!("CUDA_VISIBLE_DEVICES={visible}");
    assert!(String::from_utf8_lossy(&variables).contains(&expected));

    signal("TERM", pid);
    server.prove(sample("--kind window_post"));
    assert_eq!(worker(&server), pid);
    // Stopped, it cannot even notice that its socket has closed.
    signal("STOP", pid);
    drop(server);
    until(|| {
        fs::read_to_string(format!("/proc/{pid}/stat")).map_or(true, |stat| stat.contains(") Z"))
    });
}
