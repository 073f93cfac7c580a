//! Each bad request gets an error that names its cause, and none has a key loaded.

use serde_json::{Value, json};

use crate::support::{Server, decode, encode, sample};

fn with(request: &Value, field: &str, value: impl Into<Value>) -> Value {
    let mut request = request.clone();
    request[field] = value.into();
    request
}

fn with_bytes(request: &Value, index: usize, change: impl FnOnce(&mut Vec<u8>)) -> Value {
    let (mut request, mut bytes) = (request.clone(), decode(&request["vanilla_proofs"][index]));
    change(&mut bytes);
    request["vanilla_proofs"][index] = encode(bytes);
    request
}

fn assert_idle(server: &Server) {
    let status = server.get("/status").body;
    assert_eq!(
        (&status["provers"][0]["resident_keys"], &status["job_used_bytes"]),
        (&json!([]), &json!(0))
    );
}

#[test]
fn malformed_requests() {
    let (server, good) = (Server::start(&[]), sample("--kind winning_post"));
    let cases = [
        (good.to_string()[..500].to_owned(), "JSON that ends early"),
        (String::new(), "JSON that ends early"),
        ("kind=porep".into(), "is not JSON"),
        (with(&good, "kind", "sealing").to_string(), "at kind: unknown variant `sealing`"),
        (
            with(&good, "vanilla_proofs", ["not base64!"]).to_string(),
            "vanilla_proofs[0] is not base64",
        ),
        (with(&good, "vanilla_proofs", json!([])).to_string(), "vanilla_proofs is empty"),
        (with(&good, "vanilla_proofs", ["AAAA"]).to_string(), "vanilla_proofs[0] ends early"),
        (with(&good, "registered_proof", "StackedDrgWinning3KiBV1").to_string(), "is unknown"),
        (
            with(&good, "registered_proof", "StackedDrgWindow2KiBV1_2").to_string(),
            "is not a WinningPoSt type",
        ),
        (with(&good, "randomness", "abcd").to_string(), "randomness is not 32 bytes"),
        (with(&good, "randomness", Value::Null).to_string(), "randomness is missing"),
        (with(&good, "miner_id", "f3abc").to_string(), "miner_id is not a number"),
        (with(&good, "miner_id", [1000]).to_string(), "at miner_id: expected a number or text"),
        (with(&good, "priority", "é".repeat(400)).to_string(), "é...é"),
        (with(&good, "vanilla_proofs", vec![""; 300_000]).to_string(), "more than 262144 items"),
        (with(&good, "vanilla_proofs", vec!["AAAA"; 5000]).to_string(), "too short to be"),
        (with(&good, "vanilla_proofs", [encode([0; 999])]).to_string(), "[0] is filled with zeros"),
        (json!([good]).to_string(), "is a JSON array"),
        ("{}".into(), "is invalid: missing field `kind`"),
        (with(&good, "deadline", "soon").to_string(), "at deadline"),
        (with(&good, "partition_index", 1).to_string(), "partition_index is for a WindowPoSt"),
    ];
    for (body, cause) in cases {
        assert_eq!(server.refuses(body, "malformed_request", cause)["status"], 400);
    }
    assert_idle(&server);
    assert_eq!(server.prove(good).len(), 192);
}

#[test]
fn poreps_that_disagree_with_their_input() {
    let (server, good) = (Server::start(&[]), sample("--registered-proof 15"));
    let changed = |pointer: &str, change: fn(&mut Value)| {
        let mut input: Value = serde_json::from_slice(&decode(&good["vanilla_proof"])).unwrap();
        change(input.pointer_mut(pointer).unwrap());
        with(&good, "vanilla_proof", encode(input.to_string()))
    };
    let flip = |byte: &mut Value| *byte = (byte.as_u64().unwrap() ^ 1).into();
    let last = "/vanilla_proofs/StackedDrg2KiBV1/12/1";
    let cases = [
        (with(&good, "miner_id", 1001), "do not give the vanilla proof's replica id"),
        (with(&good, "sector_number", 0), "do not give the vanilla proof's replica id"),
        (with(&good, "registered_proof", 18), "differs from the vanilla proof's"),
        (changed("/comm_r/0", flip), "does not answer the seed's challenges"),
        (
            changed("/vanilla_proofs/StackedDrg2KiBV1", |all| *all = json!([])),
            "does not hold 13 partitions",
        ),
        (
            changed(&format!("{last}/comm_d_proofs/data/Single/path/path/0/index"), |index| {
                *index = 9.into()
            }),
            "partition 12",
        ),
        (
            changed(&format!("{last}/comm_d_proofs/data/Single/path/path/2/hashes/0/0"), flip),
            "challenge 1 of partition 12 does not lead to comm_d",
        ),
        (
            changed(&format!("{last}/replica_column_proofs/exp_parents/7/column/rows/0/0"), flip),
            "does not lead to comm_c",
        ),
    ];
    for (body, cause) in cases {
        assert_eq!(server.refuses(body, "invalid_input", cause)["status"], 422);
    }
    server.refuses(
        changed("/comm_r/31", |byte| *byte = 255.into()),
        "malformed_request",
        "comm_r: the value is not a field element",
    );
    assert_idle(&server);
}

#[test]
fn every_bad_sector_is_listed() {
    let (server, good) = (Server::start(&[]), sample("--kind window_post --sectors 30"));
    let number = |index: usize| {
        u64::from_le_bytes(decode(&good["vanilla_proofs"][index])[..8].try_into().unwrap())
    };
    let damaged =
        with_bytes(&with_bytes(&good, 29, |bytes| bytes[200] ^= 1), 2, |bytes| bytes[10] ^= 1);
    let problem = server.refuses(&damaged, "bad_sectors", "comm_r is not the hash");
    assert_eq!(problem["sectors"], json!([number(2), number(29)]));

    let worse = with_bytes(&with_bytes(&damaged, 0, |bytes| bytes.truncate(999)), 1, |bytes| {
        bytes[39] = 0xff
    });
    let problem = server.refuses(worse, "bad_sectors", "vanilla_proofs[0] ends early");
    assert_eq!(problem["sectors"], json!([0, 1, 2, 29].map(number)));

    server.refuses(
        with_bytes(&good, 3, |bytes| bytes[48..56].fill(0xff)),
        "bad_sectors",
        "vanilla_proofs[3]",
    );
    server.refuses(
        with(&good, "randomness", "00".repeat(32)),
        "bad_sectors",
        "does not answer the challenges",
    );
    server.refuses(
        with(&good, "registered_proof", 13),
        "bad_sectors",
        "the paths of a 32GiB sector",
    );
    server.refuses(with(&good, "partition_index", 0), "invalid_input", "partition takes 2");
    assert_idle(&server);
}

#[test]
fn updates_that_disagree_with_their_input() {
    let (server, good) = (Server::start(&[]), sample("--kind snap"));
    server.refuses(
        with(&good, "comm_r_old", good["comm_r_new"].clone()),
        "invalid_input",
        "do not match the commitments",
    );
    server.refuses(with(&good, "registered_proof", 3), "invalid_input", "a 32GiB update has 16");
    server.refuses(with_bytes(&good, 0, |bytes| bytes[41] ^= 1), "invalid_input", "apex leaves");
    server.refuses(
        with_bytes(&good, 0, |bytes| *bytes.iter_mut().nth_back(20).unwrap() ^= 1),
        "invalid_input",
        "challenge 9",
    );
    server.refuses(
        with_bytes(&good, 0, |bytes| bytes.truncate(4000)),
        "malformed_request",
        "vanilla_proofs[0] ends early",
    );
    assert_idle(&server);
}
