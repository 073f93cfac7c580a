//! Derived keys: beside their public keys, alone, and of version 1.

use std::{
    fs::{self, File},
    io::Read,
    os::unix::fs::MetadataExt,
    path::Path,
    process::{Command, Stdio},
};

use tempfile::TempDir;

use crate::support::{
    Server, VERSION_1, WINDOW_PAIR, complaint, exits, generate, json_of, lone_derived_key, proofd,
    replace, sample, serve, stdout, until, window_key_fault, with_wrong_points,
};

const DERIVED: &str = r#"["2KiB WindowPoSt (derived)"]"#;

fn resident_keys(server: &Server) -> String {
    server.prover(0)["resident_keys"].to_string()
}

/// A command of `proofd params`, for the 2 KiB WindowPoSt.
fn params(dir: &Path, words: &str) -> Command {
    let mut command = proofd();
    command.arg("params").args(words.split(' '));
    command.args(["--kind=window_post", "--sector-size=2KiB", "--params-dir"]).arg(dir);
    command
}

/// A service with development keys, and a function that reads its log.
fn logged(keys: &Path, flags: &[&str]) -> (Server, impl Fn() -> String + use<>) {
    let log = tempfile::NamedTempFile::new().unwrap();
    let mut command = serve(keys, &[&["--dev-params", "--devices=0"], flags].concat());
    command.env("PROOFD_LOG", "info").stderr(log.reopen().unwrap());
    (Server::of(&mut command), move || fs::read_to_string(&log).unwrap())
}

#[test]
fn a_derived_key_is_used_and_a_bad_one_loses_no_job() {
    let (dir, request) = (TempDir::new().unwrap(), sample("--kind window_post"));
    let [public, derived] =
        generate(dir.path(), &["--kind=window_post", "--derived"]).try_into().unwrap();
    assert_eq!(derived, public.with_extension("derived"));
    let from_the_trapdoor = fs::read(&derived).unwrap();
    fs::remove_file(&derived).unwrap();
    let derive = || params(dir.path(), "derive");
    assert!(complaint(&mut derive()).contains("is not the network's"));
    let running = Server::with_keys(dir.path(), &["--dev-params"]);
    running.prove(&request);
    assert_eq!(stdout(derive().arg("--dev-params")).trim(), derived.to_str().unwrap());
    assert!(!resident_keys(&running).contains("derived"));
    until(|| running.prove(&request).len() == 192 && resident_keys(&running).contains("derived"));

    let whole = fs::read(&derived).unwrap();
    assert!(whole.starts_with(b"proofd derived key\n\0\0\0\x02") && whole == from_the_trapdoor);
    let fresh = Server::with_keys(dir.path(), &["--dev-params"]);
    fresh.prove(&request);
    assert_eq!(resident_keys(&fresh), DERIVED);

    let (last, flipped) = (whole.len() - 192, |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        bytes
    });
    let damages = [
        (Vec::new(), Some("it is truncated")),
        (whole[..last].to_vec(), Some("it is truncated")),
        (flipped(22), Some("its format, 3,")),
        (flipped(40), Some("it is damaged")),
        (WINDOW_PAIR[1].clone(), Some("it is derived from another key")),
        // A point off the curve, and wrong ones on it.
        (flipped(last + 9), None),
        (with_wrong_points(&whole), None),
    ];
    for (bytes, cause) in damages {
        fs::write(&derived, bytes).unwrap();
        let server = Server::with_keys(dir.path(), &["--dev-params", "--devices=0"]);
        assert_eq!(server.prove(&request).len(), 192);
        // While its file stays as it is, it is not tried again: the next job loads no key, and makes one proof.
        let next = server.ended(&server.post(&request));
        let (timeline, id) = (server.text("/timeline"), next["id"].as_str().unwrap());
        let count = |event: &str| timeline.matches(&format!(",{event},{id}")).count();
        assert_eq!((count("KEY_LOAD_START"), count("VERIFY_START")), (0, 1), "{cause:?}");
        if let Some(cause) = cause {
            assert!(complaint(derive().arg("--dev-params")).contains(cause), "{cause}");
        } else {
            // It is set aside only until it is repaired.
            fs::write(&derived, &whole).unwrap();
            until(|| {
                server.prove(&request).len() == 192 && resident_keys(&server).contains("derived")
            });
        }
    }
}

#[test]
fn a_lone_derived_key_is_preloaded_and_proves_only_with_dev_params() {
    let ((keys, path), request) = (lone_derived_key(), sample("--kind window_post"));
    let server = Server::with_keys(keys.path(), &["--dev-params", "--preload=window_post:2KiB"]);
    until(|| server.is_ready());
    assert_eq!(resident_keys(&server), DERIVED);
    assert_eq!(server.prove(&request).len(), 192);

    let strict = Server::with_keys(keys.path(), &[]);
    let cause = format!("{} is unusable: it is not the network's", path.display());
    strict.waits_for_key(&strict.post(&request), &cause);
    assert_eq!(fs::read_dir(keys.path()).unwrap().count(), 1);
}

#[test]
fn a_params_file_that_is_damaged_or_deleted_holds_up_no_job() {
    let ((keys, path), request) = (lone_derived_key(), sample("--kind window_post"));
    let (public, whole) = (path.with_extension("params"), &WINDOW_PAIR[0]);
    replace(&public, whole);
    // Each job loads its key afresh.
    let (server, log) = logged(keys.path(), &["--key-idle-timeout=100ms"]);
    let proves = || {
        assert_eq!(server.prove(&request).len(), 192);
        until(|| resident_keys(&server) == "[]");
        assert!(server.is_ready() && window_key_fault(&server).is_null());
    };
    proves();
    fs::remove_file(&public).unwrap();
    proves();
    until(|| log().contains(".params file is gone"));
    proves();
    replace(&public, &whole[..whole.len() / 2]);
    until(|| log().contains(&format!("{} is unusable: it is truncated", public.display())));
    proves();
    assert!(!log().contains("ERROR") && !log().contains("WindowPoSt key on"), "{}", log());
}

