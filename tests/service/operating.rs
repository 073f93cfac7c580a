//! `proofd status`, `jobs` and `cancel`

use std::{fs, process::Command};

use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::support::{
    Server, WINDOW_PAIR, exits, json_of, lone_derived_key, proofd, sample, serve, stalled_keys,
    stdout, until,
};

pub fn against(server: &Server, words: &str) -> Command {
    let mut command = proofd();
    command.args(words.split(' ')).env("PROOFD_URL", &server.url);
    command
}

#[test]
fn jobs_are_listed_and_cancelled_by_the_apis_filters() {
    let (keys, _stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    let post = |miner: u64, request_id: &str| {
        let mut request = sample("--kind window_post");
        (request["miner_id"], request["request_id"]) = (miner.into(), request_id.into());
        server.post(request).body["id"].as_str().unwrap().to_owned()
    };
    let [first, second, third] = [post(1, "a&b=c"), post(2, "\u{1b}[2J"), post(3, "c")];
    let ids = |words: &str| {
        let (code, jobs) = json_of(&mut against(&server, words));
        assert_eq!(code, 0);
        jobs.as_array().unwrap().iter().map(|job| job["id"].clone()).collect::<Value>()
    };
    assert_eq!(ids("jobs --kind=window_post --limit=2"), json!([third, second]));
    assert_eq!(ids("jobs --request-id=a&b=c"), json!([first]));
    assert_eq!(ids("jobs --miner-id=f02"), json!([second]));
    assert_eq!(ids("jobs --kind=porep"), json!([]));
    let table = stdout(&mut against(&server, "jobs"));
    assert!(table.contains(&first) && table.contains(r"\u{1b}[2J") && !table.contains('\u{1b}'));
    assert!(exits(3, &mut against(&server, "jobs --miner-id=me")).contains("ID address"));

    exits(2, &mut against(&server, "cancel"));
    exits(2, &mut against(&server, &format!("cancel {first} --kind=porep")));
    assert!(exits(2, &mut against(&server, "cancel --status=failed")).contains("only a queued"));
    let unknown = uuid::Uuid::new_v4();
    let said = exits(3, &mut against(&server, &format!("cancel {unknown} {first}")));
    assert!(said.contains(&format!("there is no job {unknown}")), "{said}");
    assert_eq!(ids("cancel --request-id=c"), json!([third]));
    assert_eq!(ids("jobs --status=cancelled"), json!([third, first]));
    assert_eq!(ids("cancel --kind=window_post"), json!([second]));
}

#[test]
fn the_status_the_page_and_the_log_say_what_a_derived_key_would_save_until_it_is_there() {
    let ((keys, derived), log) = (lone_derived_key(), NamedTempFile::new().unwrap());
    fs::write(derived.with_extension("params"), &WINDOW_PAIR[0]).unwrap();
    fs::rename(&derived, keys.path().join("aside")).unwrap();
    let mut command = serve(keys.path(), &["--dev-params"]);
    let server = Server::of(command.env("PROOFD_LOG", "warn").stderr(log.reopen().unwrap()));
    let advice = "the 2KiB WindowPoSt has no derived key, which would save about a tenth";
    let status = || stdout(&mut against(&server, "status"));
    until(|| fs::read_to_string(&log).unwrap().contains(advice));
    assert!(status().contains(advice) && server.text("/").contains(advice));
    assert!(status().contains("0 jobs running"));

    fs::rename(keys.path().join("aside"), &derived).unwrap();
    until(|| !status().contains(advice));
    let (_, report) = json_of(&mut against(&server, "status"));
    let derived = report["keys"].as_array().unwrap().iter().filter(|key| key["derived"] == true);
    assert_eq!(derived.map(|key| &key["kind"]).collect::<Vec<_>>(), ["window_post"]);
    assert_eq!(report["replicas"], json!([]));
    assert_eq!(fs::read_to_string(&log).unwrap().matches(advice).count(), 1);
}
