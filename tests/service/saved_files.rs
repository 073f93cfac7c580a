//! Requests and settings as people save them give the clean one's result, or an error with the cause.

use std::{fs, io::Write};

use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Server, decode, exits, json_of, proofd, sample, stdout};

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn requests() {
    let (server, clean) = (Server::start(&[]), sample("--kind window_post"));
    let (text, base64) = (clean.to_string(), clean["vanilla_proofs"][0].as_str().unwrap());
    let wrapped =
        |newline: &str| text.replace(base64, &[&base64[..76], &base64[76..]].join(newline));
    let file = server.data.path().join("request.json");
    let prove = |bytes: &[u8]| {
        let mut command = proofd();
        fs::write(&file, bytes).unwrap();
        command.args(["prove", "--url", &server.url]).stdin(fs::File::open(&file).unwrap());
        command
    };

    let pretty: Value = serde_json::from_str(&wrapped("\\r\\n")).unwrap();
    let saved = format!("\u{feff}{pretty:#}\n").replace('\n', "\r\n");
    let as_curl = [("content-type", "application/x-www-form-urlencoded")];
    assert_eq!(server.ended(&server.post_with(&as_curl, &saved))["status"], "succeeded");
    let (code, job) = json_of(&mut prove(saved.as_bytes()));
    assert_eq!((code, decode(&job["proof"]).len(), &job["miner_id"]), (0, 192, &1000.into()));

    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(text.as_bytes()).unwrap();
    let cases = [
        (utf16(&saved, u16::to_le_bytes), "is UTF-16: save it as UTF-8"),
        (utf16(&text, u16::to_be_bytes), "is UTF-16: save it as UTF-8"),
        (wrapped("\n").into(), "base64 -w0"),
        (gzip.finish().unwrap(), "is compressed"),
        ("request.json".into(), "it starts with \"request.json\""),
    ];
    for (bytes, cause) in cases {
        let answer = server.post_with(&[], &bytes);
        assert!(
            answer.status == 400 && answer.body["detail"].as_str().unwrap().contains(cause),
            "{cause}"
        );
        let said = exits(3, &mut prove(&bytes));
        assert!(said.starts_with("error: standard input ") && said.contains(cause), "{said}");
    }
}

#[test]
fn settings() {
    let dir = TempDir::new().unwrap();
    let list = |bytes: &[u8]| {
        let mut command = proofd();
        fs::write(dir.path().join("proofd.toml"), bytes).unwrap();
        command.args(["params", "verify", "--config=proofd.toml"]).current_dir(&dir);
        command
    };
    let saved = "\u{feff}# Keys\r\nparams-dir = 'clés'\r\ndevices = [\r\n  0,\r\n]\r\n";
    assert_eq!(json_of(&mut list(saved.as_bytes())).1["dir"], "clés");
    let cases: [(&[u8], &str); 8] = [
        (&utf16(saved, u16::to_le_bytes), "proofd.toml: it is UTF-16"),
        (b"params_dir = 'cl\xe9s'", "it is not UTF-8"),
        (b"param_dir = 'a'", "\"param_dir\" is not a setting; did you mean \"params_dir\"?"),
        (b"PROOFD_MAX_QUEUED = 1", "did you mean \"max_queued\"?"),
        (b"[serve]\nlisten = 'a'", "[serve] is a section"),
        (b"params_dir = 'a'\nparams-dir = 'b'", "is set twice"),
        (b"memory_limit = 8GiB", "line 1"),
        (b"dev_params = 'perhaps'", "the value is from proofd.toml"),
    ];
    for (bytes, cause) in cases {
        let said = exits(2, &mut list(bytes));
        assert!(said.contains(cause), "{said}");
    }
    assert!(
        exits(2, list(b"").env("PROOFD_DEV_PARAMS", "perhaps")).contains("from PROOFD_DEV_PARAMS")
    );

    let mut mistyped = proofd();
    mistyped.args(["completions", "bash"]).envs([("PROOFD_LISEN", "a"), ("PROOFD_PORT", "b")]);
    let said = exits(0, &mut mistyped);
    assert!(said.contains("did you mean PROOFD_LISTEN?") && !said.contains("PORT"), "{said}");
    assert!(!stdout(&mut mistyped).contains("LISEN"));
}
