//! Other programs that take and free the memory of an emulated GPU.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    emulator::emulate,
    support::{Server, own_window_key, sample, serve, until},
};

const MIB: u64 = 1 << 20;
/// What a 2 KiB WindowPoSt's key takes if it may have all that it can use.
const AMPLE: u64 = 90 * MIB;

/// A GPU of 8 GiB, with a folder that has only a WindowPoSt's key.
struct Card(TempDir);

impl Card {
    fn new(others: &str) -> Self {
        let card = Self(own_window_key().0);
        card.others_hold(others);
        card
    }

    /// In MiB, and then any MiB more that they take only after each measurement.
    fn others_hold(&self, mib: &str) {
        fs::write(self.0.path().join("next"), mib).unwrap();
        fs::rename(self.0.path().join("next"), self.0.path().join("others")).unwrap();
    }

    fn serve(&self, flags: &[&str]) -> Server {
        let mut command = serve(self.0.path(), &[&["--dev-params"], flags].concat());
        emulate("1:90", &mut command);
        Server::of(command.env("EMULATED_OTHERS", self.0.path().join("others")))
    }
}

fn request() -> Value {
    sample("--kind window_post --partition-index 0")
}

fn figure(server: &Server, name: &str) -> u64 {
    server.prover(0)[name].as_u64().unwrap()
}

/// What the key takes once it is loaded.
fn loaded_bytes(server: &Server) -> u64 {
    until(|| figure(server, "reserved_bytes") > 0);
    figure(server, "reserved_bytes")
}

#[test]
fn it_leaves_six_gib_free_and_gives_an_idle_keys_memory_back() {
    let card = Card::new("880");
    let server = card.serve(&[]);
    let (before, job) = (figure(&server, "device_used_bytes"), server.post(request()));
    assert!(loaded_bytes(&server) < AMPLE);
    assert!(figure(&server, "device_used_bytes") <= (8 - 6) << 30);
    assert_eq!(server.ended(&job)["status"], "succeeded");
    until(|| figure(&server, "device_used_bytes") == before);
    assert_eq!(server.prover(0)["resident_keys"], json!([]));
}

#[test]
fn with_less_room_it_takes_the_least_unless_it_is_given_all() {
    let card = Card::new("4000");
    let preloaded = |limit: &str| loaded_bytes(&card.serve(&["--preload=window_post:2KiB", limit]));
    assert!(preloaded("--gpu-memory-limit=auto") < 32 * MIB);
    assert!(preloaded("--gpu-memory-limit=all") > AMPLE);
    assert!(preloaded("--gpu-memory-limit=2GiB") > AMPLE);
}

#[test]
fn memory_that_goes_during_a_load_costs_only_a_smaller_layout_and_is_used_again() {
    let card = Card::new("0");
    let server = card.serve(&["--key-idle-timeout=100ms"]);
    let capacity = figure(&server, "capacity_bytes");
    let loaded_beside = |others: &str| {
        card.others_hold(others);
        let job = server.post(request());
        let bytes = loaded_bytes(&server);
        server.call("DELETE", job.location(), &[], &[]);
        until(|| figure(&server, "reserved_bytes") == 0);
        bytes
    };
    assert!(loaded_beside("0 7590") < 50 * MIB);
    assert!(loaded_beside("0") > AMPLE);
    assert_eq!((figure(&server, "restarts"), figure(&server, "capacity_bytes")), (0, capacity));
    assert_eq!(server.prover(0)["last_fault"], Value::Null);
}

#[test]
fn a_card_that_is_full_at_the_start_makes_jobs_wait_until_it_is_not() {
    let card = Card::new("8000");
    let server = card.serve(&["--worker-start-timeout=3s"]);
    let job = server.post(request());
    assert!(server.waits(&job, "prover").contains("waits for other programs to free"));
    assert!(server.prover(0)["state"] == "awaiting_memory" && !server.is_ready());

    // There is room for a worker but not for a key, and then room that only seems to be there.
    card.others_hold("7500");
    until(|| server.waits(&job, "prover").contains("other programs hold 7.1 GiB of GPU 0"));
    assert_eq!(server.get("/readyz?for=window_post&sector_size=2KiB").status, 503);
    assert!(server.text("/").contains("other programs hold 7.1 GiB"));
    card.others_hold("0 8000");
    until(|| server.waits(&job, "prover").contains("is short of memory"));

    card.others_hold("0");
    assert_eq!(server.ended(&job)["status"], "succeeded");
    assert_eq!((figure(&server, "restarts"), figure(&server, "others_bytes")), (0, 0));
    assert!(server.text("/metrics").contains(r#"proofd_backend_info{backend="cuda"} 1"#));
}

#[test]
fn a_preloaded_key_comes_once_there_is_room() {
    let card = Card::new("7500");
    let server = card.serve(&["--preload=window_post:2KiB"]);
    until(|| server.prover(0)["state"] == "ready");
    assert_eq!(figure(&server, "reserved_bytes"), 0);
    card.others_hold("0");
    assert!(loaded_bytes(&server) > AMPLE);
}
