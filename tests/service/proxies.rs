//! Which proxy variable applies to which URL. Every address is a listener of the test's own.

use std::{
    io::{BufRead, BufReader, Write},
    net::TcpListener,
    process::Command,
    sync::mpsc,
    thread,
};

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
            asked = [collector.was_asked("POST"), proxy.was_asked("CONNECT")];
            asked.contains(&true)
        });
        assert_eq!(asked, [!is_proxied, is_proxied], "{name}");
    }
}

#[test]
fn each_redirect_of_a_gateway_takes_the_proxy_for_its_own_scheme() {
    let (keys, [target, proxy]) =
        (TempDir::new().unwrap(), ["404 Not Found", "403 Forbidden"].map(Recorder::answering));
    let secure = target.url.replace("http", "https");
    let gateway = Recorder::answering(&format!("302 Found\r\nLocation: {secure}/"));
    let mut command = proofd();
    command.args(["params", "fetch", "--kind=window_post", "--sector-size=2KiB", "--retries=0"]);
    command.args(["--gateway", &gateway.url, "--params-dir"]).arg(keys.path());
    let said = exits(5, with_only(&mut command, &[("HTTPS_PROXY", &proxy.url)]));
    assert!(gateway.was_asked("GET") && proxy.was_asked("CONNECT"), "{said}");
    assert!(!target.was_asked(""));
}
