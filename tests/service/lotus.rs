//! `proofd lotus-worker`. The calls' values are those of the examples in Lotus's
//! `api-methods-worker.md` and `api-methods-miner.md`. `sealed.rs` gets real proofs through it.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use crate::{
    log::Log,
    lotus_miner::{MINERS_TOKEN, Miner, READERS_TOKEN, WORKERS_TOKEN},
    mock::MockService,
    support::{Server, exits, sample, until},
};

const CID: &str = "bafy2bzacea3wsdh6y3a36tb3skempjoxqpuyompjbmfeyf34fi3uy6uue42v4";

pub fn sector() -> Value {
    json!({"ID": {"Miner": 1000, "Number": 9}, "ProofType": 8})
}

pub fn stored_calls(data: &TempDir) -> usize {
    let files = fs::read_dir(data.path().join("lotus-calls")).into_iter().flatten();
    files.filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "json").count()
}

#[test]
fn it_describes_itself_only_to_an_admin_of_its_miner() {
    let (miner, (service, _), data) =
        (Miner::start(), MockService::start(), TempDir::new().unwrap());
    let mut command = miner.worker_command(&service, data.path());
    let log = Log::of(&mut command);
    command.args(["--max-tasks=5", "--worker-name=prover"]).env("PROOFD_LOG", "trace");
    let worker = miner.joined_by(&mut command);
    assert_eq!(miner.state.lock().joins, [&*worker.url]);

    assert_eq!(worker.call("Version", json!([])), 0x01_07_00);
    assert_eq!(worker.call("Paths", Value::Null), json!([]));
    let session = worker.call("Session", json!([]));
    assert!(!session.as_str().unwrap().parse::<Uuid>().unwrap().is_nil());
    assert_eq!(worker.call("Session", json!([])), session);
    let tasks = ["seal/v0/commit/2", "seal/v0/provereplicaupdate/2"];
    assert_eq!(worker.call("TaskTypes", json!([])), json!({tasks[0]: {}, tasks[1]: {}}));

    let info = worker.call("Info", json!([]));
    let resources = &info["Resources"];
    assert_eq!((&info["Hostname"], &resources["CPUs"]), (&json!("prover"), &json!(5)));
    assert!(resources["MemPhysical"].as_u64().unwrap() > 0);
    let one_cpu = json!({
        "MinMemory": 0, "MaxMemory": 0, "GPUUtilization": 0, "MaxParallelism": 1,
        "MaxParallelismGPU": 0, "BaseMinMemory": 0, "MaxConcurrent": 0,
    });
    for task in tasks {
        (0..20)
            .for_each(|seal| assert_eq!(resources["Resources"][task][seal.to_string()], one_cpu));
    }

    let version = json!({"jsonrpc": "2.0", "id": 1, "method": "Filecoin.Version"});
    for authorization in ["", "Bearer forged", &format!("Bearer {READERS_TOKEN}"), MINERS_TOKEN] {
        assert_eq!(worker.post(authorization, &version), (401, Value::Null));
    }
    log.await_words("joined the miner");
    let log = log.text();
    assert!([WORKERS_TOKEN, MINERS_TOKEN, READERS_TOKEN].iter().all(|token| !log.contains(token)));
}

#[test]
fn the_documented_calls_become_requests_and_their_proofs_return() {
    let (miner, (url, service), data) =
        (Miner::start(), MockService::start(), TempDir::new().unwrap());
    let worker = miner.joined_by(&mut miner.worker_command(&url, data.path()));
    let cid = |suffix: &str| json!({"/": format!("{CID}{suffix}")});
    let cases = [
        (
            "SealCommit2",
            json!([sector(), "Bw=="]),
            json!({"kind": "porep", "registered_proof": "StackedDrg32GiBV1_1", "miner_id": 1000,
                   "sector_number": 9, "request_id": "s-t01000-9", "vanilla_proof": "Bw=="}),
        ),
        (
            "ProveReplicaUpdate2",
            json!([sector(), cid(""), cid("r"), cid("d"), ["Ynl0ZSBhcnJheQ=="]]),
            json!({"kind": "snap", "registered_proof": "StackedDrg32GiBV1", "miner_id": 1000,
                   "sector_number": 9, "request_id": "s-t01000-9", "comm_r_old": CID,
                   "comm_r_new": cid("r")["/"], "comm_d_new": cid("d")["/"],
                   "vanilla_proofs": ["Ynl0ZSBhcnJheQ=="]}),
        ),
    ];
    for (method, params, request) in cases {
        let call = worker.call(method, params);
        let id: Uuid = call["ID"].as_str().unwrap().parse().unwrap();
        assert_eq!(call, json!({"Sector": {"Miner": 1000, "Number": 9}, "ID": id}));
        let expected = (format!("Filecoin.Return{method}"), json!([call, "Bw==", null]));
        assert_eq!(miner.result_of(&call), expected);
        assert_eq!(service.lock().requests.last().unwrap().1, request);
    }
    until(|| stored_calls(&data) == 0);
}

