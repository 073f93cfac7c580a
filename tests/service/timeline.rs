//! `TIMELINE` lines and `proofd timeline`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::{PARAMS, Server, afresh, complaint, proofd, sample, serve, stdout, until};

#[test]
fn a_services_lines_are_drawn_from_its_log_or_its_url() {
    let dir = TempDir::new().unwrap();
    let (log, svg) = (dir.path().join("log"), dir.path().join("waterfall.svg"));
    let mut command = serve(&PARAMS, &["--dev-params", "--devices=0", "--timeline"]);
    let server = Server::of(afresh(&mut command).stderr(fs::File::create(&log).unwrap()));
    let jobs = [(); 2].map(|()| server.ended(&server.post(sample("--kind window_post"))));
    let ids = jobs.each_ref().map(|job| job["id"].as_str().unwrap());

    let report = stdout(proofd().args(["timeline", "--json", "--url", &server.url]));
    until(|| stdout(proofd().args(["timeline", "--json"]).arg(&log)) == report);
    let text = fs::read_to_string(&log).unwrap();
    for event in
        ["SYNTH_START", "SYNTH_END", "GPU_QUEUE", "GPU_PICKUP", "GPU_START", "GPU_END", "NTT_END"]
    {
        let is_it = |line: &str| matches!(line.split(',').collect::<Vec<_>>()[..], ["TIMELINE", ms, found, job, _, ..] if ms.parse::<u64>().is_ok() && (found, job) == (event, ids[1]));
        assert!(text.lines().any(is_it), "{event}");
    }
    let gpu = &report.parse::<Value>().unwrap()["gpus"][0];
    let has_gap = |id: &str| gpu["gaps"].as_array().unwrap().iter().any(|gap| gap["job"] == id);
    assert!(
        has_gap(ids[0]) && has_gap(ids[1]) && gpu["busy_share"].as_f64().unwrap() < 1.0,
        "{gpu}"
    );

    let drawn = stdout(proofd().arg("timeline").arg(&log).arg("--svg").arg(&svg));
    assert!(
        ["GPU 0: busy", &ids[0][..8], &ids[1][..8]].iter().all(|text| drawn.contains(text)),
        "{drawn}"
    );
    assert!(fs::read_to_string(svg).unwrap().contains("<title>msm worker=0,query=H: "));
    let one = stdout(proofd().arg("timeline").arg(&log).args(["--job", &ids[0][..6]]));
    assert!(one.contains("\nkey_load") && one.contains("\nverify"), "{one}");
    assert!(
        complaint(proofd().arg("timeline").arg(&log).arg("--job=x")).contains("no lines of job x")
    );
}

#[test]
fn gaps_are_named_in_a_log_as_cuzk_writes_it_and_a_collector_saves_it() {
    let lines = [
        "TIMELINE,90000,GPU_START,before-a-restart,worker=0",
        "TIMELINE,0,EPOCH,,",
        "TIMELINE,0,SYNTH_START,a,partition=0",
        "TIMELINE,0,SYNTH_START,a,partition=1",
        "TIMELINE,100,SYNTH_END,a,partition=1,synth_ms=100",
        "TIMELINE,100,GPU_START,a,worker=0,partition=1",
        "an ordinary line, and then a cut one: TIMELINE,1",
        "TIMELINE,300,GPU_END,a,worker=0,partition=1,gpu_ms=200",
        "TIMELINE,400,SYNTH_END,a,partition=0,synth_ms=400",
        "TIMELINE,400,GPU_START,a,worker=0,partition=0",
        "TIMELINE,600,GPU_END,a,worker=0,partition=0,gpu_ms=200",
        "TIMELINE,850,SYNTH_START,<b>,kind=x",
        "TIMELINE,900,SYNTH_END,<b>,synth_ms=50",
        "TIMELINE,900,GPU_START,<b>,worker=0",
        "TIMELINE,1100,GPU_END,<b>,worker=0,gpu_ms=200",
    ];
    let dir = TempDir::new().unwrap();
    let (log, svg) = (dir.path().join("log"), dir.path().join("waterfall.svg"));
    let saved = lines.map(|line| format!("Jan 01 host cuzk[7]: {line}\r\n")).concat();
    fs::write(&log, [b"\xef\xbb\xbf\xff\n", saved.as_bytes()].concat()).unwrap();
    let report = stdout(proofd().args(["timeline", "--json", "--svg"]).args([&svg, &log]));
    let gaps = json!([
        {"start_ms": 600, "ms": 300, "waited_for": "request", "job": "<b>"},
        {"start_ms": 0, "ms": 100, "waited_for": "witness", "job": "a"},
        {"start_ms": 300, "ms": 100, "waited_for": "witness", "job": "a"},
    ]);
    let expected = json!({"ms": 1100, "gpus": [{"worker": "0", "busy_ms": 600, "busy_share": 600.0 / 1100.0, "gaps": gaps}]});
    assert_eq!(report.parse::<Value>().unwrap(), expected);
    assert!(fs::read_to_string(svg).unwrap().contains("&lt;b&gt;"));

    fs::write(&log, "nothing here\n").unwrap();
    assert!(complaint(proofd().arg("timeline").arg(&log)).contains("serve --timeline"));
}
