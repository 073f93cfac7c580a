//! `proofd lotus-worker` amid trouble of the service, of its disk and of the miner's API. None of it
//! may fail a call, or become a call's error.

use std::{fs, path::PathBuf, process::Command, sync::Arc, thread};

use parking_lot::Mutex;
use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::{Pid, Resource, Rlimit, prlimit},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use crate::{
    log::Log,
    lotus::{sector, stored_calls},
    lotus_miner::{MINERS_TOKEN, Miner, Worker},
    mock::MockService,
    support::{in_shell, signal, until},
};

/// What a worker runs among.
struct Scene {
    miner: Miner,
    url: String,
    service: Arc<Mutex<MockService>>,
    data: TempDir,
}

impl Scene {
    fn new() -> Self {
        let (url, service) = MockService::start();
        Self { miner: Miner::start(), url, service, data: TempDir::new().unwrap() }
    }

    fn command(&self) -> Command {
        self.miner.worker_command(&self.url, self.data.path())
    }

    fn joined_worker(&self) -> Worker {
        self.miner.joined_by(&mut self.command())
    }

    /// Where a call's file is, as every release names it.
    fn file_of(&self, call: &Value) -> PathBuf {
        let name = format!("SealCommit2_1000_9_{}.json", call["ID"].as_str().unwrap());
        fs::create_dir_all(self.data.path().join("lotus-calls")).unwrap();
        self.data.path().join("lotus-calls").join(name)
    }

    #[track_caller]
    fn assert_proved(&self, call: &Value) {
        assert_eq!(self.miner.result_of(call).1, json!([call, "Bw==", null]));
    }
}

fn commit2(worker: &Worker) -> Value {
    worker.call("SealCommit2", json!([sector(), "Bw=="]))
}

/// The id of a call that an earlier process answered.
fn earlier_call() -> Value {
    json!({"Sector": {"Miner": 1000, "Number": 9}, "ID": Uuid::new_v4()})
}

/// What `TaskTypes` gives, or null if it fails.
fn task_types(worker: &Worker) -> Value {
    worker.response("TaskTypes", json!([]))["result"].take()
}

fn terminate(worker: &Worker) {
    signal("TERM", worker.process.id().into());
    until(|| !worker.is_well());
}

#[test]
fn a_stop_delivers_nothing_and_stores_the_calls_that_still_come() {
    let scene = Scene::new();
    scene.service.lock().is_held = true;
    let mut worker = scene.joined_worker();
    let before = commit2(&worker);
    terminate(&worker);
    assert_eq!(task_types(&worker), Value::Null);
    scene.service.lock().is_held = false;
    let after = commit2(&worker);
    assert!(worker.process.wait().unwrap().success());
    assert_eq!((scene.miner.state.lock().results.len(), stored_calls(&scene.data)), (0, 2));

    let _next = scene.joined_worker();
    [before, after].iter().for_each(|call| scene.assert_proved(call));
}

#[test]
fn a_stop_waits_for_a_call_that_is_only_in_memory() {
    let scene = Scene::new();
    scene.service.lock().is_held = true;
    fs::write(scene.data.path().join("lotus-calls"), "").unwrap();
    let mut worker = scene.joined_worker();
    let call = commit2(&worker);
    terminate(&worker);
    // Each read takes 20 ms or more, so a worker with nothing to lose would have gone by then.
    let reads = scene.service.lock().reads;
    until(|| {
        assert!(worker.process.try_wait().unwrap().is_none());
        scene.service.lock().reads > reads + 275
    });
    scene.service.lock().is_held = false;
    scene.assert_proved(&call);

    // A second signal ends any wait.
    scene.service.lock().post_refusal = Some((429, "queue_full"));
    commit2(&worker);
    signal("INT", worker.process.id().into());
    until(|| worker.process.try_wait().unwrap().is_some());
}

#[test]
fn no_call_is_left_on_the_bare_mount_point_of_its_disk() {
    let (scene, elsewhere) = (Scene::new(), TempDir::new().unwrap());
    scene.service.lock().is_held = true;
    let worker = scene.joined_worker();
    fs::rename(&scene.data, &elsewhere).unwrap();
    fs::create_dir(&scene.data).unwrap();
    let call = commit2(&worker);
    until(|| scene.service.lock().reads > 3);
    assert_eq!(fs::read_dir(&scene.data).unwrap().count(), 0);
    fs::rename(&elsewhere, &scene.data).unwrap();
    until(|| stored_calls(&scene.data) == 1);
    scene.service.lock().is_held = false;
    scene.assert_proved(&call);
}

