//! A token shuts Curio out only by choice, and a denied call is never silent.

use std::fs;

use serde_json::json;
use tempfile::TempDir;
use tonic::Code;

use crate::{
    grpc_client::{Client, Wire},
    support::{Answer, PARAMS, Server, exits, serve, until},
};

#[test]
fn a_token_or_tls_with_grpc_needs_a_choice_at_the_start() {
    let dir = TempDir::new().unwrap();
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    fs::write(dir.path().join("cert"), issued.cert.pem()).unwrap();
    fs::write(dir.path().join("key"), issued.signing_key.serialize_pem()).unwrap();
    let guards: [&[&str]; 3] = [
        &["--token=sesame"],
        &["--named-tokens={a = {token = 'b', role = 'read'}}"],
        &["--tls-cert=cert", "--tls-key=key"],
    ];
    for flags in guards {
        let mut command = serve(&PARAMS, &["--listen=127.0.0.1:0", "--grpc-listen=127.0.0.1:0"]);
        let said = exits(2, command.args(flags).current_dir(&dir));
        assert!(said.contains("For Curio") && said.contains("--grpc-insecure=false"), "{said}");
    }
}

#[test]
fn a_reload_needs_the_same_choice_and_follows_it() {
    let dir = TempDir::new().unwrap();
    let [settings, socket, log] = ["toml", "grpc", "log"].map(|name| dir.path().join(name));
    fs::write(&settings, "").unwrap();
    let mut command = serve(&PARAMS, &[&format!("--grpc-listen=unix:{}", socket.display())]);
    command.env("PROOFD_CONFIG", &settings).env("PROOFD_LOG", "info");
    let server = Server::of(command.stderr(fs::File::create(&log).unwrap()));
    let curio = Client::unix(&socket);
    let reload = |text: &str, outcome: &str| {
        let before = fs::read_to_string(&log).unwrap().len();
        fs::write(&settings, text).unwrap();
        server.signal("HUP");
        until(|| fs::read_to_string(&log).unwrap()[before..].contains(outcome));
        let grpc = curio.raw("GetStatus", Wire::default().framed());
        (server.get("/status").status, grpc.err().map(|(code, _)| code))
    };
    assert_eq!(reload("token = 'sesame'", "For Curio"), (200, None));
    assert_eq!(reload("token = 'sesame'\ngrpc_insecure = true", "on SIGHUP"), (401, None));
    assert_eq!(reload("token = 'sesame'", "For Curio"), (401, None));
    assert_eq!(
        reload("token = 'sesame'\ngrpc_insecure = false", "on SIGHUP"),
        (401, Some(Code::Unauthenticated))
    );
}

#[test]
fn denied_calls_are_counted_and_shown_and_do_not_flood_the_log() {
    let dir = TempDir::new().unwrap();
    let [socket, log] = ["grpc", "log"].map(|name| dir.path().join(name));
    let listen = format!("--grpc-listen=unix:{}", socket.display());
    let mut command = serve(&PARAMS, &["--token=sesame", "--grpc-insecure=false", &listen]);
    let server =
        Server::of(command.env("PROOFD_LOG", "warn").stderr(fs::File::create(&log).unwrap()));
    let curio = Client::unix(&socket);
    for _ in 0..20 {
        curio.refuses("Prove", &Wire::default(), Code::Unauthenticated, "--grpc-insecure");
    }
    // A browser's login starts with this call, which is no denial.
    assert_eq!(server.get("/").status, 401);
    server.call("GET", "/proofs/&lt", &[("Authorization", "Bearer barley")], &[]);

    let get = |path: &str| server.call("GET", path, &[("Authorization", "Bearer sesame")], &[]);
    let denials = Answer::from(get("/status")).body["denials"].take();
    let fields = ["protocol", "reason", "count", "peer", "call"];
    let denials: Vec<_> = denials
        .as_array()
        .unwrap()
        .iter()
        .map(|denial| fields.map(|field| &denial[field]))
        .collect();
    assert_eq!(
        json!(denials),
        json!([
            ["http", "wrong_token", 1, "127.0.0.1", "GET /proofs/&lt"],
            ["grpc", "no_token", 20, null, "POST /cuzk.v1.ProvingEngine/Prove"],
        ])
    );
    let [page, metrics] =
        ["/", "/metrics"].map(|path| get(path).into_body().read_to_string().unwrap());
    assert!(page.contains("for Curio") && page.contains("/proofs/&amp;lt"), "{page}");
    assert!(metrics.contains(r#"proofd_calls_denied_total{protocol="grpc",reason="no_token"} 20"#));

    until(|| fs::read_to_string(&log).unwrap().contains("wrong_token"));
    let log = fs::read_to_string(&log).unwrap();
    assert!(
        (1..20).contains(&log.matches("for Curio").count()) && !log.contains("barley"),
        "{log}"
    );
}
