//! What a job is for, and where a waiting one stands.

use std::fs;

use jiff::Timestamp;
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{
    cluster::Cluster,
    fleet::replica,
    support::{Answer, PARAMS, Server, decode, sample, serve, signal, stalled_keys, until},
};

const LABEL: &str = "<b>'a\" & \0b\n%";
const LABEL_IN_QUERY: &str = "%3Cb%3E'a%22%20%26%20%00b%0A%25";

/// `server`'s WindowPoSt key must be stalled.
fn jobs_are_found_by_what_they_are_for(server: &Server) {
    let mut window = sample("--kind window_post --partition-index 3");
    (window["registered_proof"], window["request_id"]) = (json!(10), json!(LABEL));
    let (mut snap, winning) = (sample("--kind snap"), sample("--kind winning_post"));
    snap.as_object_mut().unwrap().remove("miner_id");
    (snap["sector_number"], snap["request_id"]) = (json!(u64::MAX), json!(42));
    let sector = u64::from_le_bytes(decode(&winning["vanilla_proofs"][0])[..8].try_into().unwrap());
    // Each is cancelled, so that no key is generated for it.
    let jobs = [&window, &snap, &winning].map(|request| {
        Answer::from(server.call("DELETE", server.post(request).location(), &[], &[])).body
    });
    let fields = ["miner_id", "registered_proof", "sector_number", "partition_index", "request_id"];
    assert_eq!(
        json!(jobs.each_ref().map(|job| fields.map(|field| &job[field]))),
        json!([
            [1000, "StackedDrgWindow2KiBV1_2", null, 3, LABEL],
            [null, "StackedDrg2KiBV1", u64::MAX, null, "42"],
            [1000, "StackedDrgWinning2KiBV1", sector, null, null],
        ])
    );

    for (query, found) in [
        (format!("request_id={LABEL_IN_QUERY}"), Some(0)),
        ("partition_index=3".into(), Some(0)),
        ("registered_proof=stackeddrgwindow2kibV1_1".into(), Some(0)),
        (format!("sector_number={}&request_id=42", u64::MAX), Some(1)),
        (format!("sector_number={sector}&miner_id=f01000"), Some(2)),
        ("kind=winning_post&registered_proof=0".into(), Some(2)),
        ("partition_index=3&request_id=42".into(), None),
        ("request_id=%25".into(), None),
    ] {
        let expected: Vec<&Value> = found.map(|at: usize| &jobs[at]).into_iter().collect();
        assert_eq!(
            server.get(&format!("/proofs?{query}")).body["jobs"],
            json!(expected),
            "{query}"
        );
    }
    for (query, cause) in [
        ("registered_proof=10", "needs kind"),
        ("registered_proof=Stacked", "is unknown"),
        ("sector_number=-1", "sector_number"),
    ] {
        let problem = server.get(&format!("/proofs?{query}")).body;
        assert!(problem["detail"].as_str().unwrap().contains(cause), "{problem}");
    }

    window["request_id"] = "x".repeat(256).into();
    server.refuses(&window, "malformed_request", "request_id has over 255 bytes");
    window.as_object_mut().unwrap().remove("miner_id");
    server.refuses(&window, "malformed_request", "miner_id is missing");
}

#[test]
fn a_job_says_what_it_is_for_in_the_api_the_log_and_the_page() {
    let ((keys, _stall), log) = (stalled_keys(), NamedTempFile::new().unwrap());
    let mut command = serve(keys.path(), &["--dev-params"]);
    let server = Server::of(command.env("PROOFD_LOG", "info").stderr(log.reopen().unwrap()));
    jobs_are_found_by_what_they_are_for(&server);

    let page = server.text("/");
    assert!(page.contains("partition 3") && page.contains(&format!("sector {}", u64::MAX)));
    assert!(page.contains("&lt;b&gt;'a&quot; &amp;") && !page.contains("<b>'a"), "{page}");
    let fields = format!(
        r#"miner_id=1000 registered_proof="StackedDrgWindow2KiBV1_2" partition_index=3 request_id={LABEL:?}}}: accepted"#
    );
    until(|| fs::read_to_string(&log).unwrap().contains("accepted a 2KiB WinningPoSt"));
    let log = fs::read_to_string(&log).unwrap();
    assert!(log.contains(&fields), "{log}");
}

/// `server` has one prover.
fn waiting_jobs_have_places_and_ends(server: &Server, most_running: usize) {
    let mut request = sample("--kind window_post");
    let first = server.ended(&server.post(&request));
    signal("STOP", server.prover(0)["pid"].as_u64().unwrap());
    let running: Vec<_> = (0..most_running).map(|_| server.post(&request)).collect();
    running.iter().for_each(|job| server.await_running(job));
    let later = server.post(&request);
    request["deadline"] = "2030-01-01T00:00:00Z".into();
    let sooner = server.post(&request);
    until(|| server.get(later.location()).body["queue_position"] == 2);

    let now = Timestamp::now();
    let listed = server.get("/proofs?status=queued").body["jobs"].take();
    assert_eq!((&listed[0]["id"], &listed[0]["queue_position"]), (&sooner.body["id"], &json!(1)));
    let [sooner, later] = [0, 1].map(|at: usize| {
        let end: Timestamp = listed[at]["estimated_end"].as_str().unwrap().parse().unwrap();
        end.duration_since(now).as_millis() as i64
    });
    let each = first["timings"]["prove_ms"].as_i64().unwrap();
    assert!(sooner >= each && later - sooner == each, "{sooner}, {later}, {each}");
    assert!(server.text("/").contains("place 2, to end about "));
    let started = server.get(running[0].location()).body;
    assert!(started["queue_position"].is_null() && started["estimated_end"].is_null());
}

#[test]
fn a_waiting_job_has_its_place_and_an_estimated_end() {
    waiting_jobs_have_places_and_ends(&Server::start(&["--devices=0"]), 3);
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_finds_jobs_by_what_they_are_for_and_places_those_that_wait() {
    let (cluster, (keys, _stall)) = (Cluster::start(), stalled_keys());
    jobs_are_found_by_what_they_are_for(&replica(&cluster.url(), keys.path(), &[]));
    waiting_jobs_have_places_and_ends(&replica(&cluster.url(), &PARAMS, &[]), 2);
}
