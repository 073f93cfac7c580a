//! The PoSts of `proofd lotus-worker` amid trouble. Only a sector's own may make it skipped.

use std::{
    io::Write,
    net::TcpStream,
    thread::{self, sleep},
    time::Duration,
};

use serde_json::{Value, json};

use crate::{
    log::Log,
    lotus_miner::{Endpoint, MINERS_TOKEN, WORKERS_TOKEN, Worker},
    lotus_posts::{PostWorker, Scene, WINDOW, WINNING, skipping},
    lotus_storage::{Post, Storage, Stored},
    support::{Server, signal, until},
};

/// Partitions of this size hold more than two sectors.
fn large_post(sectors: usize, storage: &Storage) -> Post {
    Post::sample(&format!("--kind window_post --sector-size 32GiB --sectors {sectors}"), storage)
}

fn small_post(storage: &Storage) -> Post {
    Post::sample("--kind window_post", storage)
}

/// A sector's vanilla proof, with one bit changed.
fn changed(post: &Post, index: usize, byte: usize) -> Stored {
    let mut proof = post.vanilla_proofs[index].clone();
    proof[byte] ^= 1;
    Stored::Proof(proof)
}

/// Where a vanilla proof has its `comm_r`, and a node of its first Merkle path.
const COMM_R: usize = 8;
const PATH_NODE: usize = 200;

#[track_caller]
fn assert_proves(window: &Endpoint, post: &Post) {
    let answer = window.call(WINDOW, post.partition(0));
    assert!(
        answer["PoStProofs"]["ProofBytes"].is_string() && answer["Skipped"].is_null(),
        "{answer}"
    );
}

#[test]
fn every_faulty_sector_is_in_one_answer_and_another_copy_saves_one() {
    let scene = Scene::new();
    let mut command = scene.command(&["--read-timeout=6s"]);
    let log = Log::of(&mut command);
    let PostWorker { worker, window, .. } = scene.start(&mut command);
    let (post, spare) = (large_post(18, &scene.storage), Storage::of(&scene.miner));
    // Each fault strikes two sectors, of which the second has a sound copy.
    let faults: [(&dyn Fn(usize) -> Stored, &str); 8] = [
        (&|_| Stored::Error(500, "no such file"), "it answers: no such file"),
        (&|_| Stored::Hung, "it gave no answer in"),
        (&|_| Stored::Proof(Vec::new()), "its vanilla proof ends early"),
        (&|_| Stored::Proof(vec![0; 2 << 20]), "its answer is too long"),
        (&|_| Stored::Proof(post.vanilla_proofs[17].clone()), "its vanilla proof is of sector"),
        (&|at| changed(&post, at, COMM_R), "is not of the sector's comm_r"),
        (
            &|at| changed(&post, at, post.vanilla_proofs[at].len() - 64),
            "is not of the sector's comm_r",
        ),
        (&|at| changed(&post, at, PATH_NODE), "has a Merkle path that does not lead"),
    ];
    for index in 0..16 {
        scene.storage.put(post.number(index), faults[index / 2].0(index));
        if index % 2 == 1 {
            spare.put(post.number(index), Stored::Proof(post.vanilla_proofs[index].clone()));
        }
    }
    scene.miner.state.lock().unlisted = vec![post.number(16)];
    let faulty: Vec<u64> = (0..=16).step_by(2).map(|index| post.number(index)).collect();
    assert_eq!(window.call(WINDOW, post.partition(0)), skipping(&faulty));
    assert!(scene.service.lock().requests.is_empty() && window.is_well());
    assert!(worker.get("/metrics").contains("sectors_skipped_total{miner=\"default\"} 9\n"));

    log.await_words("answered with 9 skipped sectors");
    let (log, causes) = (log.text(), faults.iter().map(|fault| fault.1));
    for (sector, cause) in faulty.iter().zip(causes.chain(["the miner's index has no copy"])) {
        let is_its = |line: &&str| line.contains(&format!("a sector is faulty sector={sector} "));
        assert!(log.lines().find(is_its).unwrap().contains(cause), "{sector}: {log}");
    }
    assert!(!log.contains(WORKERS_TOKEN));
}