#[test]
fn a_job_waits_for_a_lone_derived_key_that_is_damaged() {
    let ((keys, path), request) = (lone_derived_key(), sample("--kind window_post"));
    let ([public, whole], name) = (&*WINDOW_PAIR, path.display());
    let (last, flipped) = (whole.len() - 192, |at: usize| {
        let mut bytes = whole.clone();
        bytes[at] ^= 1;
        bytes
    });
    replace(&path, &whole[..last]);
    let (server, log) = logged(keys.path(), &[]);
    let job = server.post(&request);
    for (bytes, cause) in [
        (whole[..last].to_vec(), format!("{name} is unusable: it is truncated")),
        (
            VERSION_1.into(),
            format!("{name} is unusable: it is of version 1, which needs its .params"),
        ),
        (flipped(40), format!("{name} is unusable: it is damaged")),
        (flipped(last + 9), format!("{name}: the point at byte {last} is not on the curve")),
        (with_wrong_points(whole), format!("so either the derived key {name} is damaged")),
    ] {
        replace(&path, &bytes);
        let tells =
            |text: String| text.contains(&cause) && text.contains("put a sound derived key");
        until(|| tells(server.waits(&job, "key")));
        until(|| tells(window_key_fault(&server).to_string()));
        assert!(!path.with_extension("params").exists());
    }
    until(|| log().contains(&format!("so either the derived key {name} is damaged")));
    fs::remove_file(&path).unwrap();
    until(|| window_key_fault(&server).to_string().contains(&format!("{name} is missing; put a")));
    replace(&path, whole);
    assert_eq!(server.ended(&job)["status"], "succeeded");
    assert!(!path.with_extension("params").exists());
    drop(server);

    replace(&path, &with_wrong_points(whole));
    let (server, log) = logged(keys.path(), &[]);
    let job = server.post(&request);
    server.waits_for_key(&job, "verifier rejected");
    replace(&path.with_extension("params"), public);
    assert_eq!(server.ended(&job)["status"], "succeeded");
    until(|| log().contains("is set aside until its file changes"));
    assert!(server.prover(0)["last_fault"].is_null());
}

#[test]
fn derive_replaces_version_1_and_leaves_version_2_alone() {
    let (keys, path) = lone_derived_key();
    let ([public, derived], dir) = (&*WINDOW_PAIR, keys.path());
    let derive = || params(dir, "derive --dev-params");
    let inode = || fs::metadata(&path).unwrap().ino();
    let first = inode();
    assert_eq!(stdout(&mut derive()).trim(), path.to_str().unwrap());
    assert!(inode() == first && fs::read_dir(dir).unwrap().count() == 1);

    replace(&path, VERSION_1);
    for words in ["derive --dev-params", "generate", "generate --derived"] {
        assert!(exits(4, &mut params(dir, words)).contains("version 1, which needs its .params"));
    }
    assert_eq!(fs::read_dir(dir).unwrap().count(), 1);

    replace(&path.with_extension("params"), public);
    assert!(stdout(&mut params(dir, "list")).contains("`proofd params derive` makes a faster one"));
    // The old file keeps its name while the new one is unfinished, and its bytes for any reader.
    let (partial, mut old) = (path.with_added_extension("partial"), File::open(&path).unwrap());
    let mut killed = derive().stderr(Stdio::null()).spawn().unwrap();
    until(|| fs::metadata(&partial).is_ok_and(|file| file.len() > 0));
    killed.kill().and_then(|()| killed.wait()).unwrap();
    assert!(fs::read(&path).unwrap() == VERSION_1);

    stdout(&mut derive());
    assert!(fs::read(&path).unwrap() == *derived && !partial.exists());
    let mut kept = Vec::new();
    old.read_to_end(&mut kept).unwrap();
    assert!(kept == VERSION_1);
}

#[test]
fn list_and_verify_want_no_params_file_beside_a_sound_derived_key() {
    let (keys, path) = lone_derived_key();
    let (whole, dir) = (&WINDOW_PAIR[1], keys.path());
    let verify = || params(dir, "verify --dev-params");
    let (code, report) = json_of(&mut verify());
    let [public, _, derived] = &report["files"].as_array().unwrap()[..] else { panic!("{report}") };
    assert!(code == 0 && derived["state"] == "development", "{report}");
    assert!(public["state"] == "missing" && public["note"].to_string().contains("not needed"));
    assert!(exits(4, &mut params(dir, "verify")).contains("derived key is not the network's"));

    // This byte is in the tables, which only `verify` reads.
    let mut damaged = whole.clone();
    damaged[10_000] ^= 1;
    replace(&path, &damaged);
    assert!(!stdout(&mut params(dir, "list")).contains("damaged"));
    let said = exits(4, &mut verify());
    assert!(said.contains("error: the 2KiB WindowPoSt derived key is damaged: put a"), "{said}");

    replace(&path, VERSION_1);
    assert!(exits(4, &mut verify()).contains("its derived key of version 1 needs it"));

    // The file is whole, but has another circuit's name.
    let (_, other) = json_of(params(dir, "list").arg("--kind=winning_post"));
    let other = Path::new(other["files"][3]["path"].as_str().unwrap()).with_extension("derived");
    replace(&path, whole);
    replace(&other, whole);
    let (code, report) = json_of(verify().arg("--kind=winning_post"));
    assert!(code == 4 && report["files"][5]["damage"].to_string().contains("another circuit"));
}
