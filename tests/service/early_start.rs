//! A job's first partitions go ahead of the others, to a prover that has their key and no work.

use serde_json::Value;

use crate::support::{Server, decode, encode, sample};

/// Five partitions.
const REQUEST: &str = "--kind window_post --sectors 10";

/// A job that has ended, and what it has made and queued, in order.
fn run(server: &Server, request: &Value) -> (Value, Vec<String>) {
    let job = server.ended(&server.post(request));
    let step = |line: &str| {
        let (event, fields) = line.split_once(&format!(",{},", job["id"].as_str().unwrap()))?;
        match (event.rsplit(',').next()?, fields.split_once('=')?) {
            ("SYNTH_START", (_, partitions)) => Some(format!("witnesses {partitions}")),
            ("GPU_QUEUE", ("partitions", partitions)) => Some(format!("sums {partitions}")),
            ("GPU_QUEUE", (_, partition)) => Some(partition.into()),
            _ => None,
        }
    };
    let steps = server.text("/timeline").lines().filter_map(step).collect();
    (job, steps)
}

/// With the sectors at these places damaged so that only hashing shows it.
fn damaged(request: &Value, places: &[usize]) -> Value {
    let mut request = request.clone();
    for &place in places {
        let mut bytes = decode(&request["vanilla_proofs"][place]);
        bytes[10] ^= 1;
        request["vanilla_proofs"][place] = encode(bytes);
    }
    request
}

#[test]
fn partitions_go_early_once_their_key_is_loaded_and_share_one_task_of_sums() {
    let (server, request) = (Server::start(&["--key-idle-timeout=1h"]), sample(REQUEST));
    let orders = [
        "witnesses 0..5, sums 0..5, 0, 1, 2, 3, 4",
        "witnesses 0..1, 0, witnesses 1..3, 1, 2, witnesses 3..5, sums 0..5, 3, 4",
    ];
    for order in orders {
        let (job, steps) = run(&server, &request);
        assert_eq!(job["status"], "succeeded", "{job}");
        assert_eq!(steps.join(", "), order);
    }
}

#[test]
fn a_bad_request_gets_the_same_error_whether_or_not_its_partitions_go_early() {
    let (server, good) = (Server::start(&["--key-idle-timeout=1h"]), sample(REQUEST));
    // With each, how many partitions go early.
    let cases = [(&[0, 9][..], 0), (&[2, 7], 1), (&[9], 3)];
    let requests = cases.map(|(places, _)| damaged(&good, places));
    let errors = requests.each_ref().map(|request| server.problem(request));
    server.prove(sample("--kind window_post"));
    for ((request, error), (places, early)) in requests.iter().zip(errors).zip(cases) {
        let (job, steps) = run(&server, request);
        assert_eq!((&job["error"], &job["proof"]), (&error, &Value::Null));
        assert_eq!(error["sectors"].as_array().unwrap().len(), places.len());
        let tasks = steps.iter().filter(|step| !step.starts_with("witnesses"));
        assert_eq!(tasks.count(), early, "{steps:?}");
    }
    assert_eq!(server.get("/status").body["job_used_bytes"], 0);
    assert_eq!(server.prove(good).len(), 5 * 192);
}
