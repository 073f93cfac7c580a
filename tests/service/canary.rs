//! The sample WinningPoSts that a service proves by itself.

use std::{fs, path::PathBuf};

use serde_json::json;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, generate, replace, serve, signal, until, with_wrong_points};

const FAILING: &str = r#"proofd_prover_canary_failing{prover="0"}"#;

/// A folder with a copy of the shared WinningPoSt key, and that copy.
fn own_key() -> (TempDir, PathBuf) {
    let (keys, shared) =
        (TempDir::new().unwrap(), generate(&PARAMS, &["--kind=winning_post"]).remove(0));
    let own = keys.path().join(shared.file_name().unwrap());
    fs::copy(shared, &own).unwrap();
    (keys, own)
}

#[test]
fn a_key_that_is_found_is_loaded_before_the_service_is_ready_and_again_by_a_new_worker() {
    let (keys, _) = own_key();
    let server =
        Server::with_keys(keys.path(), &["--dev-params", "--devices=0", "--canary-interval=1h"]);
    until(|| server.is_ready());
    let first = server.prover(0);
    assert_eq!(first["resident_keys"], json!(["2KiB WinningPoSt"]));
    assert!(first["canary_fault"].is_null() && server.metric(FAILING) == 0);
    // It is no job, and no key is made for it.
    assert_eq!(server.get("/proofs").body["jobs"], json!([]));
    assert!(!server.text("/timeline").contains("_START"));
    assert_eq!(fs::read_dir(keys.path()).unwrap().count(), 1);

    signal("KILL", first["pid"].as_u64().unwrap());
    until(|| {
        server.prover(0)["restarts"] == 1
            && server.prover(0)["resident_keys"] == first["resident_keys"]
    });
}

#[test]
fn a_key_with_wrong_points_shows_with_no_job_until_it_is_repaired() {
    let (keys, path) = own_key();
    let whole = fs::read(&path).unwrap();
    let replace = |bytes: &[u8]| replace(&path, bytes);
    let (mut wrong, last) = (whole.clone(), whole.len() - 192);
    wrong.copy_within(last - 192..last, last);
    replace(&wrong);
    let server =
        Server::with_keys(keys.path(), &["--dev-params", "--devices=0", "--canary-interval=1h"]);
    until(|| server.metric(FAILING) == 1);
    until(|| {
        server.get("/readyz").body["detail"]
            .to_string()
            .contains("a sample 2KiB WinningPoSt has failed")
    });
    assert_eq!(server.get("/readyz?for=winning_post&sector_size=2KiB").status, 503);

    replace(&whole);
    until(|| server.is_ready());
    assert_eq!((server.metric(FAILING), &server.prover(0)["restarts"]), (0, &json!(0)));
}

#[test]
fn a_lone_derived_key_is_proved_with_and_named_when_its_points_are_wrong() {
    let keys = TempDir::new().unwrap();
    let [public, path] =
        generate(keys.path(), &["--kind=winning_post", "--derived"]).try_into().unwrap();
    fs::remove_file(public).unwrap();
    let whole = fs::read(&path).unwrap();
    replace(&path, &with_wrong_points(&whole));
    let server =
        Server::with_keys(keys.path(), &["--dev-params", "--devices=0", "--canary-interval=1h"]);
    until(|| server.prover(0)["canary_fault"].to_string().contains(path.to_str().unwrap()));
    assert!(!server.is_ready());

    replace(&path, &whole);
    until(|| server.is_ready());
    until(|| server.prover(0)["resident_keys"] == json!(["2KiB WinningPoSt (derived)"]));
    assert_eq!(server.metric(FAILING), 0);
}

#[test]
fn a_prover_that_goes_wrong_later_is_the_one_that_is_named() {
    let ((keys, _), faults) = (own_key(), TempDir::new().unwrap());
    let flags = ["--dev-params", "--devices=0,0", "--canary-interval=1s", "--prover-faults"];
    let server = Server::of(serve(keys.path(), &flags).arg(faults.path()));
    until(|| server.is_ready());
    fs::write(faults.path().join("prover-1"), "wrong").unwrap();
    until(|| server.prover(1)["canary_fault"].to_string().contains("verifier rejected"));
    assert!(server.prover(0)["canary_fault"].is_null() && server.is_ready());
}

#[test]
fn a_prover_that_hangs_in_its_first_canary_keeps_no_other_from_being_ready() {
    let ((keys, _), faults) = (own_key(), TempDir::new().unwrap());
    fs::write(faults.path().join("prover-0"), "hang").unwrap();
    let flags = ["--dev-params", "--devices=0,0", "--canary-interval=1h", "--prover-faults"];
    let server = Server::of(serve(keys.path(), &flags).arg(faults.path()));
    until(|| server.is_ready());
    assert_eq!(server.prover(1)["resident_keys"], json!(["2KiB WinningPoSt"]));
}
