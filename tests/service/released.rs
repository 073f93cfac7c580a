//! The stores in `tests/released`, which an earlier release wrote.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;

use crate::{
    cluster::Cluster,
    fleet::replica,
    support::{PARAMS, Server, sample, serve, stdout},
};

/// The stored jobs must not expire, however long ago they ended.
const RETENTION: &str = "--retention=1000000h";

fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released/cc52efa").join(name)
}

/// `listing` names what that release last answered to `GET /proofs`.
fn has_every_job(server: &Server, listing: &str) {
    let listing: Value = serde_json::from_slice(&fs::read(stored(listing)).unwrap()).unwrap();
    let jobs = listing["jobs"].as_array().unwrap();
    for status in ["queued", "running", "succeeded", "failed", "cancelled"] {
        assert!(jobs.iter().any(|job| job["status"] == status), "none is {status}");
    }
    for then in jobs {
        let now = server.get(&format!("/proofs/{}?wait=1500", then["id"].as_str().unwrap())).body;
        let had_ended = then["status"] != "queued" && then["status"] != "running";
        assert!(had_ended || now["status"] == "succeeded", "{now}");
        for (field, value) in then.as_object().unwrap() {
            let may_change = ["status", "proof", "progress", "timings"].contains(&field.as_str());
            assert!(now[field] == *value || (may_change && !had_ended), "{field} of {now}");
        }
    }
    let request = fs::read(stored("request.json")).unwrap();
    let repeated = server.post_with(&[("idempotency-key", "first")], request);
    assert_eq!(repeated.body["id"], jobs.last().unwrap()["id"]);
    assert_eq!(server.get("/proofs").body["jobs"].as_array().unwrap().len(), jobs.len());

    // The migrated store finds a new job by what it is for, and the old ones say nothing of that.
    let mut labelled = sample("--kind window_post");
    labelled["request_id"] = "new".into();
    let new = server.post(labelled).body["id"].take();
    for query in ["request_id=new", "registered_proof=StackedDrgWindow2KiBV1_2"] {
        let found = server.get(&format!("/proofs?{query}")).body["jobs"].take();
        assert!(found[0]["id"] == new && found[1].is_null(), "{found}");
    }
}

#[test]
fn a_data_folder_of_cc52efa_opens_whole() {
    let data = TempDir::new().unwrap();
    stdout(Command::new("cp").arg("-rT").arg(stored("data")).arg(data.path()));
    let mut command = serve(&PARAMS, &["--dev-params", RETENTION]);
    has_every_job(&Server::in_folder(&mut command, data.into()), "sqlite.json");
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn a_postgres_queue_of_cc52efa_opens_whole() {
    let cluster = Cluster::start();
    let (url, dump) = (cluster.url(), stored("postgres.sql"));
    stdout(Command::new("psql").args(["-Xq", "-vON_ERROR_STOP=1", &url, "-f"]).arg(dump));
    has_every_job(&replica(&url, &PARAMS, &["--lease=4s", RETENTION]), "postgres.json");
}
