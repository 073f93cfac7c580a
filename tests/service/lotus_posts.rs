//! The PoSts of `proofd lotus-worker`: their wire format, their proofs, and their bad calls.

use std::{collections::BTreeMap, fs, net::TcpListener, process::Command, sync::Arc};

use filecoin_proofs_api::{PublicReplicaInfo, RegisteredPoStProof, post};
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    lotus_miner::{Endpoint, MINERS_TOKEN, Miner, Worker},
    lotus_storage::{Post, Storage, Stored},
    mock::MockService,
    sector::{PROVER, Sector},
    support::{PARAMS, Server, decode, encode, serve, signal, until},
    telemetry::collect,
};

pub const WINDOW: &str = "GenerateWindowPoSt";
pub const WINNING: &str = "GenerateWinningPoSt";

/// A miner with one storage server, and a service.
pub struct Scene {
    pub miner: Miner,
    pub storage: Storage,
    pub url: String,
    pub service: Arc<Mutex<MockService>>,
    pub data: TempDir,
}

/// A worker that has joined for both kinds.
pub struct PostWorker {
    pub worker: Worker,
    pub window: Endpoint,
    pub winning: Endpoint,
}

impl Scene {
    pub fn new() -> Self {
        let (miner, (url, service)) = (Miner::start(), MockService::start());
        Self { storage: Storage::of(&miner), miner, url, service, data: TempDir::new().unwrap() }
    }

    /// With a real service in place of the mock.
    pub fn with(server: &Server) -> Self {
        Self { url: server.url.clone(), ..Self::new() }
    }

    pub fn command(&self, flags: &[&str]) -> Command {
        let mut command = self.miner.worker_command(&self.url, self.data.path());
        command.args(["--windowpost", "--winningpost", "--sealing=false"]).args(flags);
        command
    }

    pub fn start(&self, command: &mut Command) -> PostWorker {
        let worker = Worker::start(command);
        let (window, winning) = (worker.at("/windowpost"), worker.at("/winningpost"));
        until(|| self.miner.joins_of(&window) > 0 && self.miner.joins_of(&winning) > 0);
        PostWorker { worker, window, winning }
    }

    pub fn worker(&self, flags: &[&str]) -> PostWorker {
        self.start(&mut self.command(flags))
    }
}

/// The answer to a WindowPoSt with these faulty sectors.
pub fn skipping(sectors: &[u64]) -> Value {
    let skipped: Vec<_> =
        sectors.iter().map(|number| json!({"Miner": 1000, "Number": number})).collect();
    json!({"PoStProofs": {"PoStProof": 0, "ProofBytes": null}, "Skipped": skipped})
}

#[test]
fn each_scheduler_gets_a_session_of_its_own() {
    let scene = Scene::new();
    let mut command = scene.miner.worker_command(&scene.url, scene.data.path());
    let PostWorker { worker, window, winning } =
        scene.start(command.args(["--windowpost=true", "--winningpost"]));
    until(|| scene.miner.joins_of(&worker) == 1);
    let ids = [&*worker, &window, &winning].map(|session| session.call("Session", json!([])));
    assert!(ids[0] != ids[1] && ids[1] != ids[2] && ids[0] != ids[2]);
    for (session, task) in [(&window, "post/v0/windowproof"), (&winning, "post/v0/winningproof")] {
        assert_eq!(session.call("TaskTypes", json!([])), json!({task: {}}));
        let resources = session.call("Info", json!([]))["Resources"].take();
        assert_eq!(resources["CPUs"], 64);
        for seal in 0..20 {
            let needs = &resources["Resources"][task][seal.to_string()];
            assert!(needs["MaxParallelism"] == 1 && needs["MaxMemory"] == 0, "{needs}");
        }
        assert_eq!(session.post("Bearer forged", "{}").0, 401);
    }
    assert_eq!(worker.call("TaskTypes", json!([])).as_object().unwrap().len(), 2);
    assert_eq!(worker.get("/healthz"), "ok\n");
}