#[test]
fn a_disabled_worker_finishes_its_calls_and_is_then_quiet() {
    let scene = Scene::new();
    scene.service.lock().is_held = true;
    let worker = scene.joined_worker();
    until(|| scene.miner.state.lock().wakes >= 1);
    let call = commit2(&worker);
    worker.call("SetEnabled", json!([false]));
    assert_eq!((worker.call("Enabled", json!([])), worker.is_well()), (false.into(), false));
    assert_eq!(task_types(&worker), Value::Null);
    thread::scope(|scope| {
        let quiet = scope.spawn(|| {
            worker.call("WaitQuiet", json!([]));
            scene.miner.has_result_of(&call)
        });
        let reads = scene.service.lock().reads;
        until(|| scene.service.lock().reads > reads + 5);
        scene.service.lock().is_held = false;
        assert!(quiet.join().unwrap());
    });
    worker.call("SetEnabled", json!([true]));
    assert!(worker.is_well());
    until(|| scene.miner.state.lock().wakes >= 2);
}

#[test]
fn it_asks_only_for_what_the_service_can_prove() {
    let scene = Scene::new();
    scene.service.lock().unready = vec!["porep", "snap"];
    let mut command = scene.command();
    let (log, worker) = (Log::of(&mut command), Worker::start(&mut command));
    log.await_words("the worker asks for no tasks");
    assert!(!worker.is_well() && scene.miner.state.lock().joins.is_empty());

    scene.service.lock().unready = vec!["snap"];
    log.await_words("joined the miner");
    assert_eq!(task_types(&worker), json!({"seal/v0/commit/2": {}}));
    assert!(scene.service.lock().readiness_query.ends_with("&sector_size=2KiB"));
    until(|| scene.miner.state.lock().wakes >= 1);

    // A call that the miner had made ready still comes, and waits.
    scene.service.lock().refusal = Some((401, "unauthorized"));
    until(|| !worker.is_well());
    assert_eq!(task_types(&worker), Value::Null);
    let call = commit2(&worker);
    log.await_words("waiting for the service");
    scene.service.lock().refusal = None;
    scene.assert_proved(&call);
    until(|| worker.is_well() && scene.miner.state.lock().wakes >= 2);
}

#[test]
fn only_the_inputs_own_fault_becomes_an_error() {
    let scene = Scene::new();
    let worker = scene.joined_worker();
    scene.service.lock().post_refusal = Some((422, "job_too_large"));
    let call = commit2(&worker);
    until(|| scene.service.lock().requests.len() >= 2);
    scene.service.lock().failures = [(422, "key_unavailable")].into();
    scene.service.lock().post_refusal = None;
    scene.assert_proved(&call);

    *scene.service.lock() =
        MockService { failures: [(422, "invalid_input")].into(), ..Default::default() };
    let error = scene.miner.result_of(&commit2(&worker)).1[2].take();
    assert_eq!(error, json!({"Code": 0, "Message": "the mock says so (invalid_input)"}));
}

#[test]
fn a_call_goes_on_while_the_disk_takes_nothing_and_is_stored_once_it_does() {
    let scene = Scene::new();
    // A limit on the size of files fails every write, as a full disk does.
    let mut command = in_shell("trap '' XFSZ; ulimit -S -f 0", &scene.command());
    command.envs(scene.command().get_envs().filter_map(|(name, value)| Some((name, value?))));
    let worker = scene.miner.joined_by(&mut command);
    scene.assert_proved(&commit2(&worker));

    *scene.service.lock() = MockService { is_held: true, ..Default::default() };
    let call = commit2(&worker);
    until(|| scene.service.lock().reads > 0);
    assert_eq!(stored_calls(&scene.data), 0);
    let unlimited = Rlimit { current: None, maximum: None };
    prlimit(Pid::from_raw(worker.process.id() as i32), Resource::Fsize, unlimited).unwrap();
    until(|| stored_calls(&scene.data) == 1);

    // The folder vanishes, and is written again.
    fs::rename(scene.data.path().join("lotus-calls"), scene.data.path().join("gone")).unwrap();
    until(|| stored_calls(&scene.data) == 1);
    drop(worker);
    scene.service.lock().is_held = false;
    let _next = scene.joined_worker();
    scene.assert_proved(&call);
}

