//! cuzk's protocol, with the messages that Curio sends.

use std::{
    fs,
    io::{Read, Write},
    net::TcpListener,
    os::unix::net::UnixStream,
    path::Path,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::{
    grpc_client::{Client, Wire},
    support::{PARAMS, Server, complaint, decode, encode, sample, serve, stalled_keys, until},
};

pub fn start(keys: &Path, flags: &[&str]) -> (Server, Client, TempDir) {
    let dir = TempDir::new().unwrap();
    let socket = dir.path().join("cuzk.sock");
    let listen = format!("--grpc-listen=unix://{}", socket.display());
    let server =
        Server::with_keys(keys, &[&["--dev-params", "--devices=0", &listen], flags].concat());
    (server, Client::unix(&socket), dir)
}

/// A sample, as Curio would submit it.
pub fn submission(request: &Value, request_id: &str) -> Wire {
    let (kind, chain_number, priority) = match request["kind"].as_str().unwrap() {
        "porep" => (1, 5, 2),
        "snap" => (2, 0, 2),
        "window_post" => (3, 10, 3),
        _ => (4, 0, 4),
    };
    let mut wire = Wire::default()
        .with(1, request_id)
        .with_number(2, kind)
        .with_number(3, 2048)
        .with_number(4, chain_number)
        .with_number(5, priority);
    if kind == 1 {
        let c1 = json!({"SectorNum": request["sector_number"], "Phase1Out": request["vanilla_proof"], "SectorSize": 2048});
        wire = wire.with(10, c1.to_string());
    }
    for vanilla in request["vanilla_proofs"].as_array().into_iter().flatten() {
        wire = wire.with(11, decode(vanilla));
    }
    for (field, name) in [(20, "sector_number"), (21, "miner_id")] {
        wire = wire.with_number(field, request[name].as_u64().unwrap_or(0));
    }
    for (field, name) in
        [(22, "randomness"), (30, "comm_r_old"), (31, "comm_r_new"), (32, "comm_d_new")]
    {
        wire = wire.with(field, hex::decode(request[name].as_str().unwrap_or_default()).unwrap());
    }
    wire
}

fn prove(client: &Client, submission: &Wire) -> Wire {
    client.call("Prove", &Wire::default().with(1, &submission.0)).get(1)
}

fn about(id: &str) -> Wire {
    Wire::default().with(1, id)
}

fn job(server: &Server, id: &str) -> Value {
    server.get(&format!("/proofs/{id}")).body
}

#[test]
fn a_proof_is_a_job_of_the_same_queue_and_a_retry_finds_it() {
    let (server, client, _dir) = start(&PARAMS, &[]);
    let call = submission(&sample("--kind window_post"), "wdpost-1000-0");
    let result = prove(&client, &call);
    let (id, proof) = (result.text(1), result.get(3).0);
    let seen = job(&server, &id);
    assert_eq!(
        (result.number(2), &seen["proof"], &seen["priority"]),
        (1, &encode(&proof), &json!("high"))
    );
    assert_eq!(
        (&seen["request_id"], &seen["partition_index"]),
        (&json!("wdpost-1000-0"), &json!(0))
    );
    for (field, stage) in (10..).zip(["queued_ms", "key_ms", "witness_ms", "prove_ms", "total_ms"])
    {
        assert_eq!(seen["timings"][stage], result.number(field));
    }
    assert_eq!(
        (prove(&client, &call).get(3).0, client.call("AwaitProof", &about(&id)).get(3).0),
        (proof.clone(), proof)
    );

    let mut damaged = sample("--kind window_post");
    let mut bytes = decode(&damaged["vanilla_proofs"][0]);
    bytes[8] ^= 1;
    damaged["vanilla_proofs"][0] = encode(bytes);
    let [first, again] = [(); 2].map(|()| prove(&client, &submission(&damaged, "wdpost-1000-0")));
    assert!(
        first.number(2) == 2
            && first.text(4).starts_with("bad_sectors: ")
            && first.text(1) != again.text(1)
    );

    let status = client.call("GetStatus", &Wire::default());
    assert_eq!(
        (status.number(4), status.number(5), status.get(2).text(1)),
        (1, 2, "wpost-2k".into())
    );
    assert_eq!(server.get("/status").body["job_budget_bytes"], status.number(8));
    assert!(client.call("GetMetrics", &Wire::default()).text(1).contains("proofd_jobs_ended"));

    let key = about("wpost-2k");
    let evicted = client.call("EvictSRS", &key);
    assert_eq!((evicted.number(1), evicted.number(2)), (1, status.get(2).number(3)));
    assert_eq!(
        (client.call("EvictSRS", &key).number(1), &server.prover(0)["resident_keys"]),
        (0, &json!([]))
    );
    let [cold, warm] = [(); 2].map(|()| client.call("PreloadSRS", &key));
    assert!((cold.number(1), warm.number(1)) == (0, 1) && cold.number(2) > 0);
    assert_eq!(server.prover(0)["resident_keys"], json!(["2KiB WindowPoSt"]));
}

#[test]
fn every_kind_is_queued_counted_and_cancelled() {
    let (keys, _stall) = stalled_keys();
    let (server, client, _dir) = start(keys.path(), &[]);
    let window = sample("--kind window_post");
    let submit = |call: &Wire| client.call("SubmitProof", call).text(1);
    let stalled = submit(&submission(&window, ""));
    let status = || client.call("GetStatus", &Wire::default());
    until(|| status().get(1).text(5) == stalled);
    let gpu = status().get(1);
    assert_eq!(
        (gpu.text(6).as_str(), json!(gpu.text(2))),
        ("window-post", server.prover(0)["name"].take())
    );
    assert!(gpu.number(3) > 0 && gpu.number(4) == gpu.number(3));

    let porep = submission(&sample("--kind porep"), "porep-1000-1");
    let snap = submission(&sample("--kind snap"), "");
    // Three sealing jobs run at once, so the fourth and the PoReps wait.
    (0..3).for_each(|_| drop(submit(&snap)));
    let calls = [
        ("winning_post", submission(&sample("--kind winning_post"), "")),
        ("window_post", submission(&window, "")),
        ("snap", snap),
        ("porep", porep.clone().with_number(4, 0)),
    ];
    for (kind, call) in calls {
        assert_eq!(job(&server, &submit(&call))["kind"], kind);
    }
    let last = client.call("SubmitProof", &porep.clone().with_number(5, 1));
    assert_eq!((last.number(2), &job(&server, &last.text(1))["priority"]), (2, &json!("low")));
    let queues = status().all(3);
    let queues: Vec<_> = queues
        .iter()
        .map(|queue| format!("{} {} {}", queue.text(1), queue.number(2), queue.number(3)))
        .collect();
    assert_eq!(queues, ["porep-c2 2 0", "snap-update 1 3", "window-post 0 2", "winning-post 0 1"]);

    assert_eq!(client.call("AwaitProof", &about(&stalled).with_number(2, 10)).number(2), 4);
    assert_eq!(
        [last.text(1), stalled.clone()].map(|id| client.call("CancelProof", &about(&id)).number(1)),
        [0, 1]
    );
    assert_eq!(client.call("AwaitProof", &about(&stalled)).number(2), 3);
    assert_ne!(submit(&porep.with_number(5, 1)), last.text(1));
}

#[test]
fn bad_calls_get_a_status_that_names_the_cause() {
    let (keys, _stall) = stalled_keys();
    let (server, client, _dir) = start(keys.path(), &["--max-body-size=1MiB", "--max-queued=1"]);
    let good = || submission(&sample("--kind window_post"), "");
    for (call, cause) in [
        (good().with_number(2, 9), "proof_kind 9"),
        (good().with_number(5, 9), "priority 9"),
        (good().with_number(4, 3), "registered_proof"),
        (good().with(22, [1; 31]), "randomness is not 32 bytes but 31"),
        (good().with(22, [1; 33]), "randomness is not 32 bytes but 33"),
        (good().with_number(23, 1).with(11, [7; 9]).with(11, [8; 9]), "partition takes 2"),
        (good().with_number(2, 1).with(10, "{}"), "Phase1Out"),
        (Wire([90, 0].repeat(300_000)), "fields"),
        (Wire(vec![0xff; 20]), "decode"),
    ] {
        client.refuses("SubmitProof", &call, Code::InvalidArgument, cause);
    }
    client.refuses("Prove", &Wire::default(), Code::InvalidArgument, "submit is missing");
    client.refuses(
        "SubmitProof",
        &good().with(11, vec![0; 1 << 20]),
        Code::ResourceExhausted,
        "body_too_large",
    );
    client.refuses("AwaitProof", &about("porep-1"), Code::NotFound, "job_not_found");
    client.refuses("PreloadSRS", &about("porep"), Code::InvalidArgument, "circuit_id");
    client.refuses("Other", &Wire::default(), Code::Unimplemented, "ProvingEngine");
    let framed = good().framed();
    for bytes in [&framed[..3], &framed[..99], &[&[1], &framed[1..]].concat(), &framed.repeat(2)] {
        assert_eq!(client.raw("SubmitProof", bytes.into()).unwrap_err().0, Code::InvalidArgument);
    }
    until(|| server.spooled() == 0);

    for running in [1, 2, 3, 3] {
        client.call("SubmitProof", &good());
        until(|| server.get("/status").body["running"] == running);
    }
    client.refuses("SubmitProof", &good(), Code::ResourceExhausted, "queue_full");
}

#[test]
fn a_slow_message_holds_up_no_other_on_its_connection() {
    let (keys, _stall) = stalled_keys();
    let (server, client, _dir) = start(keys.path(), &["--max-uploads=1"]);
    let small = submission(&sample("--kind window_post"), "");
    let mut large = small.clone().with(99, vec![0; 2 << 20]).framed();
    let rest = large.split_off(100);
    let (_answer, mut slow) = client.start("SubmitProof", large.clone(), false);
    until(|| server.get("/status").body["uploads"] == 1);
    let _others: Vec<_> =
        (0..12).map(|_| client.start("SubmitProof", [&large[..], &rest].concat(), true)).collect();
    client.call("SubmitProof", &small);
    let jobs = || server.get("/proofs").body["jobs"].as_array().unwrap().len();
    until(|| jobs() == 13);
    slow.send_data(rest.into(), true).unwrap();
    until(|| jobs() == 14);
}

/// How many bytes a new connection may send before the service has read any.
fn connection_window(socket: &Path) -> u32 {
    const WINDOW_UPDATE: u8 = 8;
    let mut stream = UnixStream::connect(socket).unwrap();
    stream.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").unwrap();
    loop {
        let mut head = [0; 9];
        stream.read_exact(&mut head).unwrap();
        let mut payload = vec![0; head[2].into()];
        stream.read_exact(&mut payload).unwrap();
        if head[3] == WINDOW_UPDATE {
            return 65_535 + u32::from_be_bytes(payload.try_into().unwrap());
        }
    }
}

#[test]
fn messages_wait_in_memory_or_on_the_disk_while_every_turn_is_taken() {
    let (keys, _stall) = stalled_keys();
    let flags = ["--backend=cpu", "--memory-limit=256MiB", "--max-uploads=1"];
    let (server, client, dir) = start(keys.path(), &flags);
    assert_eq!(connection_window(&dir.path().join("cuzk.sock")), 1 << 20);
    let spooled_bytes = || {
        let files = fs::read_dir(server.data.path().join("spool")).unwrap();
        files.filter_map(|file| Some(file.ok()?.metadata().ok()?.len() as usize)).sum::<usize>()
    };
    let bytes_in_memory = || server.get("/status").body["body_bytes"].as_u64().unwrap() as usize;

    // The jobs' 64 MiB hold only one of these two, so the second keeps the turn while it waits for memory.
    let request = sample("--kind window_post");
    let padded = request.to_string() + &" ".repeat(12 << 20);
    let running = server.post(&padded);
    server.await_running(&running);
    let [blocker, call] =
        [12 << 20, 3 << 19].map(|padding| submission(&request, "").with(99, vec![0; padding]));
    let _blocker = client.start("SubmitProof", blocker.framed(), true);
    // The first PoSt is in both places.
    let before = 2 * padded.len() + blocker.0.len();
    until(|| spooled_bytes() + bytes_in_memory() == before);

    let _calls = [(); 16].map(|()| client.start("SubmitProof", call.framed(), true));
    until(|| spooled_bytes() + bytes_in_memory() == before + 16 * call.0.len());
    assert!(bytes_in_memory() <= 16 << 20);
    client.call("SubmitProof", &submission(&request, ""));
    assert_eq!(server.get("/status").body["uploads"], 17);
    server.call("DELETE", running.location(), &[], &[]);
    until(|| server.get("/proofs").body["jobs"].as_array().unwrap().len() == 19);
}

#[test]
fn it_has_the_tokens_of_http_or_none_as_chosen() {
    let (server, mut client, dir) = start(&PARAMS, &["--token=sesame", "--grpc-insecure=false"]);
    client.refuses("GetStatus", &Wire::default(), Code::Unauthenticated, "token");
    client.token = "barley";
    client.refuses("GetStatus", &Wire::default(), Code::Unauthenticated, "not one of");
    client.token = "sesame";
    let metrics = client.call("GetMetrics", &Wire::default()).text(1);
    assert!(
        metrics.contains("proofd_calls_denied_total{protocol=\"grpc\",reason=\"wrong_token\"} "),
        "{metrics}"
    );
    assert_eq!(client.call("GetStatus", &Wire::default()).all(1).len(), 1);

    let socket = format!("--grpc-listen=unix://{}/cuzk.sock", dir.path().display());
    let refusal =
        |flag: &str| complaint(serve(&PARAMS, &["--listen=127.0.0.1:0", flag]).current_dir(&dir));
    assert!(
        refusal(&socket).contains("in use")
            && refusal("--grpc-listen=0.0.0.0:0").contains("--grpc-insecure")
    );

    // The killed service leaves its socket behind.
    drop(server);
    let address = TcpListener::bind("127.0.0.2:0").unwrap().local_addr().unwrap().to_string();
    let server =
        Server::start(&["--token=sesame", "--grpc-insecure", &socket, "--grpc-listen", &address]);
    for client in [Client::tcp(&address), Client::unix(&dir.path().join("cuzk.sock"))] {
        assert!(client.call("GetStatus", &Wire::default()).number(8) > 0);
    }
    assert_eq!(server.get("/status").status, 401);
}
