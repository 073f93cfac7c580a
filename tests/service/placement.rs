//! Which prover gets a job and its key, and what a WinningPoSt waits for.

use serde_json::{Value, json};

use crate::support::{Server, sample, stalled_keys, until};

const WINDOW: &str = "2KiB WindowPoSt";
const WINNING: &str = "2KiB WinningPoSt";

fn resident_keys<const N: usize>(server: &Server) -> [Value; N] {
    std::array::from_fn(|prover| server.prover(prover)["resident_keys"].take())
}

#[test]
fn a_winning_post_proves_while_another_key_loads() {
    let (keys, stall) = stalled_keys();
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let window = server.post(sample("--kind window_post"));
    until(|| server.text("/timeline").contains("KEY_LOAD_START"));

    assert_eq!(server.prove(sample("--kind winning_post")).len(), 192);
    assert_eq!(server.get(window.location()).body["status"], "running");
    drop(stall);
    assert_eq!(server.ended(&window)["status"], "succeeded");
    assert_eq!(resident_keys(&server), [json!([WINDOW, WINNING])]);
}

#[test]
fn a_job_goes_only_to_a_prover_that_can_hold_it() {
    let server = Server::start(&["--backend=cpu", "--devices=0,0", "--gpu-memory-limit=4MiB,1GiB"]);
    assert_eq!(server.prove(sample("--kind window_post --sectors 8")).len(), 4 * 192);
    assert_eq!(resident_keys(&server), [json!([]), json!([WINDOW])]);
    assert_eq!(server.prover(0)["last_fault"], Value::Null);
}

#[test]
fn a_job_that_no_prover_can_hold_is_refused_at_its_post() {
    let server = Server::start(&["--backend=cpu", "--devices=0,0", "--gpu-memory-limit=4MiB,8MiB"]);
    let refused = server.post(sample("--kind window_post"));
    assert_eq!(refused.refusal(), (422, "job_too_large"));
    let detail = refused.body["detail"].as_str().unwrap();
    assert!(detail.contains("of memory on CPU") && detail.contains("7.0 MiB"), "{detail}");
    assert_eq!(server.spooled(), 0);
}

#[test]
fn a_lone_job_of_another_kind_loads_its_key_on_one_prover() {
    let server = Server::start(&["--devices=0,0", "--preload=window_post:2KiB"]);
    until(|| server.call("GET", "/readyz", &[], &[]).status() == 200);
    until(|| resident_keys(&server) == [json!([WINDOW]), json!([WINDOW])]);

    server.prove(sample("--kind winning_post"));
    let mut keys = resident_keys::<2>(&server);
    keys.sort_by_key(|keys| keys.as_array().unwrap().len());
    assert_eq!(keys, [json!([WINDOW]), json!([WINDOW, WINNING])]);
}
