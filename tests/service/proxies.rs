//! Which proxy and which authorities apply to which URL. Every address is a listener of the test's own.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::TcpListener,
    process::Command,
    sync::mpsc,
    thread,
};

use rcgen::generate_simple_self_signed;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, exits, proofd, serve, until};

/// Gives every request the same answer, and keeps its first line.
struct Recorder {
    url: String,
    lines: mpsc::Receiver<String>,
}

impl Recorder {
    fn answering(head: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (url, (sender, lines)) =
            (format!("http://{}", listener.local_addr().unwrap()), mpsc::channel());
        let answer = format!("HTTP/1.1 {head}\r\nConnection: close\r\nContent-Length: 0\r\n\r\n");
        thread::spawn(move || {
            for mut stream in listener.incoming().flatten() {
                let lines = BufReader::new(&stream).lines().map_while(Result::ok);
                let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
                let _ = sender.send(head.into_iter().next().unwrap_or_default());
                let _ = stream.write_all(answer.as_bytes());
            }
        });
        Self { url, lines }
    }

    fn was_asked(&self, method: &str) -> bool {
        self.lines.try_iter().any(|line| line.starts_with(method))
    }
}

fn with_only<'a>(command: &'a mut Command, variables: &[(&str, &str)]) -> &'a mut Command {
    for name in ["all_proxy", "http_proxy", "https_proxy", "no_proxy"] {
        command.env_remove(name).env_remove(name.to_uppercase());
    }
    command.envs(variables.iter().copied())
}

#[test]
fn plain_traces_take_only_the_proxy_for_http() {
    for (name, no_proxy, is_proxied) in [
        ("HTTPS_PROXY", "", false),
        ("HTTP_PROXY", "", true),
        ("all_proxy", "", true),
        ("http_proxy", "127.0.0.1", false),
    ] {
        let [collector, proxy] = ["200 OK", "403 Forbidden"].map(Recorder::answering);
        let mut command = serve(&PARAMS, &[]);
        command
            .env("OTEL_EXPORTER_OTLP_ENDPOINT", &collector.url)
            .env("OTEL_BSP_SCHEDULE_DELAY", "10");
        let server =
            Server::of(with_only(&mut command, &[(name, &proxy.url), ("NO_PROXY", no_proxy)]));
        assert_eq!(server.post("{}").status, 400);
        let mut asked = [false; 2];
        until(|| {
            asked = [collector.was_asked("POST"), proxy.was_asked("POST")];
            asked.contains(&true)
        });
        assert_eq!(asked, [!is_proxied, is_proxied], "{name}");
    }
}

/// A fetch from this gateway, which is not to succeed.
fn failed_fetch(gateway: &str, variables: &[(&str, &str)]) -> String {
    let (keys, mut command) = (TempDir::new().unwrap(), proofd());
    command.args(["params", "fetch", "--kind=window_post", "--sector-size=2KiB", "--retries=0"]);
    command.args(["--gateway", gateway, "--params-dir"]).arg(keys.path());
    exits(5, with_only(&mut command, variables))
}

#[test]
fn a_socks_proxy_is_used_unless_the_scheme_has_its_own() {
    let socks = TcpListener::bind("127.0.0.1:0").unwrap();
    let all = ("ALL_PROXY", &*format!("socks5h://{}", socks.local_addr().unwrap()));
    let [gateway, specific] = ["404 Not Found", "403 Forbidden"].map(Recorder::answering);
    assert!(failed_fetch(&gateway.url, &[all, ("http_proxy", &specific.url)]).contains("403"));

    // It takes a connection to an IPv4 address with no password, and then answers for that itself.
    let proxy = thread::spawn(move || {
        let (mut stream, mut greeting, mut request) = (socks.accept().unwrap().0, [0; 3], [0; 10]);
        stream.read_exact(&mut greeting).and_then(|()| stream.write_all(&[5, 0])).unwrap();
        stream.read_exact(&mut request).unwrap();
        stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
        BufReader::new(&stream).lines().map_while(Result::ok).find(String::is_empty).unwrap();
        stream.write_all(b"HTTP/1.1 410 Gone\r\nContent-Length: 0\r\n\r\n").unwrap();
        u16::from_be_bytes([request[8], request[9]])
    });
    assert!(failed_fetch(&gateway.url, &[all]).contains("410 Gone"));
    assert!(
        gateway.url.ends_with(&format!(":{}", proxy.join().unwrap())) && !gateway.was_asked("")
    );
}

#[test]
fn a_gateway_may_have_its_certificate_from_one_of_the_systems_authorities() {
    let (dir, own) =
        (TempDir::new().unwrap(), generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let [cert, key] = ["cert", "key"].map(|name| format!("{}/{name}.pem", dir.path().display()));
    fs::write(&cert, own.cert.pem()).unwrap();
    fs::write(&key, own.signing_key.serialize_pem()).unwrap();
    // Any server with TLS will do, since an answer shows that the handshake has passed.
    let server = Server::start(&["--tls-cert", &cert, "--tls-key", &key]);
    assert!(failed_fetch(&server.url, &[]).contains("certificate"));
    assert!(failed_fetch(&server.url, &[("SSL_CERT_FILE", &cert)]).contains("404 Not Found"));
}

#[test]
fn each_redirect_of_a_gateway_takes_the_proxy_for_its_own_scheme() {
    let [target, proxy] = ["404 Not Found", "403 Forbidden"].map(Recorder::answering);
    let secure = target.url.replace("http", "https");
    let gateway = Recorder::answering(&format!("302 Found\r\nLocation: {secure}/"));
    let said = failed_fetch(&gateway.url, &[("HTTPS_PROXY", &proxy.url)]);
    assert!(gateway.was_asked("GET") && proxy.was_asked("CONNECT"), "{said}");
    assert!(!target.was_asked(""));
}
