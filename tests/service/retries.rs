//! How the client meets the service's trouble, as seen through `proofd prove` and `proofd processor`.

use std::{
    fs,
    net::TcpListener,
    process::{Child, Command, Stdio},
    time::{Duration, Instant},
};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    damocles::{Processor, WINNING, post_task},
    log::Log,
    mock::{MockService, serve_json},
    sector::Sector,
    support::{PARAMS, Server, decode, exits, proofd, sample, serve, stalled_keys, until},
};

/// A SnapDeals task that only a mock would prove.
pub fn snap_task(vanilla_proof: Vec<u8>) -> Value {
    let zero = [0; 32];
    json!({"registered_proof": "StackedDrg2KiBV1", "vannilla_proofs": [vanilla_proof],
           "comm_r_old": zero, "comm_r_new": zero, "comm_d_new": zero})
}

/// `proofd prove` of a WindowPoSt, and the file that it reads.
fn prove(url: &str) -> (Command, NamedTempFile) {
    let (mut command, file) = (proofd(), NamedTempFile::new().unwrap());
    fs::write(&file, sample("--kind window_post").to_string()).unwrap();
    command.args(["prove", "--url", url]).arg(file.path()).stdout(Stdio::piped());
    (command, file)
}

fn printed_proof(process: Child) -> Vec<u8> {
    let output = process.wait_with_output().unwrap();
    assert!(output.status.success(), "{}", output.status);
    decode(&String::from_utf8(output.stdout).unwrap().trim().into())
}

#[test]
fn prove_outlasts_a_restart_of_the_service() {
    let (keys, _stall) = stalled_keys();
    let stalled = Server::with_keys(keys.path(), &["--dev-params"]);
    let (mut command, _file) = prove(&stalled.url);
    let (log, process) = (Log::of(&mut command), command.spawn().unwrap());
    let jobs = |server: &Server| server.get("/proofs").body["jobs"].as_array().unwrap().len();
    until(|| jobs(&stalled) == 1);

    let (data, listen) = (stalled.data.clone(), stalled.url.replace("http://", "--listen="));
    drop(stalled);
    log.await_words("Waiting: cannot reach proofd");
    let server = Server::in_folder(&mut serve(&PARAMS, &["--dev-params", &listen]), data);
    assert_eq!((printed_proof(process).len(), jobs(&server)), (192, 1));
}

#[test]
fn prove_waits_for_a_full_queue_but_not_for_a_wrong_url_or_an_operator() {
    let foreign = format!("http://127.0.0.1:{}", serve_json(|_, _| (200, json!({}))));
    assert!(exits(5, &mut prove(&foreign).0).contains("does not answer as proofd"));
    assert!(exits(2, &mut prove("ftp://127.0.0.1").0).contains("not an http or https URL"));

    let (url, service) = MockService::start();
    let (mut command, _file) = prove(&url);
    service.lock().failures.push_back((422, "job_too_large"));
    assert!(exits(7, &mut command).contains("job_too_large"));

    service.lock().post_refusal = Some((429, "queue_full"));
    assert!(exits(5, prove(&url).0.arg("--retry-timeout=0.2s")).contains("queue_full"));
    let (log, process) = (Log::of(&mut command), command.spawn().unwrap());
    log.await_words("queue_full");
    service.lock().post_refusal = None;
    assert_eq!(printed_proof(process), [7]);
}

#[test]
fn a_frozen_service_costs_only_the_time_limit() {
    // The kernel takes connections for a listener that accepts none, as it does for a stopped process.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let mut processor = Processor::start("snap_prove", &url, &["--retry-timeout=1s"]);
    let ((mut command, _file), start) = (prove(&url), Instant::now());
    processor.send(1, snap_task(vec![7]));
    assert!(exits(5, command.arg("--retry-timeout=1s")).contains("timeout"));
    assert!(processor.receive(1).unwrap_err().contains("timeout"));
    assert!(start.elapsed() < Duration::from_secs(30));
}

