//! Files that are deleted, changed, locked or out of room under a running service.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{
    Answer, Server, generate_window_key, in_shell, own_window_key, sample, serve, stalled_keys,
    stdout, until, window_key_fault,
};

fn request_file(server: &Server, job: &Answer) -> PathBuf {
    server.data.path().join(format!("spool/{}.request", job.body["id"].as_str().unwrap()))
}

#[test]
fn a_lost_database_stops_sealing_and_costs_no_request() {
    let ((keys, _stall), request) = (stalled_keys(), sample("--kind window_post").to_string());
    let losses: [fn(PathBuf); 2] =
        [|path| fs::remove_file(path).unwrap(), |path| fs::write(path, "").unwrap()];
    for lose in losses {
        let server = Server::with_keys(keys.path(), &["--dev-params"]);
        server.await_running(&server.post(&request));
        lose(server.data.path().join("jobs.sqlite"));
        let cause = "jobs.sqlite has been deleted, emptied";
        server.refuses(sample("--kind porep"), "storage_unavailable", cause);
        assert!(!server.is_ready());

        let server = server.restarted(keys.path());
        let orphans = fs::read_dir(server.data.path().join("orphans")).unwrap();
        let kept: Vec<_> = orphans.map(|file| fs::read(file.unwrap().path()).unwrap()).collect();
        assert!(kept.len() == 2 && kept.contains(&request.clone().into_bytes()));
        assert_eq!(server.post(&request).status, 202);
    }
}

