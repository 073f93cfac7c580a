//! The status page and the API's docs.

use std::process::Command;

use jiff::Timestamp;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, afresh, decode, encode, sample, serve, stdout};

/// The page as a browser has it once its scripts have run, with no other host in reach.
fn rendered(url: &str) -> String {
    let profile = TempDir::new().unwrap();
    let flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server --dump-dom";
    let mut browser = Command::new("chromium");
    browser.args(flags.split(' ')).arg(format!("--user-data-dir={}", profile.path().display()));
    browser.args([
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--virtual-time-budget=1500",
    ]);
    stdout(browser.arg(url))
}

#[test]
#[ignore = "needs chromium"]
fn a_browser_shows_the_status_and_the_docs() {
    let flags = ["--dev-params", "--trace-url=http://127.0.0.1:1/trace/{trace_id}?\"><b>"];
    let server = Server::of(afresh(&mut serve(&PARAMS, &flags)));
    let mut request = sample("--kind window_post");
    let good = server.ended(&server.post(&request));
    let mut damaged = decode(&request["vanilla_proofs"][0]);
    damaged[200] ^= 1;
    request["vanilla_proofs"][0] = encode(damaged);
    let bad = server.ended(&server.post(&request));

    let page = rendered(&server.url);
    let link =
        format!("href=\"http://127.0.0.1:1/trace/{}?&quot;", bad["trace_id"].as_str().unwrap());
    let parts = [
        "jobs waiting",
        "<td>2KiB WindowPoSt</td>",
        "<title>ntt worker=0",
        "GPU 0: busy",
        "bad_sectors: ",
        &link,
    ];
    assert!(parts.iter().all(|part| page.contains(part)), "{page}");
    assert!(page.contains("http-equiv=\"refresh\"") && !page.contains("src="));
    let own = rendered(&format!("{}/?job={}", server.url, good["id"].as_str().unwrap()));
    assert!(own.contains(">key_load</text>") && !own.contains("refresh"));

    let docs = rendered(&format!("{}/docs", server.url));
    assert!(docs.contains("Submit a job") && !docs.contains("validator.swagger.io"), "{docs}");
}

#[test]
fn the_page_has_the_version_the_rate_the_clock_and_a_banner_for_development_keys() {
    const BANNER: &str = "runs with --dev-params";
    let (server, before) = (Server::start(&[]), Timestamp::now());
    assert!(server.text("/").contains("<b>0</b>proofs in the last hour"));
    server.prove(sample("--kind window_post"));
    let (page, after) = (server.text("/"), Timestamp::now());
    let version = concat!("version ", env!("CARGO_PKG_VERSION"));
    let parts = [BANNER, version, "<b>1</b>proofs in the last hour"];
    assert!(parts.iter().all(|part| page.contains(part)), "{page}");

    // The axis is labelled with times of day from within the job.
    let labels = page.split("fill=\"#667\">").skip(1).map(|rest| rest.split_once('<').unwrap().0);
    let labels: Vec<&str> = labels.collect();
    let is_within = |label: &&str| {
        let on = |day: Timestamp| format!("{}T{label}Z", day.strftime("%F")).parse().unwrap();
        [on(before), on(after)].iter().any(|time: &Timestamp| (before..=after).contains(time))
    };
    assert!(labels.len() == 7 && labels.iter().all(is_within), "{labels:?}");

    let keys = TempDir::new().unwrap();
    assert!(!Server::with_keys(keys.path(), &[]).text("/").contains(BANNER));
}

#[test]
fn the_page_takes_a_token_as_a_password_and_no_other_route_does() {
    let server = Server::start(&["--token=secret"]);
    let get = |path: &str, login: &str| {
        let credentials = format!("Basic {}", encode(login).as_str().unwrap());
        server.call("GET", path, &[("Authorization", &credentials)], &[])
    };
    assert_eq!(get("/", "secret:wrong").headers()["www-authenticate"], "Basic realm=\"proofd\"");
    assert!(
        get("/", "anyone:secret").body_mut().read_to_string().unwrap().contains("jobs waiting")
    );
    assert_eq!(get("/proofs", "anyone:secret").status(), 401);
    assert!(server.text("/docs/").contains("swagger-ui"));
}
