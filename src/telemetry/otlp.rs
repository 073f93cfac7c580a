//! The export of spans over OTLP, as the standard `OTEL_*` variables set it.
//!
//! OpenTelemetry's crates read most of those variables. This module reads the ones that they ignore: those that
//! turn the export off, and those of TLS. The crates take TLS only on a builder for one protocol, with a client
//! of our own for HTTP, and do not say which protocol or time limit they would choose. So those two are read
//! here as well.

use std::{env, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use axum::http::Uri;
use opentelemetry::trace::SpanKind;
use opentelemetry_otlp::{
    OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, SpanExporter, WithHttpConfig, WithTonicConfig,
    tonic_types::transport::{Certificate, ClientTlsConfig, Identity},
};
use opentelemetry_sdk::{
    Resource,
    error::OTelSdkResult,
    propagation::TraceContextPropagator,
    trace::{self, SdkTracerProvider, SpanData},
};
use reqwest::{blocking::Client, header::HeaderName};
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};
use tokio::runtime::Runtime;
use tracing::warn;

use crate::{api::read_pem, outbound, secrets::masked_url, values};

/// The export of spans, which sends the last ones when it is dropped.
#[derive(Default)]
pub struct Export {
    pub provider: SdkTracerProvider,
    /// The runtime that drives the exporter's gRPC connection.
    runtime: Option<Runtime>,
}

impl Drop for Export {
    fn drop(&mut self) {
        let _ = self.provider.shutdown_with_timeout(Duration::from_secs(2));
        if let Some(runtime) = self.runtime.take() {
            runtime.shutdown_background();
        }
    }
}

/// An environment variable's value. An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The name and value of each variable that sets an option of the exporter: the one for traces first,
/// then the general one.
fn option(suffix: &str) -> impl Iterator<Item = (String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().filter_map(|name| variable(&name).map(|value| (name, value)))
}

/// Warns of each item in a variable's list that is not `supported`.
fn warn_unless(name: &str, supported: &str) {
    let list = variable(name).unwrap_or(supported.into());
    for item in list.split(',').filter(|item| !item.trim().eq_ignore_ascii_case(supported)) {
        warn!("{name} has {item:?}, which is ignored: only {supported} is supported");
    }
}

/// Checks a list of headers, since the exporter would silently drop one that it cannot read. No error
/// quotes the list.
fn check_headers(list: &str) -> Result<()> {
    let is_header = |item: &str| {
        item.split_once('=').is_some_and(|(name, value)| {
            name.trim().parse::<HeaderName>().is_ok() && !value.trim().is_empty()
        })
    };
    let list = values::text(list)?;
    ensure!(list.split_terminator(',').all(is_header), "it is not of the form name=value,...");
    Ok(())
}

/// What the SDK makes of the variables, with this program's name if they give none.
fn resource() -> Resource {
    let detected = Resource::builder().build();
    match detected.get(&"service.name".into()) {
        Some(name) if !name.as_str().starts_with("unknown_service") => detected,
        _ => Resource::builder().with_service_name("proofd").build(),
    }
}

impl Export {
    /// Starts the export, if the variables name an endpoint. It runs on a thread of its own, and drops
    /// the spans that a slow collector leaves no room for. OpenTelemetry's crates warn of values that
    /// they do not support.
    pub fn start() -> Result<Self> {
        let is = |name, value: &str| variable(name).is_some_and(|v| v.eq_ignore_ascii_case(value));
        if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
            return Ok(Self::default());
        }
        warn_unless("OTEL_TRACES_EXPORTER", "otlp");
        let Some((name, endpoint)) = option("ENDPOINT").next() else { return Ok(Self::default()) };
        // The exporter's own error would quote the endpoint, with any password.
        let endpoint: Uri = endpoint.parse().map_err(|_| {
            anyhow!(
                "{name} is not a URL such as http://localhost:4318, but {:?}",
                masked_url(&endpoint)
            )
        })?;
        if let Some((name, headers)) = option("HEADERS").next() {
            check_headers(&headers).context(name)?;
        }
        warn_unless("OTEL_PROPAGATORS", "tracecontext");

