//! `proofd processor` amid trouble that is neither a task's nor a sector's own.

use std::fs;

use rustix::{
    fs::{CWD, Mode, mkfifoat},
    process::{Pid, Resource, Rlimit, prlimit},
};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    damocles::{Processor, WINDOW, post_task},
    log::Log,
    mock::{MockService, serve_json},
    retries::snap_task,
    sector::Sector,
    support::{exits, in_shell, until},
};

const TREE: &str = "cache/sc-02-data-tree-r-last.dat";

/// A WindowPoSt of `count` sectors, which all have the files of this one.
fn copies_of(sector: &Sector, count: u64) -> Value {
    let mut task = post_task(WINDOW, std::slice::from_ref(sector));
    let copy = |number: u64| {
        let mut replica = task["replicas"][0].clone();
        replica["sector_id"] = number.into();
        replica
    };
    task["replicas"] = (0..count).map(copy).collect();
    task
}

/// A cache folder whose reads never end.
fn hung_folder() -> TempDir {
    let dir = TempDir::new().unwrap();
    mkfifoat(CWD, dir.path().join("p_aux"), Mode::RWXU).unwrap();
    dir
}

fn proved() -> Result<Value, String> {
    Ok(json!({"proofs": ["Bw=="], "faults": []}))
}

fn faults(sectors: impl IntoIterator<Item = u64>) -> Result<Value, String> {
    Ok(json!({"proofs": [], "faults": Vec::from_iter(sectors)}))
}

#[test]
fn a_shortage_of_open_files_makes_no_sector_faulty() {
    let ((url, service), sector) = (MockService::start(), Sector::seal(1));
    let command = Processor::command("window_post", &url, &[]);
    let mut command = in_shell("ulimit -n 14", &command);
    let log = Log::of(&mut command);
    let mut processor = Processor::of("window_post", &mut command);
    log.await_words("can prove a WindowPoSt");

    // With no file to be had, the task waits.
    let pid = Pid::from_raw(processor.process.id() as i32);
    let limit = |count| Rlimit { current: Some(count), maximum: Some(14) };
    prlimit(pid, Resource::Nofile, limit(3)).unwrap();
    processor.send(1, copies_of(&sector, 100));
    log.await_words("Too many open files");
    prlimit(pid, Resource::Nofile, limit(14)).unwrap();
    assert_eq!(processor.receive(1), proved());
    assert_eq!(service.lock().requests[0].1["vanilla_proofs"].as_array().unwrap().len(), 100);

    let mut impatient = Processor::start("window_post", &url, &["--retry-timeout=0s"]);
    prlimit(Pid::from_raw(impatient.process.id() as i32), Resource::Nofile, limit(3)).unwrap();
    impatient.fails(copies_of(&sector, 2), "Too many open files");
}

#[test]
fn a_bad_variable_of_upstreams_stops_it_at_the_start() {
    let mut command = Processor::command("window_post", &MockService::start().0, &[]);
    let said = exits(2, command.env("FIL_PROOFS_ROWS_TO_DISCARD", "two"));
    assert!(said.contains("rows_to_discard") && !said.contains("panicked"), "{said}");
}

#[test]
fn trees_that_need_another_setting_are_an_error_and_no_fault() {
    let ((url, _), sector) = (MockService::start(), Sector::seal(1));
    let mut task = copies_of(&sector, 2);
    task["proof_type"] = "StackedDrgWindow8MiBV1_2".into();
    // An 8 MiB sector's tree has 585 nodes without its two lowest rows, and 73 without three.
    fs::write(sector.path(TREE), [0; 73 * 32]).unwrap();
    let mut processor = Processor::start("window_post", &url, &[]);
    processor.fails(task.clone(), "need FIL_PROOFS_ROWS_TO_DISCARD=3, and it is 2");
    fs::write(sector.path(TREE), [0; 72 * 32]).unwrap();
    assert_eq!(processor.process(task), faults([0, 1]));
}

#[test]
fn a_missing_tree_is_a_fault_and_is_not_created() {
    let ((url, _), sector) = (MockService::start(), Sector::seal(1));
    fs::remove_file(sector.path(TREE)).unwrap();
    let mut processor = Processor::start("window_post", &url, &[]);
    assert_eq!(processor.process(copies_of(&sector, 1)), faults([0]));
    assert!(!sector.path(TREE).exists());
}

#[test]
fn hung_sectors_are_faulty_and_hold_up_no_other_sector_or_task() {
    let ((url, _), sector, hung) = (MockService::start(), Sector::seal(1), hung_folder());
    // More hang than are read at once, and the sound ones come after them.
    let mut task = copies_of(&sector, 44);
    (0..40).for_each(|index| task["replicas"][index]["cache_dir"] = json!(hung.path()));

    let mut patient = Processor::start("window_post", &url, &["--read-timeout=1h"]);
    let mut processor = Processor::start("window_post", &url, &["--read-timeout=3s"]);
    patient.send(1, &task);
    assert_eq!(processor.process(&task), faults(0..40));
    patient.send(2, copies_of(&sector, 4));
    assert_eq!(patient.receive(2), proved());
}

#[test]
fn it_exits_when_both_pipes_are_closed_though_a_task_waits() {
    let (url, service) = MockService::start();
    service.lock().is_held = true;
    let mut processor = Processor::start("snap_prove", &url, &[]);
    processor.send(1, snap_task(vec![7]));
    until(|| service.lock().reads > 0);
    processor.process.stdin.take();
    processor.lines.take();
    until(|| processor.process.try_wait().unwrap().is_some_and(|status| status.success()));
}

#[test]
fn a_wrong_url_or_token_is_logged_at_the_start_and_waited_out() {
    let logs = |url: &str, words| {
        let mut command = Processor::command("snap_prove", url, &[]);
        let (log, processor) = (Log::of(&mut command), Processor::of("snap_prove", &mut command));
        log.await_words(words);
        assert!(log.text().contains("ERROR"), "{}", log.text());
        (log, processor)
    };
    logs(
        &format!("http://127.0.0.1:{}", serve_json(|_, _| (404, json!("")))),
        "does not answer as",
    );

    let (url, service) = MockService::start();
    service.lock().unready = vec!["snap"];
    logs(&url, "not_ready");
    service.lock().refusal = Some((401, "unauthorized"));
    let (log, mut processor) = logs(&url, "proofd refuses the token");
    processor.send(1, snap_task(vec![7]));
    log.await_words("waiting for the service");
    service.lock().refusal = None;
    assert_eq!(processor.receive(1), Ok(json!([7])));
}
