//! The stages that a worker has timed, in the log, the timeline and the trace.

use opentelemetry::{
    KeyValue, global,
    trace::{Span as _, Tracer},
};
use tracing::{Span, debug};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use uuid::Uuid;

use crate::{
    groth16::{Lap, Stage},
    timeline,
};

/// Records a stage that a worker has timed, as a child of the current span. It calls OpenTelemetry
/// directly, since `tracing` cannot set a span's start and end times.
pub fn record(job: Uuid, worker: usize, &Lap { stage, start, time }: &Lap) {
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
