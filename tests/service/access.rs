//! Tokens, TLS, the data folder's mode, compressed bodies, and the limits on uploads.

use std::{fs, net::TcpStream, os::unix::fs::PermissionsExt, path::Path};

use tempfile::TempDir;

use crate::support::{
    Answer, PARAMS, Server, complaint, decode, gzip, proofd, sample, serve, stdout,
};

#[test]
fn a_token_guards_all_but_the_probes_and_stays_out_of_the_log() {
    let scratch = TempDir::new().unwrap();
    let (log, file) = (scratch.path().join("log"), scratch.path().join("request.json"));
    let mut command = serve(&PARAMS, &["--dev-params"]);
    command
        .env("PROOFD_TOKEN", "old-secret, new-secret\r")
        .env("PROOFD_LOG", "proofd=trace,tower_http=trace");
    let server = Server::of(command.stderr(fs::File::create(&log).unwrap()));
    let job = "/proofs/00000000-0000-0000-0000-000000000000";
    let routes = [
        ("POST", "/proofs"),
        ("GET", "/proofs"),
        ("GET", job),
        ("DELETE", job),
        ("GET", &format!("{job}/events")),
        ("GET", "/status"),
        ("GET", "/metrics"),
        ("GET", "/timeline"),
    ];
    for (method, path) in routes {
        for credentials in ["", "Bearer", "Bearer old-secre", "Basic old-secret"] {
            let answer =
                Answer::from(server.call(method, path, &[("Authorization", credentials)], &[]));
            assert_eq!(answer.refusal(), (401, "unauthorized"), "{method} {path}");
            assert_eq!(answer.headers["www-authenticate"], "Bearer");
        }
        for credentials in ["Bearer old-secret", "bearer  new-secret"] {
            assert_ne!(
                server.call(method, path, &[("Authorization", credentials)], &[]).status(),
                401
            );
        }
    }
    let metrics = server.call("GET", "/metrics", &[("Authorization", "Bearer new-secret")], &[]);
    let metrics = metrics.into_body().read_to_string().unwrap();
    for (reason, count) in [("no_token", 3 * routes.len()), ("wrong_token", routes.len())] {
        let line =
            format!("proofd_calls_denied_total{{protocol=\"http\",reason=\"{reason}\"}} {count}\n");
        assert!(metrics.contains(&line), "{metrics}");
    }
    for path in ["/healthz", "/readyz", "/openapi.json"] {
        assert_eq!(server.call("GET", path, &[], &[]).status(), 200);
    }

    fs::write(&file, sample("--kind window_post").to_string()).unwrap();
    let mut prove = proofd();
    prove.args(["prove", "--url", &server.url]).arg(&file);
    assert!(complaint(&mut prove).contains("unauthorized"));
    assert_eq!(decode(&stdout(prove.env("PROOFD_TOKEN", "new-secret")).trim().into()).len(), 192);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("/proofs") && !log.contains("secret"));
    assert!(
        !stdout(proofd().args(["serve", "--help"]).env("PROOFD_TOKEN", "secret"))
            .contains("secret")
    );
}

#[test]
fn the_network_is_not_served_without_a_token_unless_asked() {
    let data = TempDir::new().unwrap();
    let refusal =
        |flags: &[&str]| complaint(serve(&PARAMS, flags).arg("--data-dir").arg(data.path()));
    assert!(refusal(&["--listen=0.0.0.0:0"]).contains("--allow-unauthenticated"));
    assert!(refusal(&["--listen=127.0.0.1:0", "--token="]).contains("a token is empty"));
}

pub fn is_private(path: &Path) -> bool {
    fs::metadata(path).unwrap().permissions().mode() & 0o077 == 0
}

#[test]
fn a_data_folder_that_holds_other_files_stays_open_and_its_jobs_do_not() {
    let data = TempDir::new().unwrap();
    fs::set_permissions(&data, fs::Permissions::from_mode(0o755)).unwrap();
    fs::write(data.path().join("notes"), "").unwrap();
    let server = Server::in_folder(&mut serve(&PARAMS, &[]), data.into());
    assert!(!is_private(server.data.path()));
    for name in ["spool", "jobs.sqlite", "jobs.sqlite-wal", "jobs.sqlite-shm"] {
        assert!(is_private(&server.data.path().join(name)), "{name}");
    }
}

#[test]
fn tls_serves_a_client_that_trusts_its_certificate() {
    let dir = TempDir::new().unwrap();
    let write = |name: &str, text: String| {
        fs::write(dir.path().join(name), format!("\u{feff}{text}").replace('\n', "\r\n")).unwrap();
        dir.path().join(name).display().to_string()
    };
    let [ours, other] =
        [(); 2].map(|()| rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let (cert, key) =
        (write("cert", ours.cert.pem()), write("key", ours.signing_key.serialize_pem()));
    let server = Server::start(&["--tls-cert", &cert, "--tls-key", &key]);
    assert!(server.url.starts_with("https://"));
    // A client that never shakes hands holds up no other.
    let _silent = TcpStream::connect(server.address()).unwrap();

    let mut prove = proofd();
    prove.args([
        "prove",
        "--url",
        &server.url,
        &write("request", sample("--kind window_post").to_string()),
    ]);
    assert!(complaint(&mut prove).contains("certificate"));
    assert_eq!(decode(&stdout(prove.args(["--ca-cert", &cert])).trim().into()).len(), 192);

    let refusal =
        |flags: &[&str]| complaint(serve(&PARAMS, flags).arg("--data-dir").arg(dir.path()));
    assert!(refusal(&["--tls-cert", &cert]).contains("--tls-key"));
    let wrong = write("wrong", other.signing_key.serialize_pem());
    assert!(
        refusal(&["--tls-cert", &cert, "--tls-key", &wrong])
            .contains("are not a certificate and its key")
    );
}

#[test]
fn compressed_bodies_prove_and_are_limited_after_decompression() {
    let server = Server::start(&["--max-body-size=1MiB"]);
    let (body, large) = (sample("--kind window_post").to_string(), vec![b' '; 2 << 20]);
    let zstd = |bytes: &[u8]| zstd::encode_all(bytes, 1).unwrap();
    for (name, compress) in [("gzip", gzip as fn(&[u8]) -> Vec<u8>), ("zstd", zstd)] {
        let post = |bytes: &[u8]| server.post_with(&[("Content-Encoding", name)], bytes);
        let compressed = compress(body.as_bytes());
        assert_eq!(server.ended(&post(&compressed))["status"], "succeeded");
        assert_eq!(post(&compress(&large)).refusal(), (413, "body_too_large"));
        assert_eq!(post(&compressed[..compressed.len() / 2]).refusal(), (400, "malformed_request"));
    }
    assert_eq!(
        server.post_with(&[("Content-Encoding", "br")], "{}").refusal(),
        (415, "unsupported_encoding")
    );
    assert_eq!(server.spooled(), 0);
}
