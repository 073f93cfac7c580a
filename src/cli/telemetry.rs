//! Logs and spans.

use std::io::{self, IsTerminal};

use anyhow::{Context, Result};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::{
    EnvFilter,
    filter::Targets,
    fmt::{self, format::FmtSpan},
    prelude::*,
};

pub fn start() -> Result<()> {
    let directives = match std::env::var("PROOFD_LOG").as_deref() {
        Ok(level @ ("info" | "debug" | "trace")) => format!("warn,proofd={level}"),
        Ok(directives) => directives.into(),
        Err(_) => "warn,proofd=info".into(),
    };
    let filter = EnvFilter::try_new(directives).context("PROOFD_LOG is not a filter")?;
    let stage_times = filter.max_level_hint().is_some_and(|level| level >= Level::DEBUG);
    let log = fmt::layer()
        .with_writer(io::stderr)
        .with_ansi(io::stderr().is_terminal())
        .with_target(false)
        // Reporting that the log cannot be written, as on a full disk, would panic.
        .log_internal_errors(false)
        .with_span_events(if stage_times { FmtSpan::CLOSE } else { FmtSpan::NONE });
    let spans =
        tracing_opentelemetry::layer().with_tracer(SdkTracerProvider::default().tracer("proofd"));
    let own = Targets::new().with_target("proofd", Level::DEBUG);
    Ok(tracing_subscriber::registry()
        .with(log.with_filter(filter))
        .with(spans.with_filter(own))
        .try_init()?)
}
