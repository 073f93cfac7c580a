//! A job's span, which is the root of its stages' spans.

use opentelemetry::{
    Context, KeyValue, global,
    trace::{
        Span as _, SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState, Tracer,
    },
};
use tracing::{Span, debug, field, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use uuid::Uuid;

use crate::{
    groth16::{Lap, Stage},
    store::Job,
    timeline,
};

/// It continues the trace in `parent`, if there is one.
pub fn job_span(parent: Context, id: Uuid) -> Span {
    let span = info_span!(parent: None, "job", %id, trace_id = field::Empty, otel.status_code = field::Empty);
    // This fails only for a span that is filtered out or has started.
    let _ = span.set_parent(parent);
    span.record("trace_id", ids(&span).0);
    span
}

/// The trace's id and the span's, in hex.
pub fn ids(span: &Span) -> (String, String) {
    let context = span.context().span().span_context().clone();
    (context.trace_id().to_string(), context.span_id().to_string())
}

/// For a job that another process accepted: a child of the span that it had there.
pub fn resumed_span(job: &Job) -> Span {
    let trace = TraceId::from_hex(&job.trace_id).unwrap_or(TraceId::INVALID);
    let span = SpanId::from_hex(&job.span_id).unwrap_or(SpanId::INVALID);
    let earlier = SpanContext::new(trace, span, TraceFlags::SAMPLED, true, TraceState::NONE);
    job_span(Context::new().with_remote_span_context(earlier), job.id)
}

/// Makes a worker's lap a child of the current span. `tracing` cannot give a span times of our own.
pub fn record_lap(job: Uuid, worker: usize, &Lap { stage, start, time }: &Lap) {
    let (name, query) = match stage {
        Stage::Upload => ("upload", None),
        Stage::Evaluate => ("evaluate", None),
        Stage::Ntt => ("ntt", None),
        Stage::Msm(query) => ("msm", Some(query.to_string())),
    };
    debug!(query, ms = time.as_secs_f64() * 1e3, "{name}");
    let extra = query
        .iter()
        .fold(format!("worker={worker}"), |extra, query| format!("{extra},query={query}"));
    timeline::record_past(job, name, &extra, start..start + time);
    let tracer = global::tracer("proofd");
    let span = tracer.span_builder(name).with_start_time(start);
    let span = span.with_attributes(query.map(|query| KeyValue::new("query", query)));
    span.start_with_context(&tracer, &Span::current().context()).end_with_timestamp(start + time);
}