#[test]
fn a_call_outlasts_a_full_queue_and_a_restart_of_each_side() {
    let (miner, (url, service), data) =
        (Miner::start(), MockService::start(), TempDir::new().unwrap());
    let start = || miner.joined_by(&mut miner.worker_command(&url, data.path()));
    service.lock().post_refusal = Some((429, "queue_full"));
    let worker = start();
    let call = worker.call("SealCommit2", json!([sector(), "Bw=="]));
    until(|| service.lock().requests.len() >= 2);
    drop(worker);

    fs::write(data.path().join("lotus-calls/cut-off.partial"), "{").unwrap();
    miner.state.lock().refusal = Some("the miner is stopping");
    service.lock().post_refusal = None;
    let worker = start();
    until(|| miner.state.lock().refused >= 2);
    assert_eq!(fs::read_dir(data.path().join("lotus-calls")).unwrap().count(), 1);

    *miner.state.lock() = Default::default();
    miner.state.lock().session = Uuid::new_v4();
    assert_eq!(miner.result_of(&call).1, json!([call, "Bw==", null]));
    until(|| miner.state.lock().joins == [worker.url.clone()] && stored_calls(&data) == 0);

    // The miner makes the call again, and aborts it.
    miner.state.lock().refusal = Some("callRes channel already has a response");
    worker.call("SealCommit2", json!([sector(), "Bw=="]));
    until(|| miner.state.lock().refused > 0 && stored_calls(&data) == 0);
    assert_eq!(miner.state.lock().refused, 1);
    let requests = &service.lock().requests;
    assert!(requests.len() >= 4 && requests.iter().all(|request| *request == requests[0]));
}

#[test]
fn bad_input_gets_its_cause_and_other_calls_go_on() {
    let (miner, server, data) = (Miner::start(), Server::start(&[]), TempDir::new().unwrap());
    let worker = miner.joined_by(&mut miner.worker_command(&server.url, data.path()));

    let refusals = [
        ("SealPreCommit1", json!([]), -32601, "'Filecoin.SealPreCommit1' not found"),
        ("SealCommit2", json!([]), -32602, "the sector is missing"),
        ("SealCommit2", json!([{"ID": {"Miner": 1}}, "Bw=="]), -32602, "missing field `Number`"),
    ];
    for (method, params, code, cause) in refusals {
        worker.fails(method, params, code, cause);
    }
    let (_, cut_short) = worker.post(&format!("Bearer {MINERS_TOKEN}"), r#"{"method": "#);
    assert_eq!(cut_short["error"]["code"], -32700);

    let c1 = sample("--kind porep")["vanilla_proof"].take();
    let small = json!({"ID": {"Miner": 1000, "Number": 0}, "ProofType": 5});
    let unknown = json!({"ID": {"Miner": 1000, "Number": 9}, "ProofType": 99});
    let cid = json!({"/": CID});
    let failures = [
        ("SealCommit2", json!([sector(), "Bw=="]), "vanilla_proof is not JSON"),
        ("SealCommit2", json!([small, c1]), "do not give the vanilla proof's replica id"),
        ("SealCommit2", json!([sector(), null]), "the Commit1 output is empty"),
        ("SealCommit2", json!([sector()]), "SealCommit2 cannot take 1 parameters"),
        ("SealCommit2", json!([unknown, "Bw=="]), "\"99\" is unknown"),
        ("ProveReplicaUpdate2", json!([sector(), cid, null, cid, []]), "newSealed is empty"),
        (
            "ProveReplicaUpdate2",
            json!([sector(), cid, cid, cid, ["Bw=="]]),
            "comm_r_old is not hex",
        ),
    ];
    let calls = failures.map(|(method, params, cause)| (worker.call(method, params), cause));
    for (call, cause) in calls {
        let (_, result) = miner.result_of(&call);
        assert_eq!((&result[1], &result[2]["Code"]), (&Value::Null, &json!(0)));
        assert!(result[2]["Message"].as_str().unwrap().contains(cause), "{result}");
    }

    until(|| stored_calls(&data) == 0);
}

#[test]
fn a_wrong_setting_stops_it_with_the_cause() {
    let (miner, data) = (Miner::start(), TempDir::new().unwrap());
    let server = Server::start(&[
        "--token=right",
        r#"--named-tokens={viewer = {token = "reads", role = "read"}}"#,
    ]);
    let command = || miner.worker_command(&server.url, data.path());
    let with_info =
        |code, info: &str| exits(code, command().arg("--token=right").env("MINER_API_INFO", info));

    assert!(exits(2, command().env_remove("MINER_API_INFO")).contains("set MINER_API_INFO"));
    let said = with_info(2, "secret:miner");
    assert!(said.contains("neither a URL nor a multiaddress") && !said.contains("secret"));
    let info = miner.api_info("secret");
    for (slip, cause) in [
        (format!("\"{info}\""), "its quotes were left in"),
        (format!("MINER_API_INFO={info}"), "name was left in"),
        (format!("export MINER_API_INFO='{info}'"), "name was left in"),
    ] {
        let said = with_info(2, &slip);
        assert!(said.contains(cause) && said.contains("from MINER_API_INFO"), "{said}");
        assert!(!said.contains("secret"), "{said}");
    }
    assert!(
        with_info(6, &miner.api_info("forged")).contains("refuses the token in MINER_API_INFO")
    );
    assert!(with_info(6, &miner.api_info(READERS_TOKEN)).contains("lacks the permission admin"));
    assert!(exits(6, command().arg("--token=wrong")).contains("proofd refuses the token"));
    assert!(exits(6, command().arg("--token=reads")).contains("proofd refuses the token"));
    assert!(miner.state.lock().joins.is_empty());

    assert!(exits(2, command().arg("--token=a\nb")).contains("control character"));
    let _first = miner.joined_by(command().arg("--token=right"));
    assert!(exits(1, &mut command()).contains("give each its own --data-dir"));
}
