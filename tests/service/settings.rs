//! A setting means what its writer meant, or is refused by its name. No refusal quotes a secret.

use std::{fs, net::TcpListener, process::Command};

use tempfile::TempDir;

use crate::{
    access::is_private,
    support::{PARAMS, Server, exits, json_of, proofd, serve, until},
};

/// Settings files, and the words that each one's error must have.
const SLIPS: [(&str, &[&str]); 20] = [
    ("token = ['a-SECRET' 'b-SECRET']", &["line 1, column 21, in token"]),
    ("token = 'a'\ntoken = 'SECRET'", &["line 2", "in token", "duplicate"]),
    ("token = 'a'\nSECRET==", &["line 2"]),
    ("token = 'a'\nSECRET = 'read'", &["line 2: its key is not a setting"]),
    (r#"database_url = "postgres://u:\wSECRET@db/p""#, &["in database_url"]),
    ("[named_tokens.x]\nrole = 'read'\ntoken = SECRET", &["line 3"]),
    ("[named_tokens.x]\nrole = 'SECRET'\ntoken = 'read'", &["\"x\"", "its role"]),
    ("[[named_tokens]]\ntoken = 'SECRET'", &["named_tokens", "[named_tokens.NAME]"]),
    ("lease = 'postgres://u:SECRET@db/p'", &["--lease", "not a time"]),
    ("token = false", &["token", "not a switch"]),
    ("token = 'none'", &["token", "not a secret"]),
    ("token = 123456789012345678901234", &["in token: the number is too large"]),
    ("token = 0x1F", &["token", "in quotes"]),
    ("token = '${SECRET}'", &["--token", "placeholder", "from proofd.toml"]),
    ("token = ['a', '$SECRET']", &["--token", "placeholder"]),
    ("memory_limit = 32", &["--memory-limit", "no unit", "from proofd.toml"]),
    ("max_body_size = '2'", &["--max-body-size", "no unit"]),
    ("tls_cert = '$HOME/cert.pem'", &["--tls-cert", "placeholder"]),
    ("tls_key = '~proofd/key.pem'", &["--tls-key", "only ~/"]),
    ("retention = ['1h', '2h']", &["retention", "not a list"]),
];

fn in_folder(dir: &TempDir, words: &str) -> Command {
    let mut command = proofd();
    command.args(words.split(' ')).current_dir(dir).env("HOME", dir.path().join("home"));
    command.env("PROOFD_LISTEN", "127.0.0.1:0");
    command
}

#[track_caller]
fn names_cause_only(said: &str, words: &[&str]) {
    assert!(words.iter().all(|word| said.contains(word)) && !said.contains("SECRET"), "{said}");
}

#[test]
fn a_slip_in_the_file_stops_a_start() {
    let dir = TempDir::new().unwrap();
    for (text, words) in SLIPS {
        fs::write(dir.path().join("proofd.toml"), text).unwrap();
        names_cause_only(&exits(2, &mut in_folder(&dir, "serve --config=proofd.toml")), words);
    }
}

#[test]
fn a_slip_in_the_file_stops_a_reload() {
    let dir = TempDir::new().unwrap();
    let [file, log] = ["proofd.toml", "log"].map(|name| dir.path().join(name));
    fs::write(&file, "token = 'first'").unwrap();
    let mut command = serve(&PARAMS, &["--config=proofd.toml"]);
    command.current_dir(&dir).env("PROOFD_LOG", "warn");
    let server = Server::of(command.stderr(fs::File::create(&log).unwrap()));
    for (text, words) in SLIPS {
        let before = fs::read_to_string(&log).unwrap().len();
        let said = || fs::read_to_string(&log).unwrap().split_off(before);
        fs::write(&file, text).unwrap();
        server.signal("HUP");
        until(|| said().contains("stay as they were"));
        names_cause_only(&said(), words);
    }
    let first = [("Authorization", "Bearer first")];
    assert_eq!(server.call("GET", "/status", &first, &[]).status(), 200);
}

#[test]
fn a_slip_in_a_flag_or_a_variable_stops_any_command() {
    let dir = TempDir::new().unwrap();
    let flags: [(&str, &[&str]); 9] = [
        ("serve --token a SECRET", &["unexpected argument"]),
        ("serve --token --SECRET", &["unexpected argument"]),
        ("serve --token a --lisen", &["'--lisen'", "'--listen'"]),
        ("serve postgres://u:SECRET@db/p", &["postgres://***@db/p"]),
        ("PROOFD_TOKEN=SECRET serve", &["PROOFD_TOKEN=***"]),
        ("prove --url ftp://u:SECRET@host", &["not an http or https URL"]),
        ("params fetch --sector-size=2KiB --gateway=ftp://u:SECRET@host", &["not an http://"]),
        ("doctor --memory-limit 32", &["--memory-limit", "no unit"]),
        ("timeline --svg=${OUT}/a.svg", &["--svg", "placeholder"]),
    ];
    for (line, words) in flags {
        names_cause_only(&exits(2, &mut in_folder(&dir, line)), words);
    }
    let collector = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    for (line, name, value, cause) in [
        ("serve", "PROOFD_TOKEN", "\"SECRET\"", "quotes"),
        ("serve", "PROOFD_TOKEN", "['a', 'SECRET']", "quotes"),
        ("prove", "PROOFD_TOKEN", "%SECRET%", "placeholder"),
        ("serve", "PROOFD_LISTEN", "127.0.0.1:0 PROOFD_TOKEN=SECRET", "name was left in"),
        ("doctor", "PROOFD_DATA_DIR", "\"data\"", "quotes"),
        ("demo", "PROOFD_MEMORY_LIMIT", "8", "no unit"),
        ("sample", "OTEL_EXPORTER_OTLP_HEADERS", "Authorization: Bearer SECRET", "name=value"),
        ("sample", "OTEL_EXPORTER_OTLP_ENDPOINT", "http://u:SECRET @host", "not a URL"),
        ("sample", "HTTP_PROXY", "socks://u:SECRET@proxy", "socks5h://"),
        ("sample", "http_proxy", "http://u:SECRET @proxy", "not a proxy's URL"),
    ] {
        let mut command = in_folder(&dir, line);
        command.env("OTEL_EXPORTER_OTLP_ENDPOINT", &endpoint).env("NO_PROXY", "").env(name, value);
        names_cause_only(&exits(2, &mut command), &[name, cause]);
    }

    let url = endpoint.replace("//", "//u:SECRET@");
    drop(collector);
    let said = exits(5, &mut in_folder(&dir, &format!("timeline --url {url}")));
    names_cause_only(&said, &["cannot reach proofd at http://***@127.0.0.1"]);
}

#[test]
fn a_tilde_is_the_home_folder() {
    let dir = TempDir::new().unwrap();
    let home = dir.path().join("home");
    fs::create_dir(&home).unwrap();
    let settings = "params_dir = '~/keys'\ndata_dir = '~/proofd'\ngrpc_listen = 'unix:~/grpc'";
    fs::write(home.join("proofd.toml"), settings).unwrap();
    let listed = json_of(&mut in_folder(&dir, "params list --config=~/proofd.toml")).1;
    assert_eq!(listed["dir"], home.join("keys").to_str().unwrap());

    let mut service = in_folder(&dir, "serve --config=~/proofd.toml").spawn().unwrap();
    until(|| home.join("grpc").exists() || service.try_wait().unwrap().is_some());
    service.kill().unwrap();
    service.wait().unwrap();
    assert!(home.join("grpc").exists() && !dir.path().join("~").exists());
    assert!(is_private(&home.join("proofd")));
}
