//! Starts the log, the timeline and the export of spans.

mod otlp;

use std::{
    env,
    io::{self, IsTerminal},
};

use anyhow::{Context, Result};
use clap::ValueEnum;
use opentelemetry::trace::TracerProvider;
use tracing::{Level, Subscriber};
use tracing_subscriber::{
    EnvFilter, Layer,
    filter::Targets,
    fmt::{self, format::FmtSpan},
    prelude::*,
    registry::LookupSpan,
};

use self::otlp::Export;
use crate::{exit::Exit, log, timeline::Recorder};

#[derive(Clone, Copy, ValueEnum)]
pub enum LogFormat {
    Text,
    /// One object a line
    Json,
}

fn log_layer<S>(format: LogFormat) -> Result<impl Layer<S>>
where
    S: Subscriber + for<'a> LookupSpan<'a>,
{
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
    Ok(log.with_filter(filter))
}

pub fn start(format: LogFormat) -> Result<Export> {
    // The subscriber needs the exporter, whose warnings need a log.
    let only_log = tracing_subscriber::registry().with(log_layer(format)?);
    let export = tracing::subscriber::with_default(only_log, Export::start)
        .map_err(|error| Exit::Usage.with(error.context("cannot export spans")))?;
    let spans = tracing_opentelemetry::layer().with_tracer(export.provider.tracer("proofd"));
    opentelemetry::global::set_tracer_provider(export.provider.clone());
    let own = Targets::new().with_target("proofd", Level::DEBUG);
    tracing_subscriber::registry()
        .with(log_layer(format)?)
        .with(spans.and_then(Recorder).with_filter(own))
        .try_init()?;
    Ok(export)
}