#[test]
fn a_damaged_spool_is_named_and_made_again() {
    let ((keys, stall), request) = (stalled_keys(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    let running = [(); 3].map(|()| server.post(&request));
    let waiting = server.post(&request);
    // Until then it has the PoSts' requests in memory.
    let server = server.restarted(keys.path());
    running.iter().for_each(|job| server.await_running(job));
    let mut bytes = fs::read(request_file(&server, &waiting)).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] = if bytes[middle] == b'A' { b'B' } else { b'A' };
    fs::write(request_file(&server, &waiting), bytes).unwrap();
    running.iter().for_each(|job| drop(server.call("DELETE", job.location(), &[], &[])));
    let error = &server.ended(&waiting)["error"];
    assert_eq!(error["code"], "storage_unavailable");
    assert!(error["detail"].as_str().unwrap().contains("has changed on the disk"), "{error}");

    fs::remove_dir_all(server.data.path().join("spool")).unwrap();
    drop(stall);
    assert_eq!(server.prove(&request).len(), 192);
}

/// A limit on the size of files stands in for a full disk, since it needs no mount.
#[test]
fn a_full_disk_still_takes_ends_and_a_start() {
    let (keys, _stall) = stalled_keys();
    let service = serve(keys.path(), &["--dev-params"]);
    let (server, request) =
        (Server::of(&mut in_shell("trap '' XFSZ", &service)), sample("--kind window_post"));
    let jobs = [(); 12].map(|()| server.post(&request));
    let log = fs::metadata(server.data.path().join("jobs.sqlite-wal")).unwrap().len();
    let limit = |server: &Server, bytes: &str| {
        let flags = [format!("--pid={}", server.process.id()), format!("--fsize={bytes}:")];
        stdout(Command::new("prlimit").args(flags));
    };
    let cancel = |server: &Server, job: &Answer| {
        let answer = Answer::from(server.call("DELETE", job.location(), &[], &[]));
        assert_eq!(answer.body["status"], "cancelled");
        until(|| server.get(job.location()).body["durable"] == true);
    };
    limit(&server, &log.to_string());
    jobs[..6].iter().for_each(|job| cancel(&server, job));
    assert_eq!(server.post(sample("--kind porep")).refusal(), (503, "storage_unavailable"));
    assert!(!server.is_ready());

    let data = server.data.clone();
    drop(server);
    let full = format!("trap '' XFSZ; prlimit --pid=$$ --fsize={log}:");
    let server = Server::in_folder(&mut in_shell(&full, &service), data);
    jobs[6..].iter().for_each(|job| cancel(&server, job));
    assert_eq!(server.spooled(), 0);
    limit(&server, "unlimited");
    until(|| server.is_ready());
    assert_eq!(server.post(&request).status, 202);
}

/// NFS refuses the lock that upstream's verifier takes, and a lock that is held keeps it out too.
#[test]
fn the_verifier_locks_no_file_of_the_key_folder() {
    let (keys, key) = own_window_key();
    let held = File::open(key.with_extension("vk")).unwrap();
    held.lock().unwrap();
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    let job = server.post(sample("--kind window_post"));
    assert_eq!(server.get(&format!("{}?wait=100", job.location())).body["status"], "succeeded");
}

#[test]
fn a_verifier_that_cannot_run_blames_no_prover() {
    // Only the verifier reads this point of a key.
    const IN_GAMMA: u64 = 400;
    let (keys, key) = own_window_key();
    for part in ["params", "vk"] {
        let file = File::options().write(true).open(key.with_extension(part)).unwrap();
        file.write_all_at(&[0; 8], IN_GAMMA).unwrap();
    }
    let server = Server::with_keys(keys.path(), &["--dev-params", "--devices=0"]);
    server.waits_for_key(&server.post(sample("--kind window_post")), "verifier cannot run");
    assert_eq!(server.prover(0)["last_fault"], Value::Null);
}

#[test]
fn a_refusal_is_logged_counted_and_shown() {
    let (dir, mut request) = (TempDir::new().unwrap(), sample("--kind window_post"));
    let (mut command, log) = (serve(dir.path(), &["--dev-params"]), dir.path().join("log"));
    let server = Server::of(command.env("PROOFD_LOG", "info").stderr(File::create(&log).unwrap()));
    request["randomness"] = "x".into();
    server.refuses(&request, "malformed_request", "randomness");

    assert!(
        server
            .text("/metrics")
            .contains(r#"refused_total{kind="window_post",code="malformed_request"} 1"#)
    );
    let refusal = &server.get("/status").body["refusals"][0];
    assert_eq!(
        (&refusal["kind"], &refusal["code"]),
        (&json!("window_post"), &json!("malformed_request"))
    );
    assert!(server.text("/").contains("malformed_request: randomness"));
    until(|| fs::read_to_string(&log).unwrap().contains("refused kind=window_post code=malformed"));
}

#[test]
fn a_damaged_key_is_shown_and_its_job_goes_on_once_it_is_repaired() {
    let (keys, key) = own_window_key();
    let sound = fs::read(&key).unwrap();
    fs::write(&key, &sound[..sound.len() / 2]).unwrap();
    let server = Server::with_keys(keys.path(), &["--dev-params"]);
    let job = server.post(sample("--kind window_post"));
    assert!(job.body["waiting_for"]["detail"].as_str().unwrap().contains("truncated"));
    assert_eq!(server.metric(r#"proofd_key_usable{kind="window_post",sector_size="2KiB"}"#), 0);
    assert!(window_key_fault(&server).as_str().unwrap().contains("truncated"));
    assert!(server.text("/").contains("It waits: the 2KiB WindowPoSt key"));

    fs::write(&key, sound).unwrap();
    let job = server.ended(&job);
    assert!(job["status"] == "succeeded" && job["waiting_for"].is_null(), "{job}");
    assert!(window_key_fault(&server).is_null());
}

#[test]
fn a_key_from_another_setup_is_named_and_blames_no_prover() {
    let ((keys, key), request) = (own_window_key(), sample("--kind window_post"));
    let flags = ["--dev-params", "--devices=0", "--key-idle-timeout=100ms"];
    let server = Server::with_keys(keys.path(), &flags);
    server.prove(&request);
    until(|| server.prover(0)["resident_keys"] == json!([]));
    ["params", "vk"].iter().for_each(|part| fs::remove_file(key.with_extension(part)).unwrap());
    generate_window_key(keys.path());
    until(|| window_key_fault(&server).to_string().contains("is now from another setup"));
    let job = server.post(&request);
    server.waits_for_key(&job, "is now from another setup");
    assert_eq!(server.prover(0)["last_fault"], Value::Null);
    assert_eq!(server.restarted(keys.path()).ended(&job)["status"], "succeeded");
}

#[test]
fn a_service_with_no_key_says_so_and_how_to_get_one() {
    let keys = TempDir::with_suffix(" of mine").unwrap();
    let server = Server::with_keys(keys.path(), &[]);
    assert!(!server.text("/").contains(r#""good">ready"#) && !server.is_ready());
    assert_eq!(server.get("/status").body["keys"], json!([]));
    let advice = format!("--params-dir '{}'", keys.path().display());
    server.waits_for_key(&server.post(sample("--kind window_post")), &advice);
}
