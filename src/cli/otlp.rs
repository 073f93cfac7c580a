//! The export of spans over OTLP, as the standard `OTEL_*` variables set it.

use std::{env, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use async_trait::async_trait;
use opentelemetry::trace::SpanKind;
use opentelemetry_http::{Bytes, HttpClient, HttpError, Request, Response};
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
use tokio::runtime::Runtime;
use tracing::warn;
use ureq::{
    Agent,
    http::{HeaderName, Uri},
    tls::{ClientCert, PemItem, PrivateKey, TlsConfig, parse_pem},
};

use super::values;
use crate::{api::read_pem, proxy, secrets::masked_url};

/// Sends the last spans when it is dropped.
#[derive(Default)]
pub struct Export {
    pub provider: SdkTracerProvider,
    /// Drives the connection of gRPC.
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

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The names and values of an option of the exporter, with the one for traces before the general one.
fn option(suffix: &str) -> impl Iterator<Item = (String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().filter_map(|name| variable(&name).map(|value| (name, value)))
}

/// Warns of every other item in a variable's list.
fn warn_unless(name: &str, supported: &str) {
    let list = variable(name).unwrap_or(supported.into());
    for item in list.split(',').filter(|item| !item.trim().eq_ignore_ascii_case(supported)) {
        warn!("{name} has {item:?}, which is ignored: only {supported} is supported");
    }
}

/// The exporter would drop a header that it cannot read, and say nothing. No error quotes the list.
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

impl Export {
    /// Spans are exported from a thread of their own, which drops what a slow collector leaves it.
    /// OpenTelemetry's crates warn of the values that they do not support.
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
            let client = tls.for_http(&endpoint)?;
            (SpanExporter::builder().with_http().with_http_client(client).build()?, None)
        };

        let mut resource = Resource::builder();
        let attributes = variable("OTEL_RESOURCE_ATTRIBUTES").unwrap_or_default();
        if variable("OTEL_SERVICE_NAME").is_none() && !attributes.contains("service.name=") {
            resource = resource.with_service_name("proofd");
        }
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(JobsAsServerSpans(exporter))
            .build();
        // Only a process that exports its spans names one as a job's parent.
        opentelemetry::global::set_text_map_propagator(TraceContextPropagator::new());
        Ok(Self { provider, runtime })
    }
}

/// The PEM that the variables name.
struct Tls {
    /// In place of Mozilla's.
    roots: Option<Vec<u8>>,
    /// The client's chain of certificates, and its private key.
    identity: Option<(Vec<u8>, Vec<u8>)>,
}

fn certificates(pem: &[u8]) -> Vec<ureq::tls::Certificate<'static>> {
    let certificate = |item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    };
    parse_pem(pem).filter_map(certificate).collect()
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
        let chain = |suffix| file(suffix, "certificate", |pem| !certificates(pem).is_empty());
        let key = file("CLIENT_KEY", "private key", |pem| PrivateKey::from_pem(pem).is_ok())?;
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

    fn for_http(self, endpoint: &Uri) -> Result<Http> {
        let mut tls = TlsConfig::builder();
        if let Some(pem) = self.roots {
            tls = tls.root_certs(certificates(&pem).into());
        }
        if let Some((chain, key)) = self.identity {
            let key = PrivateKey::from_pem(&key)?;
            tls = tls.client_cert(Some(ClientCert::new_with_certs(&certificates(&chain), key)));
        }
        let millis = option("TIMEOUT").find_map(|(_, value)| value.parse().ok());
        let timeout = millis.map_or(OTEL_EXPORTER_OTLP_TIMEOUT_DEFAULT, Duration::from_millis);
        let config = Agent::config_builder().tls_config(tls.build()).timeout_global(Some(timeout));
        Ok(Http(config.proxy(proxy::for_url(endpoint)?).http_status_as_error(false).build().into()))
    }
}

/// The exporter's client for HTTP. It blocks the exporter's own thread.
#[derive(Debug)]
struct Http(Agent);

#[async_trait]
impl HttpClient for Http {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (head, mut body) = self.0.run(request.map(Vec::from))?.into_parts();
        Ok(Response::from_parts(head, body.read_to_vec()?.into()))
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