#[test]
fn a_path_that_only_the_service_finds_bad_is_read_elsewhere_or_skipped() {
    let server = Server::start(&[]);
    let scene = Scene::with(&server);
    let (worker, post) = (scene.worker(&[]), small_post(&scene.storage));
    scene.storage.put(post.number(1), changed(&post, 1, PATH_NODE));
    assert_eq!(worker.window.call(WINDOW, post.partition(0)), skipping(&[post.number(1)]));
    Storage::of(&scene.miner).put(post.number(1), Stored::Proof(post.vanilla_proofs[1].clone()));
    assert_proves(&worker.window, &post);
}

#[test]
fn a_winning_post_does_not_wait_for_a_hung_copy() {
    let scene = Scene::new();
    let worker = scene.worker(&["--read-timeout=10h"]);
    let post = Post::sample("--kind winning_post", &Storage::of(&scene.miner));
    scene.storage.put(post.number(0), Stored::Hung);
    assert_eq!(worker.winning.call(WINNING, post.winning())[0]["ProofBytes"], "Bw==");
}

#[test]
fn reads_are_bounded_in_number_and_end_when_the_miner_hangs_up() {
    let scene = Scene::new();
    let flags = ["--parallel-reads=2", "--max-partitions=1", "--read-timeout=10h"];
    let (PostWorker { worker, window, .. }, post) =
        (scene.worker(&flags), large_post(12, &scene.storage));
    scene.storage.state.lock().is_held = true;
    let body =
        json!({"id": 1, "method": format!("Filecoin.{WINDOW}"), "params": post.partition(0)});
    let (body, mut first) = (body.to_string(), TcpStream::connect(worker.address()).unwrap());
    let head = format!("Authorization: Bearer {MINERS_TOKEN}\r\nContent-Length: {}", body.len());
    write!(first, "POST /windowpost/rpc/v0 HTTP/1.1\r\nHost: worker\r\n{head}\r\n\r\n{body}")
        .unwrap();
    let has_open = |count| worker.get("/metrics").contains(&format!("\"windowpost\"}} {count}\n"));
    until(|| scene.storage.reads() > 0);
    thread::scope(|scope| {
        scope.spawn(|| assert_proves(&window, &post));
        until(|| scene.storage.reads() >= 8 && has_open(2));
        // Further reads would have begun by then.
        sleep(Duration::from_millis(1500));
        let reads = scene.storage.reads();
        drop(first);
        until(|| !has_open(2));
        scene.storage.state.lock().is_held = false;
        assert_eq!(reads, 8);
    });
    assert_eq!(scene.storage.reads(), 8 + 12);
}

#[test]
fn passing_trouble_is_waited_out() {
    let scene = Scene::new();
    let mut command = scene.command(&["--retry-timeout=10h", "--read-timeout=10h"]);
    let (log, post) = (Log::of(&mut command), small_post(&scene.storage));
    let (worker, sound) =
        (scene.start(&mut command), Stored::Proof(post.vanilla_proofs[0].clone()));
    let put = |is_on: bool, sick: Stored| {
        scene.storage.put(post.number(0), if is_on { sick } else { sound.clone() })
    };
    let troubles: [(&(dyn Fn(bool) + Sync), &str); 5] = [
        (&|is_on| scene.miner.state.lock().index_is_down = is_on, "cannot ask the miner's index"),
        (&|is_on| put(is_on, Stored::Error(401, "")), "it refuses the miner's token"),
        (&|is_on| put(is_on, Stored::Error(503, "")), "it cannot be reached"),
        (
            &|is_on| put(is_on, Stored::Error(500, "Too many open files (os error 24)")),
            "reading sectors again",
        ),
        (
            &|is_on| scene.service.lock().post_refusal = is_on.then_some((503, "draining")),
            "waiting for the service",
        ),
    ];
    for (set, words) in troubles {
        set(true);
        thread::scope(|scope| {
            scope.spawn(|| assert_proves(&worker.window, &post));
            log.await_words(words);
            set(false);
        });
    }
}

