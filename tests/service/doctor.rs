//! `proofd doctor`

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    PARAMS, Server, VERSION_1, WINDOW_PAIR, exits, json_of, lone_derived_key, proofd, sample,
    window_key, with_wrong_points,
};

fn doctor(keys: &Path, flags: &str) -> Command {
    let mut command = proofd();
    command.args(["doctor", "--sector-size=2KiB", "--params-dir"]).arg(keys).args(flags.split(' '));
    command.env("PROOFD_DATA_DIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

/// With no device there is no self-test, which takes a CPU seconds.
const NO_DEVICE: &str = "--backend=cuda --devices=99";

#[track_caller]
fn check(report: &Value, name: &str, status: &str, words: &str) {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let found = found.unwrap_or_else(|| panic!("{report:#}"));
    assert!(found["status"] == status && found.to_string().contains(words), "{found}");
    assert_eq!(found["fix"].is_null(), status == "ok");
}

#[test]
fn it_passes_a_machine_that_proves() {
    let flags = "--kind=window_post --dev-params --memory-limit=2GiB";
    let (code, report) = json_of(&mut doctor(window_key().parent().unwrap(), flags));
    assert_eq!((code, &report["can_prove"]), (0, &json!(["window_post"])), "{report:#}");
    assert!(report["checks"][1]["detail"].as_str().unwrap().contains("proof verified"));
    check(&report, "2KiB WindowPoSt", "warning", "no derived key, which would save about a tenth");
    check(&report, "2KiB WindowPoSt", "warning", "proofd params derive --kind window_post");
    check(&report, "memory", "ok", "2.0 GiB, set by --memory-limit");
}

#[test]
fn it_names_what_is_wrong_with_the_gpu_the_folders_and_the_keys() {
    let (key, dir) = (window_key(), TempDir::new().unwrap());
    fs::copy(&key, dir.path().join(key.file_name().unwrap())).unwrap();
    let mut command = doctor(dir.path(), &format!("--kind=window_post,winning_post {NO_DEVICE}"));
    command.arg("--data-dir").arg(key.join("data"));
    assert!(exits(1, &mut command).contains("failed: driver, data folder, 2KiB WindowPoSt"));
    let (_, report) = json_of(&mut command);
    assert_eq!(report["can_prove"], json!([]));
    check(&report, "driver", "failed", "no GPU");
    check(&report, "data folder", "failed", ".params is not a folder");
    check(&report, "2KiB WindowPoSt", "failed", "key is not the network's");
    let advice = format!(
        "fetch --kind winning_post --sector-size 2KiB --params-dir {}",
        dir.path().display()
    );
    check(&report, "2KiB WinningPoSt", "failed", &advice);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn it_goes_by_the_key_that_would_be_used() {
    let (keys, derived) = lone_derived_key();
    let (public, name) = (derived.with_extension("params"), "2KiB WindowPoSt");
    let report =
        |flags: &str| json_of(&mut doctor(keys.path(), &format!("--kind=window_post {flags}"))).1;
    let with_device = || report("--dev-params --backend=cpu --memory-limit=2GiB");
    check(&with_device(), name, "ok", "a derived development key");
    check(&report(NO_DEVICE), name, "failed", "derived key is not the network's");

    fs::write(&public, "cut").unwrap();
    check(&with_device(), name, "warning", "key, which its jobs can do without, is damaged");
    fs::write(&public, &WINDOW_PAIR[0]).unwrap();
    fs::write(&derived, VERSION_1).unwrap();
    check(&with_device(), name, "warning", "is of version 1, and a new one is faster");

    fs::remove_file(&public).unwrap();
    check(&report(NO_DEVICE), name, "failed", "its derived key of version 1 needs it");
    fs::write(&derived, "cut").unwrap();
    check(&report(NO_DEVICE), name, "failed", "put a sound derived key");
}

#[test]
fn a_proof_with_the_very_keys_finds_wrong_points_that_nothing_else_does() {
    let (keys, derived) = lone_derived_key();
    fs::write(&derived, with_wrong_points(&WINDOW_PAIR[1])).unwrap();
    let flags = "--prove --kind=window_post,winning_post --dev-params --memory-limit=2GiB";
    let (code, report) = json_of(&mut doctor(keys.path(), flags));
    assert_eq!((code, &report["can_prove"]), (1, &json!([])));
    check(&report, "2KiB WindowPoSt", "ok", "a derived development key");
    check(&report, "2KiB WindowPoSt proof", "failed", "verifier rejected the proof");
    check(&report, "2KiB WinningPoSt proof", "failed", "there is no key");
    assert_eq!(fs::read_dir(&keys).unwrap().count(), 1);

    // The public key stands in, so the job itself succeeds.
    fs::write(derived.with_extension("params"), &WINDOW_PAIR[0]).unwrap();
    let (_, report) = json_of(&mut doctor(keys.path(), flags));
    check(&report, "2KiB WindowPoSt proof", "failed", "the derived key gave no valid proof");
}

#[test]
fn a_self_test_that_cannot_run_fails_its_device() {
    let mut command = doctor(&PARAMS, "--kind=window_post --dev-params --backend=cpu");
    let (code, report) = json_of(command.env("TMPDIR", window_key()));
    check(&report, "CPU", "failed", "the self-test failed");
    assert_eq!((code, &report["can_prove"]), (1, &json!([])));
}

#[test]
fn it_wants_the_memory_that_the_service_does() {
    // Jobs get a quarter, which holds the request and not its witness.
    let server = Server::start(&["--backend=cpu", "--memory-limit=1MiB"]);
    let problem = server.problem(sample("--kind winning_post"));
    let needed = problem["detail"].as_str().unwrap().split(" (").next().unwrap();
    let needed = needed.strip_prefix("the job needs ").unwrap();

    let flags = format!("--kind=winning_post --memory-limit=1MiB {NO_DEVICE}");
    let (_, report) = json_of(&mut doctor(&PARAMS, &flags));
    check(&report, "2KiB WinningPoSt", "failed", &format!("about {needed} of the host's"));
}
