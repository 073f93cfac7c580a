//! Upgrades and reloads, which must cost no PoSt.

use std::{
    fs,
    io::{Read, Write},
    net::{TcpListener, TcpStream},
    os::fd::OwnedFd,
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use tempfile::TempDir;

use crate::support::{PARAMS, Server, in_shell, proofd, sample, serve, stalled_keys, until};

const DRAINS_SLOWLY: [&str; 4] =
    ["--dev-params", "--backend=cpu", "--devices=0", "--drain-timeout=1h"];

#[test]
fn a_drain_takes_posts_and_proves_them() {
    let ((keys, stall), post) = (stalled_keys(), sample("--kind window_post"));
    let mut server = Server::with_keys(keys.path(), &DRAINS_SLOWLY);
    let before = server.post(&post);
    server.await_running(&before);
    server.signal("TERM");
    until(|| !server.is_ready());
    let during = server.post(&post);
    assert_eq!(during.status, 202, "{}", during.body);

    drop(stall);
    assert!(server.process.wait().unwrap().success());
    assert_eq!(server.spooled(), 0);
    let server = server.restarted(keys.path());
    for job in [before, during] {
        assert_eq!(server.get(job.location()).body["status"], "succeeded");
    }
}

#[test]
fn a_drain_leaves_waiting_sealing_for_the_next_start() {
    let (keys, stall) = stalled_keys();
    let mut server = Server::with_keys(keys.path(), &DRAINS_SLOWLY);
    let (post, porep) = (server.post(sample("--kind window_post")), sample("--kind porep"));
    until(|| server.text("/timeline").contains("KEY_LOAD_START"));
    let sealing = [(); 4].map(|()| server.post(&porep));
    sealing[..3].iter().for_each(|job| server.await_running(job));

    server.signal("TERM");
    until(|| !server.is_ready());
    let refused = server.post(&porep);
    assert!(refused.refusal() == (503, "draining") && refused.headers.contains_key("retry-after"));
    sealing[..3].iter().for_each(|job| drop(server.call("DELETE", job.location(), &[], &[])));
    assert_eq!(server.get(sealing[3].location()).body["status"], "queued");
    let end = thread::scope(|scope| {
        let wait = scope.spawn(|| server.ended(&post));
        drop(stall);
        wait.join().unwrap()
    });
    assert_eq!(end["status"], "succeeded", "{end}");
    assert!(server.process.wait().unwrap().success());
    assert_eq!(server.spooled(), 1);

    let server = server.restarted(keys.path());
    assert_eq!(server.ended(&post), end);
    server.await_running(&sealing[3]);
}

/// A service that gets its socket as systemd passes one.
fn on_socket(socket: &TcpListener, service: &Command, data: &Arc<TempDir>) -> Server {
    let pass =
        "export LISTEN_PID=$$ LISTEN_FDS=1 LISTEN_FDNAMES=http; exec 3<&0 </dev/null 2>>\"$LOG\"";
    let mut command = in_shell(pass, service);
    command.arg("--listen=systemd:http").stdin(OwnedFd::from(socket.try_clone().unwrap()));
    Server::in_folder(command.env("LOG", data.path().join("log")), data.clone())
}

#[test]
fn a_post_that_comes_as_a_drain_runs_out_is_left_to_the_next_process() {
    let ((keys, stall), data) = (stalled_keys(), Arc::new(TempDir::new().unwrap()));
    let (socket, post) = (TcpListener::bind("127.0.0.1:0").unwrap(), sample("--kind window_post"));
    let mut service = serve(keys.path(), &["--dev-params", "--drain-timeout=4s"]);
    service.env("PROOFD_LOG", "info");
    let mut first = on_socket(&socket, &service, &data);
    first.await_running(&first.post(&post));
    first.signal("TERM");
    until(|| fs::read_to_string(data.path().join("log")).unwrap().contains("further calls wait"));

    let (mut late, body) = (TcpStream::connect(first.address()).unwrap(), post.to_string());
    let head =
        format!("POST /proofs HTTP/1.1\r\nConnection: close\r\nContent-Length: {}", body.len());
    write!(late, "{head}\r\n\r\n{body}").unwrap();
    assert!(first.process.wait().unwrap().success());
    assert_eq!(first.spooled(), 1);

    drop(stall);
    let (_next, mut answer) = (on_socket(&socket, &service, &data), String::new());
    late.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 202"), "{answer}");
}

#[test]
fn with_a_socket_from_systemd_a_restart_refuses_no_connection() {
    let (socket, data) = (TcpListener::bind("127.0.0.1:0").unwrap(), TempDir::new().unwrap());
    let (address, data) = (socket.local_addr().unwrap(), Arc::new(data));
    let start = || on_socket(&socket, &serve(&PARAMS, &[]), &data);
    let (mut server, done) = (start(), AtomicBool::new(false));
    assert_eq!(server.url, format!("http://{address}"));
    let ask = || {
        let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), String::new());
        stream
            .write_all(b"GET /healthz HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n")
            .unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer:?}");
    };
    let answers = AtomicUsize::new(0);
    thread::scope(|scope| {
        let client = scope.spawn(|| {
            while !done.load(Relaxed) {
                ask();
                answers.fetch_add(1, Relaxed);
            }
        });
        for _ in 0..3 {
            let before = answers.load(Relaxed);
            until(|| answers.load(Relaxed) > before + 10 || client.is_finished());
            server.signal("TERM");
            assert!(server.process.wait().unwrap().success());
            server = start();
        }
        done.store(true, Relaxed);
        client.join().unwrap();
    });
}

#[test]
fn sighup_reloads_the_tokens_and_the_certificate_or_else_neither() {
    let dir = TempDir::new().unwrap();
    let [settings, cert, key, log] = ["toml", "cert", "key", "log"].map(|at| dir.path().join(at));
    let change = |tokens: &str| {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
        fs::write(&cert, issued.cert.pem()).unwrap();
        fs::write(&key, issued.signing_key.serialize_pem()).unwrap();
        fs::write(&settings, format!("token = [{tokens}]\ntls_cert = {cert:?}\ntls_key = {key:?}"))
            .unwrap();
        let trusted = dir.path().join(format!("trusted {tokens}"));
        fs::copy(&cert, &trusted).map(|_| trusted).unwrap()
    };
    let first = change("'first'");
    let mut command = serve(&PARAMS, &[]);
    command.env("PROOFD_CONFIG", &settings).env("PROOFD_LOG", "info");
    let server = Server::of(command.stderr(fs::File::create(&log).unwrap()));
    const LET_IN: i32 = 0;
    const UNTRUSTED: i32 = 5;
    const REFUSED: i32 = 6;
    let call = |token: &str, trusted: &std::path::Path| {
        let mut client = proofd();
        client.args(["status", "--url", &server.url, "--token", token, "--ca-cert"]);
        client.arg(trusted).output().unwrap().status.code().unwrap()
    };
    let reload = |outcome: &str| {
        server.signal("HUP");
        until(|| fs::read_to_string(&log).unwrap().contains(outcome));
    };
    assert_eq!(call("first", &first), LET_IN);

    let second = change("'second'");
    reload("again, on SIGHUP");
    assert_eq!(call("second", &second), LET_IN);
    assert_eq!([call("first", &second), call("second", &first)], [REFUSED, UNTRUSTED]);

    change("");
    reload("no token would be left");
    assert_eq!([call("second", &second), call("any", &second)], [LET_IN, REFUSED]);
}