#[test]
fn the_time_limit_is_for_trouble_and_not_for_a_long_job() {
    let (url, service) = MockService::start();
    service.lock().is_held = true;
    let mut processor = Processor::start("snap_prove", &url, &["--retry-timeout=1s"]);
    processor.send(1, snap_task(vec![7]));
    // Each read takes 20 ms or more.
    until(|| service.lock().reads > 60);
    // The service loses the job, later than the limit would allow if it counted from the start.
    service.lock().jobs.clear();
    service.lock().is_held = false;
    assert_eq!(processor.receive(1), Ok(json!([7])));
}

#[test]
fn what_a_job_waits_for_is_shown_and_counts_toward_the_time_limit() {
    const SAID: &str = "waits for the key: it is missing";
    let (url, service) = MockService::start();
    let waiting_for = json!({"dependency": "key", "detail": "it is missing"});
    *service.lock() = MockService { is_held: true, waiting_for, ..Default::default() };
    assert!(exits(4, prove(&url).0.arg("--retry-timeout=0.2s")).contains(SAID));
    Processor::start("snap_prove", &url, &["--retry-timeout=0.2s"]).fails(snap_task(vec![7]), SAID);

    let (mut command, _file) = prove(&url);
    let (said, process) = (Log::of(&mut command), command.spawn().unwrap());
    let mut command = Processor::command("snap_prove", &url, &[]);
    let (log, mut processor) = (Log::of(&mut command), Processor::of("snap_prove", &mut command));
    processor.send(1, snap_task(vec![7]));
    [&said, &log].iter().for_each(|log| log.await_words(SAID));
    service.lock().is_held = false;
    assert_eq!((printed_proof(process), processor.receive(1)), (vec![7], Ok(json!([7]))));
    assert_eq!(log.text().matches(SAID).count(), 1);
}

#[test]
fn a_job_that_fails_for_the_services_cause_is_posted_again_with_a_new_key() {
    let (url, service) = MockService::start();
    let passing = [(503, "storage_unavailable"), (409, "keys_changed"), (422, "job_too_large")];
    service.lock().failures = passing.into();
    let mut processor = Processor::start("snap_prove", &url, &[]);
    assert_eq!(processor.process(snap_task(vec![7])), Ok(json!([7])));
    assert_eq!(service.lock().keys().len(), 4);

    for (byte, failure) in [(1, (422, "invalid_input")), (2, (500, "prover_failed"))] {
        *service.lock() = MockService { failures: [failure].into(), ..Default::default() };
        processor.fails(snap_task(vec![byte]), failure.1);
        assert_eq!(service.lock().requests.len(), 1);
    }
}

#[test]
fn after_a_failed_read_a_post_is_posted_again_and_sealing_is_read_again() {
    let sectors = [Sector::seal(1)];
    let tasks =
        [("winning_post", post_task(WINNING, &sectors)), ("snap_prove", snap_task(vec![7]))];
    for (stage, task) in tasks {
        let (url, service) = MockService::start();
        service.lock().read_refusal = Some((503, "storage_unavailable"));
        let mut processor = Processor::start(stage, &url, &["--retry-timeout=5m"]);
        processor.send(1, task);
        until(|| service.lock().reads >= 3);
        service.lock().read_refusal = None;
        processor.receive(1).unwrap();
        let service = service.lock();
        assert_eq!(
            (service.keys().len(), service.requests.len() >= 3),
            (1, stage == "winning_post")
        );
    }
}

#[test]
fn a_large_request_that_is_refused_unread_gets_the_cause() {
    let server = Server::start(&["--max-body-size=1MiB"]);
    let mut processor = Processor::start("snap_prove", &server.url, &["--retry-timeout=20s"]);
    processor.fails(snap_task(vec![7; 12 << 20]), "body_too_large");
}
