//! The status page. The server renders it and it reloads itself, so it has no script and no other asset.

use std::{collections::BTreeMap, iter, sync::Arc, time::Duration};

use axum::{
    Extension,
    extract::{Query, State, rejection::QueryRejection},
    http::header,
    response::IntoResponse,
};
use bytesize::ByteSize;
use clap::ValueEnum;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use serde::Deserialize;
use tokio::time::timeout;
use uuid::Uuid;

use super::{job::Job, problem::Problem};
use crate::{
    filecoin::{Kind, Subject},
    pipeline::{Denial, Identity, KeyStatus, ReadyFor, Refusal, Replica, Service, Status},
    queue::{Filter, JobStatus, name},
    timeline::{self, Report, Timeline, Waterfall},
};

const WINDOW_MS: u64 = 60_000;
const LIST_PATIENCE: Duration = Duration::from_secs(3);
/// The miners' last PoSts are sought among this many of each kind, which is a day of a hundred miners.
const RECENT_POSTS: u16 = 5000;
const MOST_MINERS: u16 = 100;

const STYLE: &str = "
body { font: 14px/1.4 system-ui, sans-serif; color: #1c2330; max-width: 1080px; margin: 1rem auto; padding: 0 1rem }
header, .figures { display: flex; flex-wrap: wrap; gap: 0.5rem 2.5rem; align-items: baseline }
h1 { margin: 0 } h1 a { color: inherit; text-decoration: none } h2 { font-size: 1.05rem; margin: 1.4rem 0 0.4rem }
.figures b { display: block; font-size: 1.4rem } nav { margin-left: auto } nav a { margin-left: 1rem }
table { border-collapse: collapse; width: 100% } th { color: #667; font-weight: normal }
th, td { text-align: left; vertical-align: top; padding: 0.25rem 1rem 0.25rem 0; border-bottom: 1px solid #e6e8ec }
.banner { background: #fdf0c8; border-left: 4px solid #c98a00; padding: 0.5rem 0.8rem }
small { display: block; color: #667 } small, td:last-child { overflow-wrap: anywhere } time { white-space: nowrap } pre { white-space: pre-wrap } .good { color: #1d7a40 } .bad { color: #b3261e }
";

/// The URL template of a trace viewer, with `{trace_id}` in it.
#[derive(Clone)]
pub struct TraceUrl(pub Option<Arc<str>>);

#[derive(Deserialize)]
pub struct View {
    /// The job whose waterfall to show, stage by stage.
    job: Option<Uuid>,
    paused: Option<String>,
}

fn figures(status: &Status) -> Markup {
    let bytes =
        |bytes: Option<u64>| bytes.map_or("unknown".into(), |bytes| ByteSize(bytes).to_string());
    html! {
        p.figures {
            span { b { (status.proofs_last_hour) } "proofs in the last hour" }
            span { b { (status.queued) } "jobs waiting" }
            span { b { (status.uploads) } "arriving" }
            span { b { (ByteSize(status.job_used_bytes)) } "held by jobs, of " (ByteSize(status.job_budget_bytes)) }
            span { b { (bytes(status.host_bytes)) } "host memory; at most " (bytes(status.peak_host_bytes)) }
        }
        @if status.sealing_paused { p.bad { "Sealing is paused: PoReps and SnapDeals wait." } }
        @for (key, count) in &status.stranded {
            p.bad { (count) " jobs wait for " (key) ", and no prover can take them." }
        }
        @for fault in &status.faults { p.bad { "A fault: " (fault) } }
        @if status.volatile_posts > 0 { p.bad { (status.volatile_posts) " PoSts are only in memory, and would not outlast a restart." } }
    }
}

/// This process's provers, and then those of a fleet's other replicas.
fn provers(status: &Status, replicas: &[Replica]) -> Markup {
    let own = (status.replica.as_deref(), &status.provers);
    let others = replicas.iter().filter(|replica| !replica.is_this);
    let others = others.map(|replica| (Some(&*replica.name), &replica.provers));
    let rows = iter::once(own).chain(others).flat_map(|(replica, provers)| {
        provers.iter().enumerate().map(move |(index, prover)| (replica, index, prover))
    });
    html! {
        table {
            tr {
                @if status.replica.is_some() { th { "Replica" } }
                th { "Prover" } th { "State" } th { "Memory" } th { "Keys" } th { "Restarts" } th { "Last fault" }
            }
            @for (replica, index, prover) in rows {
                tr {
                    @if let Some(replica) = replica { td { (replica) } }
                    td { (index) ": " (prover.name) }
                    td { (name(prover.state).replace('_', " ")) }
                    td {
                        meter value=(prover.reserved_bytes) max=(prover.capacity_bytes) {}
                        " " (ByteSize(prover.reserved_bytes)) " of " (ByteSize(prover.capacity_bytes))
                        @if let Some(others) = prover.others_bytes { "; other programs hold " (ByteSize(others)) }
                    }
                    td { (prover.resident_keys.join(", ")) }
                    td { (prover.restarts) }
                    td { (prover.canary_fault.as_deref().or(prover.last_fault.as_deref()).unwrap_or_default()) }
                }
            }
        }
    }
}

fn keys(keys: &[KeyStatus]) -> Markup {
    let sizes = |kind: Kind| {
        let usable = keys.iter().filter(|key| key.kind == kind && key.fault.is_none());
        usable.map(|key| &*key.sector_size).collect::<Vec<_>>().join(", ")
    };
    html! {
        h2 { "What it can prove" }
        table {
            @for &kind in Kind::value_variants() {
                tr {
                    th { (kind) }
                    td {
                        @match sizes(kind) {
                            none if none.is_empty() => span.bad { "no usable key" },
                            sizes => (sizes),
                        }
                        @for fault in keys.iter().filter(|key| key.kind == kind).flat_map(|key| &key.fault) {
                            div.bad { (fault) }
                        }
                        @for advice in keys.iter().filter(|key| key.kind == kind).flat_map(|key| &key.advice) {
                            div.banner { (advice) }
                        }
                    }
                }
            }
        }
    }
}

fn refusals(refusals: &[Refusal]) -> Markup {
    html! {
        @if !refusals.is_empty() {
            h2 { "Recent refusals" }
            table {
                tr { th { "At (UTC)" } th { "Kind" } th { "Detail" } }
                @for Refusal { at, kind, code, detail } in refusals {
                    tr {
                        td { time { (at.strftime("%F %T")) } }
                        td { @if let Some(kind) = kind { (kind) } }
                        td { (code) ": " (detail) }
                    }
                }
            }
        }
    }
}

fn denials(denials: &[Denial]) -> Markup {
    html! {
        @if !denials.is_empty() {
            h2 { "Denied calls" }
            table {
                tr { th { "Last at (UTC)" } th { "Calls" } th { "From" } th { "Last call" } th { "Detail" } }
                @for Denial { protocol, reason, caller, count, at, peer, call, detail } in denials {
                    tr {
                        td { time { (at.strftime("%F %T")) } }
                        td { (count) }
                        td { @if let Some(peer) = peer { (peer) } @if let Some(caller) = caller { small { (caller) } } }
                        td { (call) small { (name(protocol)) } }
                        td.bad { (name(reason)) ": " (detail) }
                    }
                }
            }
        }
    }
}

fn subject(subject: &Subject) -> Markup {
    html! {
        @if let Some(number) = subject.sector_number { "sector " (number) }
        @if let Some(index) = subject.partition_index { "partition " (index) }
        @if let Some(name) = &subject.registered_proof { small { (name) } }
        @if let Some(id) = &subject.request_id { small { (id) } }
    }
}

/// A table of jobs. Without a [`TraceUrl`], a trace's link goes to the job's own waterfall.
fn jobs(jobs: &[Job], TraceUrl(url): &TraceUrl) -> Markup {
    html! {
        @if jobs.is_empty() { p { "None." } } @else {
            table {
                tr { th { "Job" } th { "Trace" } th { "Kind" } th { "Miner" } th { "For" } th { "Accepted (UTC)" } th { "Status" } th { "Detail" } }
                @for job in jobs {
                    @let own = format!("?job={}", job.id);
                    @let trace = url.as_ref().map(|url| url.replace("{trace_id}", &job.trace_id));
                    tr {
                        td { a href=(own) { code { (format!("{:.8}", job.id.to_string())) } } }
                        td { a href=(trace.as_ref().unwrap_or(&own)) { code { (format!("{:.8}", job.trace_id)) } } }
                        td { (job.kind) }
                        td { @if let Some(miner) = job.miner_id { (miner) } }
                        td { (subject(&job.subject)) }
                        td { time { (job.accepted_at.strftime("%F %T")) } }
                        td.good[job.proof.is_some()].bad[job.error.is_some()] {
                            (name(job.status))
                            @if let Some(replica) = &job.replica { small { "on " (replica) } }
                        }
                        td {
                            @match (&job.error, job.status) {
                                (Some(problem), _) => { (problem.code) ": " (problem.detail) }
                                (_, JobStatus::Succeeded) => { (format!("{:.1} s", job.timings.total_ms as f64 / 1e3)) }
                                _ if job.waiting_for.is_some() => {
                                    @for fault in job.waiting_for.iter() { span.bad { "It waits: " (fault) } }
                                }
                                (_, JobStatus::Queued) => {
                                    @if let Some(place) = job.queue_position { "place " (place) }
                                    @if let Some(end) = job.estimated_end { ", to end about " (end.strftime("%T")) }
                                }
                                _ => { (job.progress.partitions_done) " of " (job.progress.partitions) " partitions" }
                            }
                        }
                    }
                }
            }
        }
    }
}

/// Each miner's last WindowPoSt and WinningPoSt.
type LastPosts = BTreeMap<u64, [Option<Job>; 2]>;

async fn last_posts(service: &Service, identity: &Identity) -> Option<LastPosts> {
    let mut miners = LastPosts::new();
    for (column, kind) in [Kind::WindowPost, Kind::WinningPost].into_iter().enumerate() {
        let filter = Filter {
            kind: Some(kind),
            last_of_each_miner_among: Some(RECENT_POSTS),
            limit: MOST_MINERS,
            ..Filter::default()
        };
        for job in service.list(identity, filter).await.ok()?.0 {
            let miner = miners.entry(job.miner_id).or_default();
            miner[column] = Some(job.into());
        }
    }
    Some(miners)
}

fn miners(miners: &LastPosts) -> Markup {
    html! {
        @if !miners.is_empty() {
            h2 { "Miners" }
            table {
                tr { th { "Miner" } th { "Last WindowPoSt (UTC)" } th { "Last WinningPoSt (UTC)" } }
                @for (miner, posts) in miners {
                    tr {
                        td { (miner) }
                        @for post in posts {
                            td {
                                @if let Some(job) = post {
                                    a href={ "?job=" (job.id) } { time { (job.accepted_at.strftime("%F %T")) } }
                                    " " span.good[job.proof.is_some()].bad[job.error.is_some()] { (name(job.status)) }
                                } @else { "none" }
                            }
                        }
                    }
                }
            }
        }
    }
}

fn waterfall(job: Option<Uuid>) -> Markup {
    let mut timeline = Timeline::new(timeline::recent_events());
    match job {
        Some(job) => timeline.keep_job(&job.to_string()),
        None => timeline.keep_last(WINDOW_MS),
    }
    html! {
        h2 { @if let Some(job) = job { "Job " (job) } @else { "The last minute of work" } " (UTC)" }
        @if timeline.is_empty() { p { "Nothing recent." } } @else {
            (Waterfall::from(&timeline).with_clock(timeline::epoch()).svg())
            @if job.is_none() { pre { (Report::from(&timeline)) } }
        }
    }
}

pub async fn show(
    State(service): State<Arc<Service>>,
    Extension(identity): Extension<Arc<Identity>>,
    Extension(url): Extension<TraceUrl>,
    view: Result<Query<View>, QueryRejection>,
) -> Result<impl IntoResponse, Problem> {
    let Query(View { job, paused }) =
        view.map_err(|error| Problem::malformed(error.body_text()))?;
    let mut lists = Vec::new();
    for (title, status) in [
        ("Running", Some(JobStatus::Running)),
        ("Waiting", Some(JobStatus::Queued)),
        ("Recent failures", Some(JobStatus::Failed)),
        ("Latest jobs", None),
    ] {
        // The page is needed most when the store is not well, and then says so in place of its lists.
        let list = service.list(&identity, Filter { status, limit: 10, ..Filter::default() });
        let Ok(Ok((found, _))) = timeout(LIST_PATIENCE, list).await else { break };
        lists.push((title, Job::with_forecasts(&service, found).await));
    }
    let (mut posts, mut replicas) = Default::default();
    if !lists.is_empty() {
        let both = async { tokio::join!(last_posts(&service, &identity), service.replicas()) };
        if let Ok((found, reported)) = timeout(LIST_PATIENCE, both).await {
            (posts, replicas) = (found.unwrap_or_default(), reported.unwrap_or_default());
        }
    }
    // The timeline has every miner's jobs.
    let is_limited = identity.is_limited();
    let draw = move || (!is_limited).then(|| waterfall(job));
    let drawn = tokio::task::spawn_blocking(draw).await.expect("drawing does not panic");
    let (status, live) = (service.status_for(&identity), paused.is_none() && job.is_none());
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            meta name="viewport" content="width=device-width";
            @if live { meta http-equiv="refresh" content="2"; }
            title { "proofd" }
            link rel="icon" href="data:,";
            style { (PreEscaped(STYLE)) }
            header {
                h1 { a href="?" { "proofd" } }
                span { "version " (status.version) }
                @match Problem::of_unready(&service, ReadyFor::Everything) {
                    Some(problem) => span.bad { (problem.detail) },
                    None => span.good { "ready" },
                }
                nav { @if live { a href="?paused" { "Pause" } } @else { a href="?" { "Live" } } a href="docs/" { "API" } }
            }
            @if status.dev_params {
                p.banner role="alert" { "This service runs with --dev-params. The network accepts no proof made with a development key." }
            }
            (figures(&status))
            (provers(&status, &replicas))
            (miners(&posts))
            (denials(&status.denials))
            @if let Some(drawn) = drawn { (drawn) }
            (refusals(&status.refusals))
            @for (title, list) in &lists { h2 { (title) } (jobs(list, &url)) }
            @if lists.is_empty() { p.bad { "The store gives no list of jobs." } }
            (keys(&status.keys))
        }
    };
    Ok((
        [(
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
        )],
        page,
    ))
}
