//! Reads the database's URL. No error or warning quotes a value from it, which may be a password.

use std::{fmt::Debug, sync::mpsc};

use anyhow::{Context as _, Result, anyhow, ensure};
use sqlx::postgres::PgConnectOptions;
use tracing::{Event, Level, Subscriber, field::Field, subscriber::with_default, warn};
use tracing_subscriber::{Layer, layer::Context, prelude::*};
use url::Url;

use crate::secrets::is_name;

const UNREADABLE: &str =
    "--database-url cannot be read; in a password, write / as %2F, # as %23 and ? as %3F";

/// Collects sqlx's warnings, without the fields that quote the value of an unknown parameter or a line of
/// `.pgpass`.
struct Warnings(mpsc::Sender<String>);

impl<S: Subscriber> Layer<S> for Warnings {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let text = format!("{value:?}");
            if ["message", "path"].contains(&field.name())
                || (field.name() == "key" && is_name(&text))
            {
                parts.push(text);
            }
        });
        if *event.metadata().level() <= Level::WARN {
            let _ = self.0.send(parts.join(": "));
        }
    }
}

pub fn parse(text: &str) -> Result<PgConnectOptions> {
    let text = text.trim();
    ensure!(
        text.starts_with("postgres://") || text.starts_with("postgresql://"),
        "--database-url is not of the form postgres://USER:PASSWORD@HOST/DATABASE"
    );
    let url = Url::parse(text).context(UNREADABLE)?;
    // An unescaped `/`, `#` or `?` splits a password, whose parts would pass for the port and the database.
    let is_stray = |part: &str| part.contains('@');
    let is_split = is_stray(url.path())
        || url.fragment().is_some_and(is_stray)
        || url.query_pairs().any(|(key, _)| is_stray(&key));
    ensure!(!is_split, UNREADABLE);

    let (sender, warnings) = mpsc::channel();
    let options =
        with_default(tracing_subscriber::registry().with(Warnings(sender)), || text.parse());
    warnings.try_iter().for_each(|warning| warn!("--database-url: {warning}"));
    options.map_err(|error: sqlx::Error| match error.to_string() {
        cause if cause.contains('=') => anyhow!("--database-url needs & between its parameters"),
        cause => anyhow!("--database-url has a wrong parameter: {cause}"),
    })
}
