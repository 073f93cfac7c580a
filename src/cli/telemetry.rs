//! Logs and spans.

use std::{
    env,
    io::{self, IsTerminal},
    time::Duration,
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use opentelemetry::trace::TracerProvider;
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::{Resource, trace::SdkTracerProvider};
use tracing::Level;
use tracing_subscriber::{
    EnvFilter,
    filter::Targets,
    fmt::{self, format::FmtSpan},
    prelude::*,
};

use crate::{log, timeline::Recorder};

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

/// Sends the last spans when it is dropped.
pub struct Telemetry(SdkTracerProvider);

impl Drop for Telemetry {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(Duration::from_secs(2));
    }
}

/// Spans are exported from a thread of their own, which drops what a slow collector leaves it.
fn provider() -> Result<SdkTracerProvider> {
    let setting = |name: &str| env::var(name).unwrap_or_default().to_ascii_lowercase();
    let endpoint =
        setting("OTEL_EXPORTER_OTLP_ENDPOINT") + &setting("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT");
    if endpoint.is_empty()
        || setting("OTEL_SDK_DISABLED") == "true"
        || setting("OTEL_TRACES_EXPORTER") == "none"
    {
        return Ok(SdkTracerProvider::default());
    }
    let mut resource = Resource::builder();
    if setting("OTEL_SERVICE_NAME").is_empty()
        && !setting("OTEL_RESOURCE_ATTRIBUTES").contains("service.name=")
    {
        resource = resource.with_service_name("proofd");
    }
    let exporter = SpanExporter::builder().with_http().build().context("cannot export spans")?;
    Ok(SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build())
}

pub fn start(format: LogFormat) -> Result<Telemetry> {
    let directives = match env::var("PROOFD_LOG").as_deref() {
        Ok(level @ ("info" | "debug" | "trace")) => format!("warn,proofd={level}"),
        Ok(directives) => directives.into(),
        Err(_) => "warn,proofd=info".into(),
    };
    let filter = EnvFilter::try_new(directives).context("PROOFD_LOG is not a filter")?;
    let stage_times = filter.max_level_hint().is_some_and(|level| level >= Level::DEBUG);
    let log = fmt::layer()
        .with_writer(log::writer)
        .with_target(false)
        // Reporting that the log cannot be written, as on a full disk, would panic.
        .log_internal_errors(false)
        .with_span_events(if stage_times { FmtSpan::CLOSE } else { FmtSpan::NONE });
    let log = match format {
        LogFormat::Text => log.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => log.with_ansi(false).json().flatten_event(true).boxed(),
    };
    let provider = provider()?;
    let spans = tracing_opentelemetry::layer().with_tracer(provider.tracer("proofd"));
    opentelemetry::global::set_tracer_provider(provider.clone());
    let own = Targets::new().with_target("proofd", Level::DEBUG);
    tracing_subscriber::registry()
        .with(log.with_filter(filter))
        .with(spans.and_then(Recorder).with_filter(own))
        .try_init()?;
    Ok(Telemetry(provider))
}