#[test]
fn a_hung_disk_holds_up_only_the_calls_that_are_on_it() {
    let (scene, stored) = (Scene::new(), earlier_call());
    mkfifoat(CWD, scene.file_of(&stored), Mode::RWXU).unwrap();
    let worker = scene.joined_worker();
    scene.assert_proved(&commit2(&worker));
    assert!(worker.is_well() && !scene.miner.has_result_of(&stored));

    fs::write(scene.file_of(&stored), r#"{"kind": "porep"}"#).unwrap();
    scene.assert_proved(&stored);
    until(|| stored_calls(&scene.data) == 0);
}

#[test]
fn calls_are_taken_while_the_miners_api_is_down() {
    let scene = Scene::new();
    let worker = scene.joined_worker();
    scene.miner.state.lock().is_down = true;
    let call = commit2(&worker);
    assert_eq!(scene.miner.state.lock().unverified, 0);
    until(|| stored_calls(&scene.data) == 1);

    // A new process has yet to have the token checked, and holds the call until it can.
    drop(worker);
    let worker = Worker::start(&mut scene.command());
    thread::scope(|scope| {
        let held = scope.spawn(|| commit2(&worker));
        let forged = scope.spawn(|| worker.post(&format!("Bearer not.{MINERS_TOKEN}"), "{}").0);
        until(|| scene.miner.state.lock().unverified >= 3);
        scene.miner.state.lock().is_down = false;
        scene.assert_proved(&held.join().unwrap());
        assert_eq!(forged.join().unwrap(), 401);
    });
    scene.assert_proved(&call);
}

#[test]
fn it_has_not_joined_if_the_miner_reached_another_worker() {
    let scene = Scene::new();
    scene.miner.state.lock().reaches_another = true;
    let mut command = scene.command();
    let log = Log::of(command.arg("--advertise=worker.example:9"));
    let _worker = Worker::start(&mut command);
    log.await_words("has reached another worker at http://worker.example:9/rpc/v0");
    assert!(!log.text().contains("joined the miner"));
}

#[test]
fn a_restart_keeps_the_session_and_reports_the_calls_that_it_has_lost() {
    let scene = Scene::new();
    scene.service.lock().is_held = true;
    let first = scene.joined_worker();
    let (session, kept) = (first.call("Session", json!([])), commit2(&first));
    let address = first.address();
    let again = |flag: &str| {
        let mut command = scene.miner.worker_command_at(&address, &scene.url, scene.data.path());
        let log = Log::of(command.arg(flag));
        (scene.miner.joined_by(&mut command), log)
    };
    until(|| stored_calls(&scene.data) == 1);
    drop(first);

    let (lost, late, others) = (earlier_call(), earlier_call(), earlier_call());
    let job = |call: &Value, wait| json!({"ID": call, "Task": "seal/v0/commit/2", "RunWait": wait});
    let own = json!([job(&kept, 0), job(&lost, 0), job(&late, 0), job(&earlier_call(), 1)]);
    scene.miner.state.lock().jobs = [
        (session.as_str().unwrap().into(), own),
        (Uuid::new_v4().to_string(), json!([job(&others, 0)])),
    ]
    .into_iter()
    .collect();
    let (second, log) = again("--lost-call-timeout=1h");
    assert_eq!(second.call("Session", json!([])), session);
    log.await_words("the miner awaits 2 calls that are not in the call folder");
    fs::write(scene.file_of(&late), r#"{"kind": "porep"}"#).unwrap();
    drop(second);
    assert!(scene.miner.state.lock().results.is_empty());

    let (third, _) = again("--lost-call-timeout=0s");
    assert_eq!(scene.miner.result_of(&lost).1[2]["Code"], 101);
    scene.service.lock().is_held = false;
    [kept, late].iter().for_each(|call| scene.assert_proved(call));
    assert_eq!(scene.miner.state.lock().results.len(), 3);
    drop(third);

    // The miner reads a description only once for each session.
    assert_ne!(again("--max-tasks=3").0.call("Session", json!([])), session);
}