        let tls = Tls::read()?;
        let protocol = option("PROTOCOL")
            .map(|(_, value)| value.to_ascii_lowercase())
            .find(|value| value == "grpc" || value == "http/protobuf");
        let (exporter, runtime) = if protocol.as_deref() == Some("grpc") {
            let runtime = tokio::runtime::Builder::new_multi_thread()
                .worker_threads(1)
                .enable_all()
                .build()?;
            let builder = SpanExporter::builder().with_tonic().with_tls_config(tls.for_grpc());
            (runtime.block_on(async { builder.build() })?, Some(runtime))
        } else {
            outbound::check_proxies(endpoint.scheme_str().unwrap_or("http"))?;
            let client = tls.for_http()?;
            (SpanExporter::builder().with_http().with_http_client(client).build()?, None)
        };

        let provider = SdkTracerProvider::builder()
            .with_resource(resource())
            .with_batch_exporter(JobsAsServerSpans(exporter))
            .build();
        // Only a process that exports its spans names one as a job's parent.
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        Ok(Self { provider, runtime })
    }
}

/// The certificates and the key that the variables name, in PEM.
struct Tls {
    /// The certificate authorities to trust in place of the usual ones.
    roots: Option<Vec<u8>>,
    /// The client's chain of certificates, and its private key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl Tls {
    fn read() -> Result<Self> {
        let file = |suffix, what: &str, holds: fn(&[u8]) -> bool| {
            let Some((name, path)) = option(suffix).next() else { return Ok(None) };
            let pem = values::path(path.clone().into()).and_then(|path| read_pem(&path));
            let pem = pem.context(name.clone())?;
            ensure!(holds(&pem), "{name}: {path} holds no {what} in PEM");
            Ok(Some(pem))
        };
        let chain =
            |suffix| file(suffix, "certificate", |pem| CertificateDer::from_pem_slice(pem).is_ok());
        let key =
            file("CLIENT_KEY", "private key", |pem| PrivateKeyDer::from_pem_slice(pem).is_ok())?;
        let identity = match (chain("CLIENT_CERTIFICATE")?, key) {
            (Some(chain), Some(key)) => Some((chain, key)),
            (None, None) => None,
            _ => bail!(
                "OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE and OTEL_EXPORTER_OTLP_CLIENT_KEY go together"
            ),
        };
        Ok(Self { roots: chain("CERTIFICATE")?, identity })
    }

    fn for_grpc(self) -> ClientTlsConfig {
        let config = match self.roots {
            Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
            None => ClientTlsConfig::new().with_webpki_roots(),
        };
        match self.identity {
            Some((chain, key)) => config.identity(Identity::from_pem(chain, key)),
            None => config,
        }
    }

    /// Builds the client for OTLP over HTTP. Its calls block the exporter's own thread.
    fn for_http(self) -> Result<Client> {
        let roots = self.roots.map(|pem| reqwest::Certificate::from_pem_bundle(&pem));
        let mut client = outbound::client(roots.transpose()?);
        if let Some((chain, key)) = self.identity {
            client = client.identity(reqwest::Identity::from_pem(&[chain, key].join(&b'\n'))?);
        }
        let millis = option("TIMEOUT").find_map(|(_, value)| value.parse().ok());
        let timeout = millis.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
        Ok(client.timeout(timeout).build()?)
    }
}

/// Gives each `job` span the kind "server". The usual field, `otel.kind`, would be repeated on every
/// line of a job's log.
#[derive(Debug)]
struct JobsAsServerSpans(SpanExporter);

impl trace::SpanExporter for JobsAsServerSpans {
    async fn export(&self, mut batch: Vec<SpanData>) -> OTelSdkResult {
        for span in batch.iter_mut().filter(|span| span.name == "job") {
            span.span_kind = SpanKind::Server;
        }
        self.0.export(batch).await
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.0.set_resource(resource);
    }
}
