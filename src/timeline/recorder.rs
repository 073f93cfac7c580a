//! Turns the spans under each `job` span into events. As with the log, a process has one history of them.

use std::{
    collections::VecDeque,
    fmt,
    ops::Range,
    sync::LazyLock,
    time::{Instant, SystemTime},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use tracing::{
    Subscriber,
    field::Field,
    span::{Attributes, Id},
};
use tracing_subscriber::{Layer, layer::Context, registry::LookupSpan};
use uuid::Uuid;

use super::event::{Edge, Event};
use crate::log;

/// How many events are kept: those of about eighty 32 GiB PoReps.
const KEPT_EVENTS: usize = 1 << 14;

#[derive(Default)]
struct History {
    recent: VecDeque<Event>,
    echoed: bool,
}

static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
static HISTORY: LazyLock<Mutex<History>> = LazyLock::new(Mutex::default);

fn now() -> u64 {
    EPOCH.elapsed().as_millis() as u64
}

/// The wall-clock time from which events count their milliseconds.
pub fn epoch() -> Timestamp {
    Timestamp::now() - EPOCH.elapsed()
}

fn mark(edge: Edge) -> Event {
    Event { ms: now(), stage: String::new(), edge, job: String::new(), extra: String::new() }
}

fn record(event: Event) {
    let history = &mut *HISTORY.lock();
    if history.echoed {
        let _ = log::writer().write_all(format!("{event}\n").as_bytes());
    }
    if history.recent.len() == KEPT_EVENTS {
        history.recent.pop_front();
    }
    history.recent.push_back(event);
}

/// Also prints each event on standard error, from now on.
pub fn echo() {
    HISTORY.lock().echoed = true;
    record(mark(Edge::Epoch));
}

/// The latest events, and then one that tells the time.
pub fn recent_events() -> Vec<Event> {
    HISTORY.lock().recent.iter().cloned().chain([mark(Edge::Now)]).collect()
}

/// Records a stage that another process has timed.
pub fn record_past(job: Uuid, stage: &str, extra: &str, time: Range<SystemTime>) {
    for (edge, at) in [(Edge::Start, time.start), (Edge::End, time.end)] {
        let ms =
            EPOCH.elapsed().saturating_sub(at.elapsed().unwrap_or_default()).as_millis() as u64;
        record(Event { ms, stage: stage.into(), edge, job: job.to_string(), extra: extra.into() });
    }
}

pub struct Recorder;

struct JobId(String);

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Recorder {
    fn on_new_span(&self, attributes: &Attributes, id: &Id, context: Context<S>) {
        let Some(span) = context.span(id) else { return };
        let mut fields = Vec::new();
        attributes.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            fields.push(format!("{field}={value:?}"))
        });
        if span.name() == "job" {
            let id = fields.iter().find_map(|field| field.strip_prefix("id="));
            return span.extensions_mut().insert(JobId(id.unwrap_or_default().into()));
        }
        let job = span.scope().find_map(|outer| Some(outer.extensions().get::<JobId>()?.0.clone()));
        let Some(job) = job else { return };
        let stage = if matches!(span.name(), "sums" | "partition") { "gpu" } else { span.name() };
        let event = Event {
            ms: now(),
            stage: stage.into(),
            edge: Edge::Start,
            job,
            extra: fields.join(","),
        };
        record(event.clone());
        span.extensions_mut().insert(event);
    }

    fn on_close(&self, id: Id, context: Context<S>) {
        if let Some(start) =
            context.span(&id).and_then(|span| span.extensions_mut().remove::<Event>())
        {
            record(Event { ms: now(), edge: Edge::End, ..start });
        }
    }
}
