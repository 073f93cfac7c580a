//! `proofd doctor`

use std::{fs, path::Path, process::Command};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PARAMS, Server, exits, json_of, proofd, sample, window_key};

fn doctor(keys: &Path, flags: &str) -> Command {
    let mut command = proofd();
    command.args(["doctor", "--sector-size=2KiB", "--params-dir"]).arg(keys).args(flags.split(' '));
    command.env("PROOFD_DATA_DIR", env!("CARGO_TARGET_TMPDIR"));
    command
}

#[track_caller]
fn check<'a>(report: &'a Value, name: &str, status: &str, words: &str) -> &'a Value {
    let found = report["checks"].as_array().unwrap().iter().find(|check| check["name"] == name);
    let found = found.unwrap_or_else(|| panic!("{report:#}"));
    assert!(found["status"] == status && found.to_string().contains(words), "{found}");
    assert_eq!(found["fix"].is_null(), status == "ok");
    found
}

#[test]
fn it_passes_a_machine_that_proves_and_says_what_keys_lack() {
    let (key, dir) = (window_key(), TempDir::new().unwrap());
    let (code, report) =
        json_of(&mut doctor(&PARAMS, "--kind=window_post --dev-params --memory-limit=2GiB"));
    assert_eq!((code, &report["can_prove"]), (0, &json!(["window_post"])), "{report:#}");
    assert!(report["checks"][1]["detail"].as_str().unwrap().contains("proof verified"));
    check(&report, "memory", "ok", "2.0 GiB, set by --memory-limit");

    fs::copy(&key, dir.path().join(key.file_name().unwrap())).unwrap();
    let (code, report) = json_of(&mut doctor(dir.path(), "--kind=window_post,winning_post"));
    assert_eq!((code, &report["can_prove"]), (1, &json!([])));
    check(&report, "2KiB WindowPoSt", "failed", "key is not the network's");
    check(
        &report,
        "2KiB WinningPoSt",
        "failed",
        "params fetch --kind winning_post --sector-size 2KiB",
    );
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1);
}

#[test]
fn it_wants_the_memory_that_the_service_does() {
    // Jobs get a quarter, which holds the request and not its witness.
    let flags = ["--backend=cpu", "--memory-limit=1MiB"];
    let problem = Server::start(&flags).problem(sample("--kind winning_post"));
    let needed = problem["detail"].as_str().unwrap().split(" (").next().unwrap();
    let needed = needed.strip_prefix("the job needs ").unwrap();

    let flags = format!("--kind=winning_post --dev-params {}", flags.join(" "));
    let (code, report) = json_of(&mut doctor(&PARAMS, &flags));
    let found = check(&report, "2KiB WinningPoSt", "failed", &format!("{needed} of the host's"));
    assert!(code == 1 && found["detail"].as_str().unwrap().contains("of CPU"), "{found}");
}

#[test]
fn it_names_a_missing_gpu_and_a_folder_that_is_none() {
    let mut command =
        doctor(&PARAMS, "--kind=window_post --dev-params --backend=cuda --devices=99");
    command.arg("--data-dir").arg(window_key().join("data"));
    assert!(exits(1, &mut command).contains("failed: driver, data folder, 2KiB WindowPoSt"));
    let (_, report) = json_of(&mut command);
    check(&report, "driver", "failed", "no GPU");
    check(&report, "data folder", "failed", ".params is not a folder");
}