#[test]
fn a_lasting_outage_is_an_error_and_the_worker_leaves_until_it_ends() {
    let scene = Scene::new();
    let (worker, post) =
        (scene.worker(&["--retry-timeout=0s", "--read-timeout=3s"]), small_post(&scene.storage));
    let window = &worker.window;
    let outages: [(&dyn Fn(bool), &str); 4] = [
        (&|is_on| scene.miner.state.lock().index_is_down = is_on, "cannot ask the miner's index"),
        (
            &|is_on| scene.storage.state.lock().refusal = is_on.then_some(401),
            "refuses the miner's token",
        ),
        (
            &|is_on| scene.storage.state.lock().refusal = is_on.then_some(502),
            "the miner can reach storage that the worker cannot",
        ),
        (
            &|is_on| scene.service.lock().refusal = is_on.then_some((401, "unauthorized")),
            "proofd refuses the token",
        ),
    ];
    for (set, cause) in outages {
        let (id, joins) = (window.session_id(), scene.miner.joins_of(window));
        set(true);
        // With no time to wait, a loaded machine may give another error first.
        until(|| window.error(WINDOW, post.partition(0))["message"].to_string().contains(cause));
        until(|| !window.is_well() && !worker.winning.is_well());
        set(false);
        // The miner wakes a waiting WindowPoSt only for a worker that joins.
        until(|| scene.miner.joins_of(window) > joins);
        assert_ne!(window.session_id(), id);
    }

    // Storage that the miner cannot reach either has lost its sectors.
    scene.miner.state.lock().storage_is_down = true;
    scene.storage.state.lock().refusal = Some(502);
    until(|| {
        window.response(WINDOW, post.partition(0))["result"]
            == skipping(&[post.number(0), post.number(1)])
    });
}

#[test]
fn it_joins_only_for_a_kind_that_the_service_can_prove() {
    let scene = Scene::new();
    scene.service.lock().unready = vec!["winning_post&sector_size=2KiB"];
    // A PoSt needs no store.
    scene.service.lock().refusal = Some((503, "store_unavailable"));
    let mut command = scene.command(&[]);
    let (log, worker) = (Log::of(&mut command), Worker::start(&mut command));
    let (window, winning) = (worker.at("/windowpost"), worker.at("/winningpost"));
    log.await_words("the worker asks for no tasks");
    let is_serving = |name: &str| {
        worker
            .get("/metrics")
            .contains(&format!("serving{{miner=\"default\",scheduler=\"{name}\"}} 1"))
    };
    until(|| is_serving("windowpost"));
    assert!(
        !winning.is_well() && scene.miner.joins_of(&winning) == 0 && !is_serving("winningpost")
    );

    scene.service.lock().unready = vec!["window_post"];
    until(|| is_serving("winningpost") && !is_serving("windowpost"));
    assert!(winning.is_well() && !window.is_well());
}

#[test]
fn a_service_that_is_ready_and_fails_a_sound_post_is_left_for_a_while() {
    let scene = Scene::new();
    let (worker, post) = (scene.worker(&["--retry-timeout=3s"]), small_post(&scene.storage));
    // The worker skips no sector on the service's word alone.
    scene.service.lock().post_refusal = Some((422, "bad_sectors"));
    worker.window.fails(WINDOW, post.partition(0), 1, "the mock says so");
    until(|| !worker.window.is_well());
    assert!(worker.winning.is_well());

    scene.service.lock().post_refusal = Some((403, "forbidden"));
    let post = Post::sample("--kind winning_post", &scene.storage);
    until(|| {
        worker.winning.error(WINNING, post.winning());
        !worker.winning.is_well()
    });
}

#[test]
fn a_stop_answers_the_open_posts_and_those_that_still_come() {
    let scene = Scene::new();
    let (PostWorker { mut worker, window, winning }, post) =
        (scene.worker(&[]), small_post(&scene.storage));
    scene.service.lock().is_held = true;
    thread::scope(|scope| {
        scope.spawn(|| assert_proves(&window, &post));
        until(|| scene.service.lock().reads > 0);
        signal("TERM", worker.process.id().into());
        until(|| !window.is_well() && !winning.is_well());
        let late = Post::sample("--kind winning_post", &scene.storage);
        let late = scope.spawn(move || winning.call(WINNING, late.winning()));
        // Each read takes 20 ms or more, so a worker with nothing to lose would have gone by then.
        until(|| scene.service.lock().jobs.len() == 2 && scene.service.lock().reads > 700);
        scene.service.lock().is_held = false;
        assert_ne!(late.join().unwrap()[0]["ProofBytes"], Value::Null);
    });
    assert!(worker.process.wait().unwrap().success());
}
