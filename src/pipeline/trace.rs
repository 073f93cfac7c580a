//! A job's span, which is the root of its stages' spans.

use opentelemetry::{
    Context,
    trace::{SpanContext, SpanId, TraceContextExt, TraceFlags, TraceId, TraceState},
};
use tracing::{Span, field::Empty, info_span, record_all};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use uuid::Uuid;

use crate::{filecoin::Subject, queue::Job};

/// A new job's span, which continues the trace in `parent`, if there is one.
pub fn job_span(parent: Context, id: Uuid, caller: Option<&str>) -> Span {
    let span = info_span!(
        parent: None,
        "job",
        %id,
        trace_id = Empty,
        caller,
        miner_id = Empty,
        registered_proof = Empty,
        sector_number = Empty,
        partition_index = Empty,
        request_id = Empty,
        otel.status_code = Empty,
    );
    // This fails only for a span that is filtered out or has started.
    let _ = span.set_parent(parent);
    span.record("trace_id", context_of(&span).trace_id().to_string());
    span
}

/// Records what a job is for in its span, and so in its log lines.
pub fn describe(span: &Span, job: &Job) {
    let Subject { registered_proof, sector_number, partition_index, request_id } = &job.subject;
    record_all!(
        span,
        miner_id = job.miner(),
        registered_proof = registered_proof.as_deref(),
        sector_number = sector_number,
        partition_index = partition_index,
        request_id = request_id.as_deref(),
    );
}

pub fn context_of(span: &Span) -> SpanContext {
    span.context().span().span_context().clone()
}

/// The span of a job that is claimed after its submission's span has gone, as when another process
/// accepted it: a child of that earlier span.
pub fn resumed_span(job: &Job) -> Span {
    let trace = TraceId::from_hex(&job.trace_id).unwrap_or(TraceId::INVALID);
    let span = SpanId::from_hex(&job.span_id).unwrap_or(SpanId::INVALID);
    let flags = TraceFlags::default().with_sampled(!job.unsampled);
    let earlier = SpanContext::new(trace, span, flags, true, TraceState::NONE);
    let span =
        job_span(Context::new().with_remote_span_context(earlier), job.id, job.caller.as_deref());
    describe(&span, job);
    span
}

#[cfg(test)]
mod tests {
    use opentelemetry::trace::TracerProvider;
    use opentelemetry_sdk::trace::SdkTracerProvider;
    use tracing_subscriber::prelude::*;

    use super::*;
    use crate::filecoin::{Kind, Priority};

    #[test]
    fn a_resumed_job_is_traced_only_if_its_start_was() {
        let tracer = SdkTracerProvider::default().tracer("test");
        let spans = tracing_opentelemetry::layer().with_tracer(tracer);
        let _subscriber = tracing_subscriber::registry().with(spans).set_default();
        for unsampled in [false, true] {
            let (trace_id, span_id) = ("a".repeat(32), "b".repeat(16));
            let job =
                Job { trace_id, span_id, unsampled, ..Job::blank(Kind::Snap, Priority::Low, 1) };
            let context = context_of(&resumed_span(&job));
            assert_eq!(context.trace_id().to_string(), job.trace_id);
            assert_eq!(context.is_sampled(), !unsampled);
        }
    }
}
