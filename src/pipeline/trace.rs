//! A job's span, which is the root of its stages' spans.

use opentelemetry::{
    Context,
    trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState},
};
use tracing::{Span, field, info_span};
use tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::store::Job;

/// It continues the trace in `parent`, if there is one.
pub fn job_span(parent: Context) -> Span {
    let span = info_span!(parent: None, "job", id = field::Empty, trace_id = field::Empty, otel.status_code = field::Empty);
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

/// For a job that an earlier process accepted: a child of the span that it had there.
pub fn resumed_span(job: &Job) -> Span {
    let trace = TraceId::from_hex(&job.trace_id).unwrap_or(TraceId::INVALID);
    let span = SpanId::from_hex(&job.span_id).unwrap_or(SpanId::INVALID);
    let earlier = SpanContext::new(trace, span, TraceFlags::SAMPLED, true, TraceState::NONE);
    let span = job_span(Context::new().with_remote_span_context(earlier));
    span.record("id", job.id.to_string());
    span
}
