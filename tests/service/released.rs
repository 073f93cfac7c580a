//! What earlier releases stored, in `tests/released`.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    access::is_private,
    cluster::Cluster,
    fleet::replica,
    lotus::stored_calls,
    lotus_miner::Miner,
    mock::MockService,
    support::{PARAMS, Server, sample, serve, stdout, until},
};

/// The stored jobs must not expire, however long ago they ended.
const RETENTION: &str = "--retention=1000000h";
const RELEASES: [&str; 2] = ["cc52efa", "8e42446"];

fn stored(release: &str, name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(release).join(name)
}

fn copy_of(release: &str, folder: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    stdout(Command::new("cp").arg("-rT").arg(stored(release, folder)).arg(copy.path()));
    copy
}

fn repeat_first_job(server: &Server, release: &str) -> Value {
    let request = fs::read(stored(release, "request.json")).unwrap();
    server.post_with(&[("idempotency-key", "first")], request).body
}

/// `listing` names what that release last answered to `GET /proofs`.
fn has_every_job(server: &Server, release: &str, listing: &str) {
    let listing: Value =
        serde_json::from_slice(&fs::read(stored(release, listing)).unwrap()).unwrap();
    let jobs = listing["jobs"].as_array().unwrap();
    for status in ["queued", "running", "succeeded", "failed", "cancelled"] {
        assert!(jobs.iter().any(|job| job["status"] == status), "none is {status}");
    }
    for then in jobs {
        let now = server.get(&format!("/proofs/{}?wait=1500", then["id"].as_str().unwrap())).body;
        let had_ended = then["status"] != "queued" && then["status"] != "running";
        assert!(had_ended || now["status"] == "succeeded", "{now}");
        for (field, value) in then.as_object().unwrap() {
            let may_change =
                ["status", "proof", "progress", "timings", "queue_position", "estimated_end"]
                    .contains(&field.as_str());
            assert!(now[field] == *value || (may_change && !had_ended), "{field} of {now}");
        }
    }
    assert_eq!(repeat_first_job(server, release)["id"], jobs.last().unwrap()["id"]);
    assert_eq!(server.get("/proofs").body["jobs"].as_array().unwrap().len(), jobs.len());

    // The migrated store finds a new job by what it is for, and the old ones that say so.
    let mut labelled = sample("--kind window_post");
    labelled["request_id"] = "new".into();
    let new = server.post(labelled).body["id"].take();
    let typed = jobs.iter().filter(|job| job["registered_proof"].is_string()).count();
    for (query, old) in
        [("request_id=new", 0), ("registered_proof=StackedDrgWindow2KiBV1_2", typed)]
    {
        let found = server.get(&format!("/proofs?{query}")).body["jobs"].take();
        assert!(found[0]["id"] == new && found.as_array().unwrap().len() == 1 + old, "{found}");
    }
}

#[test]
fn a_data_folder_opens_whole() {
    for release in RELEASES {
        let mut command = serve(&PARAMS, &["--dev-params", RETENTION]);
        let server = Server::in_folder(&mut command, copy_of(release, "data").into());
        has_every_job(&server, release, "sqlite.json");
        for name in ["", "spool", "jobs.sqlite", "jobs.sqlite-wal", "jobs.sqlite-shm"] {
            assert!(is_private(&server.data.path().join(name)), "{name}");
        }
    }
}

#[test]
fn a_proof_of_unknown_keys_is_not_given_for_the_networks() {
    for release in RELEASES {
        let mut command = serve(&PARAMS, &[RETENTION]);
        let server = Server::in_folder(&mut command, copy_of(release, "data").into());
        let job = repeat_first_job(&server, release);
        assert!(job["status"] == "queued" && job["proof"].is_null(), "{job}");
    }
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn a_postgres_queue_opens_whole() {
    for release in RELEASES {
        let cluster = Cluster::start();
        let (url, dump) = (cluster.url(), stored(release, "postgres.sql"));
        stdout(Command::new("psql").args(["-Xq", "-vON_ERROR_STOP=1", &url, "-f"]).arg(dump));
        let server = replica(&url, &PARAMS, &["--lease=4s", RETENTION]);
        has_every_job(&server, release, "postgres.json");
    }
}

#[test]
fn a_lotus_worker_answers_the_calls_in_its_folder() {
    let (miner, (url, service), data) =
        (Miner::start(), MockService::start(), copy_of("8e42446", "worker"));
    let _worker = miner.joined_by(&mut miner.worker_command(&url, data.path()));
    let call = json!({
        "ID": "db35a142-7960-4e87-852e-e0e048a8b707",
        "Sector": {"Miner": 1000, "Number": 9},
    });
    assert_eq!(miner.result_of(&call).1, json!([call, "Bw==", null]));
    assert_eq!(service.lock().requests.len(), 1);
    until(|| stored_calls(&data) == 0);
    assert!(is_private(&data.path().join("lotus-calls")));
}