#[test]
fn the_calls_become_lookups_reads_and_requests_and_their_proofs_return() {
    let scene = Scene::new();
    let PostWorker { worker, window, winning } = scene.worker(&[]);
    let mut post =
        Post::sample("--kind window_post --sector-size 32GiB --sectors 2", &scene.storage);
    let [first, second] = [0, 1].map(|index| post.number(index));
    post.updated = vec![second];
    assert_eq!(
        window.call(WINDOW, post.partition(0)),
        json!({"PoStProofs": {"PoStProof": 13, "ProofBytes": "Bw=="}, "Skipped": null})
    );
    for (number, file_types) in [(first, 6), (second, 24)] {
        let lookup = json!([{"Miner": 1000, "Number": number}, file_types, 0, false]);
        assert!(scene.miner.state.lock().lookups.contains(&lookup));
    }
    for sector in post.challenges() {
        let read = json!({"Miner": 1000, "Sector": sector, "ProofType": 13});
        assert!(scene.storage.state.lock().reads.contains(&read));
    }
    let proofs = |post: &Post| post.vanilla_proofs.iter().map(encode).collect::<Value>();
    assert_eq!(
        scene.service.lock().requests[0].1,
        json!({
            "kind": "window_post", "registered_proof": "StackedDrgWindow32GiBV1_2", "miner_id": 1000,
            "request_id": format!("s-t01000-{first}..{second}"), "partition_index": 0,
            "randomness": hex::encode(post.randomness), "vanilla_proofs": proofs(&post),
        })
    );

    let post = Post::sample("--kind winning_post --sector-size 64GiB", &scene.storage);
    assert_eq!(
        winning.call(WINNING, post.winning()),
        json!([{"PoStProof": 4, "ProofBytes": "Bw=="}])
    );
    assert_eq!(
        scene.service.lock().requests[1].1,
        json!({
            "kind": "winning_post", "registered_proof": "StackedDrgWinning64GiBV1", "miner_id": 1000,
            "request_id": format!("s-t01000-{}", post.number(0)),
            "randomness": hex::encode(post.randomness), "vanilla_proofs": proofs(&post),
        })
    );

    assert_eq!(scene.storage.reads(), 3);
    let metrics = worker.get("/metrics");
    for line in [
        r#"calls_ended_total{miner="default",kind="window_post",result="proved"} 1"#,
        r#"calls_ended_total{miner="default",kind="winning_post",result="failed"} 0"#,
        r#"sector_read_seconds_count{miner="default",kind="window_post"} 2"#,
        r#"calls_open{miner="default",scheduler="windowpost"} 0"#,
    ] {
        assert!(metrics.contains(&format!("\nproofd_lotus_{line}\n")), "{line} in {metrics}");
    }
    // With sealing off, it neither joins for that nor needs a data folder.
    assert!(!worker.is_well() && scene.miner.joins_of(&worker) == 0);
    assert_eq!(fs::read_dir(&scene.data).unwrap().count(), 0);
}

#[test]
fn really_sealed_sectors_get_posts_that_upstream_accepts() {
    let (server, sector) = (Server::start(&[]), Sector::seal(1));
    let (scene, update) = (Scene::with(&server), sector.update().comm_r_new);
    let PostWorker { window, winning, worker: _running } = scene.worker(&[]);
    fs::write(sector.path("damaged"), [1; 2048]).unwrap();
    // A PoSt does not bind a replica to a sector's number.
    let sealed = sector.commitments.comm_r;
    let (damaged, snapped, missing) = (3, 4, 5);
    let post_of = |proof_type, numbers: &[u64]| {
        let mut sectors = Vec::new();
        for &number in numbers {
            let (comm_r, cache, replica) = match number {
                _ if number == snapped => (update, "new-cache", "new"),
                _ if number == damaged => (sealed, "cache", "damaged"),
                _ => (sealed, "cache", "replica"),
            };
            let files = Stored::Files(proof_type, comm_r, sector.path(cache), sector.path(replica));
            if number != missing {
                scene.storage.put(number, files);
            }
            sectors.push((number, comm_r));
        }
        let (randomness, updated) = ([0x21; 32], vec![snapped]);
        Post { proof_type, randomness, sectors, updated, vanilla_proofs: Vec::new() }
    };
    let public = |post: &Post| -> BTreeMap<_, _> {
        let replica = |comm_r| PublicReplicaInfo::new(post.proof_type, comm_r);
        post.sectors.iter().map(|&(number, comm_r)| (number.into(), replica(comm_r))).collect()
    };

    let current = RegisteredPoStProof::StackedDrgWindow2KiBV1_2;
    let post = post_of(current, &[1, 2, damaged, missing]);
    assert_eq!(window.call(WINDOW, post.partition(1)), skipping(&[damaged, missing]));

    // In V1, a sector's challenges depend on its partition.
    for proof_type in [current, RegisteredPoStProof::StackedDrgWindow2KiBV1] {
        let post = post_of(proof_type, &[1, 2, snapped]);
        let proof_of = |index| window.call(WINDOW, post.partition(index))["PoStProofs"].take();
        let merged = [0, 1].map(|index| decode(&proof_of(index)["ProofBytes"])).concat();
        let proofs = [(proof_type, &merged[..])];
        assert!(
            post::verify_window_post(&post.randomness, &proofs, &public(&post), PROVER).unwrap()
        );
    }

    let post = post_of(RegisteredPoStProof::StackedDrgWinning2KiBV1, &[snapped]);
    let proof = decode(&winning.call(WINNING, post.winning())[0]["ProofBytes"]);
    assert!(post::verify_winning_post(&post.randomness, &proof, &public(&post), PROVER).unwrap());
    let post = post_of(post.proof_type, &[missing]);
    winning.fails(WINNING, post.winning(), 1, "sector 5 is faulty");
}

