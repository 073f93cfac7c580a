//! Spans over OTLP, metrics and JSON logs.

use std::{
    collections::BTreeSet,
    fs,
    net::TcpListener,
    process::Command,
    sync::mpsc::{self, Receiver},
    thread,
};

use axum::{Router, body::Bytes, routing::post};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest, trace::v1::Span,
};
use prost::Message;
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::support::{PARAMS, Server, afresh, sample, serve, until};

const TRACE: &str = "0af7651916cd43dd8448eb211c80319c";
const CALLER: &str = "b7ad6b7169203331";

fn exporting_command(collector: &TcpListener) -> Command {
    let endpoint = format!("http://{}", collector.local_addr().unwrap());
    let mut command = serve(&PARAMS, &["--dev-params"]);
    afresh(&mut command).env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint).env("NO_PROXY", "*");
    command
}

pub fn collect(listener: TcpListener) -> Receiver<Span> {
    let (sender, spans) = mpsc::channel();
    let receive = move |body: Bytes| async move {
        let resources = ExportTraceServiceRequest::decode(body).unwrap().resource_spans;
        let scopes = resources.into_iter().flat_map(|resource| resource.scope_spans);
        scopes.flat_map(|scope| scope.spans).for_each(|span| sender.send(span).unwrap());
    };
    listener.set_nonblocking(true).unwrap();
    thread::spawn(|| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let listener = tokio::net::TcpListener::from_std(listener).unwrap();
            axum::serve(listener, Router::new().route("/v1/traces", post(receive))).await
        })
    });
    spans
}

#[test]
fn a_jobs_spans_form_one_tree_under_the_callers() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let (mut server, spans) = (Server::of(&mut exporting_command(&listener)), collect(listener));
    let parent = format!("00-{TRACE}-{CALLER}-01");
    let mut request = sample("--kind window_post");
    request["request_id"] = "mine".into();
    let accepted = server.post_with(&[("traceparent", &parent)], request.to_string());
    assert_eq!(server.ended(&accepted)["trace_id"], TRACE);
    server.signal("TERM");
    server.process.wait().unwrap();

    let spans: Vec<Span> = spans.try_iter().collect();
    assert!(spans.iter().all(|span| hex::encode(&span.trace_id) == TRACE));
    let edges = spans.iter().map(|span| {
        let parent = spans.iter().find(|parent| parent.span_id == span.parent_span_id);
        let parent = parent.map_or(hex::encode(&span.parent_span_id), |parent| parent.name.clone());
        format!("{parent} > {}", span.name)
    });
    let tree = [
        (CALLER, "job"),
        ("job", "receive check store queue admission parse turn witness gpu_wait key_load"),
        ("job", "sums partition assemble verify"),
        ("sums", "upload msm"),
        ("partition", "upload evaluate ntt msm"),
    ];
    let expected = tree
        .iter()
        .flat_map(|(parent, names)| names.split(' ').map(move |name| format!("{parent} > {name}")));
    assert_eq!(edges.collect::<BTreeSet<_>>(), expected.collect());

    let job = spans.iter().find(|span| span.name == "job").unwrap();
    for (key, text) in [
        ("request_id", "mine"),
        ("registered_proof", "StackedDrgWindow2KiBV1_2"),
        ("miner_id", "1000"),
    ] {
        let attribute = job.attributes.iter().find(|attribute| attribute.key == key);
        assert!(format!("{attribute:?}").contains(text), "{key}: {attribute:?}");
    }

    // The worker's stages follow one another within their task. Two clocks may differ a little.
    let task = spans.iter().find(|span| span.name == "partition").unwrap();
    let stages = spans.iter().filter(|span| span.parent_span_id == task.span_id);
    let end = stages.fold(task.start_time_unix_nano, |before, stage| {
        assert!(
            before <= stage.start_time_unix_nano
                && stage.start_time_unix_nano < stage.end_time_unix_nano
        );
        stage.end_time_unix_nano
    });
    assert!(end < task.end_time_unix_nano + 1_000_000);
}

#[test]
fn a_collector_that_never_answers_holds_up_neither_jobs_nor_the_stop() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut command = exporting_command(&silent);
    // An export that held anything up would outlast the deadline of `until`.
    command.envs([("OTEL_EXPORTER_OTLP_TIMEOUT", "3600000"), ("OTEL_BSP_SCHEDULE_DELAY", "10")]);
    let mut server = Server::of(&mut command);
    assert_eq!(server.post("{}").status, 400);
    let _unanswered = silent.accept().unwrap();
    let job = server.post(sample("--kind window_post"));
    until(|| server.get(job.location()).body["status"] == "succeeded");
    server.signal("TERM");
    until(|| server.process.try_wait().unwrap().is_some());
    assert!(server.process.wait().unwrap().success());
}

#[test]
fn metrics_count_jobs_and_json_logs_name_their_traces() {
    let log = NamedTempFile::new().unwrap();
    let mut command = serve(&PARAMS, &["--dev-params", "--log-format=json"]);
    let server = Server::of(command.env("PROOFD_LOG", "info").stderr(log.reopen().unwrap()));
    let job = server.ended(&server.post(sample("--kind window_post")));

    let metrics = server.text("/metrics");
    let lines = [
        r#"proofd_jobs_ended_total{kind="window_post",status="succeeded"} 1"#,
        r#"proofd_stage_seconds_count{kind="window_post",stage="prove"} 1"#,
        "proofd_jobs_queued 0",
        "# EOF",
    ];
    assert!(lines.iter().all(|line| metrics.lines().any(|found| found == *line)), "{metrics}");

    // A job's end is logged just after it is shown.
    until(|| fs::read_to_string(&log).unwrap().contains("succeeded"));
    let lines: Vec<Value> =
        fs::read_to_string(log).unwrap().lines().map(|line| line.parse().unwrap()).collect();
    let end = lines.iter().find(|line| line["message"] == "succeeded").unwrap();
    assert_eq!((&end["span"]["id"], &end["span"]["trace_id"]), (&job["id"], &job["trace_id"]));
}