#[test]
fn a_bad_call_gets_its_cause_and_other_calls_go_on() {
    let scene = Scene::new();
    let PostWorker { worker, window, winning } = scene.worker(&[]);
    let post = Post::sample("--kind window_post --sectors 3", &scene.storage);
    let (sound, first) = (post.partition(0), post.challenges().remove(0));
    let mut updated = first.clone();
    updated["Update"] = true.into();
    let changes = [
        ("/0", json!(3), "is not a WindowPoSt type"),
        ("/0", json!(99), "\"99\" is unknown"),
        ("/1", json!("f01000"), "the miner is invalid"),
        ("/2", Value::Null, "sectors is empty"),
        ("/2", json!([]), "sectors has 0 sectors"),
        (
            "/2",
            post.challenges().into(),
            "sectors has 3 sectors, and a 2KiB WindowPoSt call takes 1 to 2",
        ),
        ("/2", json!([first, updated]), "two different entries"),
        ("/2/0", json!({"SealProof": 5}), "missing field `SectorNumber`"),
        ("/2/0/SealProof", json!(8), "is not a 2KiB type"),
        ("/2/0/SealedCID", json!({"/": "bafy"}), "the comm_r of sector"),
        ("/2/0/Challenge/0", json!(64), "is not what this randomness gives"),
        ("/3", json!(-1), "partitionIdx is invalid"),
        ("/4", json!("Bw=="), "randomness is not 32 bytes but 1"),
        ("/4", json!("?"), "randomness is not base64"),
        ("/4", encode([1; 32]), "is not what this randomness gives"),
    ];
    for (place, value, cause) in changes {
        let mut params = sound.clone();
        *params.pointer_mut(place).unwrap() = value;
        window.fails(WINDOW, params, -32602, cause);
    }
    window.fails(WINDOW, json!([10, 1000]), -32602, "cannot take 2 parameters");
    winning.fails(WINNING, sound.clone(), -32602, "cannot take 5 parameters");
    winning.fails(WINDOW, sound.clone(), -32601, "not found");
    worker.fails(WINDOW, sound.clone(), -32601, "not found");
    window.fails("SealCommit2", json!([]), -32601, "not found");
    assert_eq!(window.post(&format!("Bearer {MINERS_TOKEN}"), "[").1["error"]["code"], -32700);
    assert_eq!(scene.storage.reads(), 0);

    // The chain's randomness may have its top bits set, and a sector may be repeated.
    let (mut params, mut drawn) = (sound, post.randomness);
    drawn[31] |= 0xc0;
    params[4] = encode(drawn);
    params[2].as_array_mut().unwrap().push(first);
    assert_eq!(window.call(WINDOW, params)["PoStProofs"]["ProofBytes"], "Bw==");
    assert!(window.is_well());
}

#[test]
fn its_spans_are_in_the_jobs_trace() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (spans, exporting) =
        (collect(listener), [("OTEL_EXPORTER_OTLP_ENDPOINT", &*endpoint), ("NO_PROXY", "*")]);
    let server = Server::of(serve(&PARAMS, &["--dev-params"]).envs(exporting));
    let scene = Scene::with(&server);
    let PostWorker { worker, window, .. } = scene.start(scene.command(&[]).envs(exporting));
    window.call(WINDOW, Post::sample("--kind window_post", &scene.storage).partition(0));
    let trace = server.get("/proofs").body["jobs"][0]["trace_id"].take();
    signal("TERM", worker.process.id().into());

    let mut seen = Vec::new();
    let wanted =
        [("call", "job", 1), ("call", "read_sectors", 1), ("read_sectors", "read_sector", 2)];
    until(|| {
        seen.extend(spans.try_iter().filter(|span| trace == hex::encode(&span.trace_id)));
        wanted.iter().all(|&(parent, name, count)| {
            let parent = seen.iter().find(|span| span.name == parent).map(|span| &span.span_id);
            let children = seen.iter().filter(|span| Some(&span.parent_span_id) == parent);
            children.filter(|span| span.name == name).count() == count
        })
    });
    let read = seen.iter().find(|span| span.name == "read_sector").unwrap();
    assert!(format!("{:?}", read.attributes).contains(&scene.storage.url));
}
