//! The ways in which spans reach a collector. `telemetry.rs` tests the spans themselves.

use std::{
    fs,
    io::Read,
    net::TcpListener,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use axum::{
    Router,
    body::{Body, Bytes},
    http::{HeaderMap, HeaderName},
    routing::post,
};
use axum_server::tls_rustls::RustlsConfig;
use flate2::read::GzDecoder;
use http_body_util::{BodyExt, Full};
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    trace::v1::{Span, span::SpanKind},
};
use prost::Message;
use rcgen::{CertifiedKey, KeyPair, generate_simple_self_signed};
use rustls::{RootCertStore, ServerConfig, pki_types::PrivateKeyDer, server::WebPkiClientVerifier};
use tempfile::TempDir;

use crate::support::{PARAMS, Server, exits, proofd, serve};

/// An export's protocol, headers and spans.
type Export = (&'static str, HeaderMap, Vec<Span>);

fn gzipped_spans(bytes: &[u8]) -> Vec<Span> {
    let mut message = Vec::new();
    GzDecoder::new(bytes).read_to_end(&mut message).unwrap();
    let resources = ExportTraceServiceRequest::decode(&message[..]).unwrap().resource_spans;
    let scopes = resources.into_iter().flat_map(|resource| resource.scope_spans);
    scopes.flat_map(|scope| scope.spans).collect()
}

fn both_protocols(exports: mpsc::Sender<Export>) -> Router {
    let http_exports = exports.clone();
    let http = move |headers: HeaderMap, body: Bytes| async move {
        http_exports.send(("http/protobuf", headers, gzipped_spans(&body))).unwrap();
    };
    // A gRPC message follows a flag for compression, and four bytes of length.
    let grpc = move |headers: HeaderMap, body: Bytes| async move {
        exports.send(("grpc", headers, gzipped_spans(&body[5..]))).unwrap();
        let ok = HeaderMap::from_iter([(HeaderName::from_static("grpc-status"), 0.into())]);
        let empty = Full::new(Bytes::from_static(&[0; 5])).with_trailers(async { Some(Ok(ok)) });
        ([("content-type", "application/grpc")], Body::new(empty))
    };
    Router::new()
        .route("/v1/traces", post(http))
        .route("/opentelemetry.proto.collector.trace.v1.TraceService/Export", post(grpc))
}

/// A collector that requires TLS, this client's certificate and gzip. Returns its URL.
fn collector(
    own: &CertifiedKey<KeyPair>,
    client: &CertifiedKey<KeyPair>,
    exports: mpsc::Sender<Export>,
) -> String {
    #[expect(deprecated, reason = "it is the program's provider")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let mut clients = RootCertStore::empty();
    clients.add(client.cert.der().clone()).unwrap();
    let clients = WebPkiClientVerifier::builder_with_provider(clients.into(), provider.clone());
    let key = PrivateKeyDer::Pkcs8(own.signing_key.serialize_der().into());
    let mut config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_client_cert_verifier(clients.build().unwrap())
        .with_single_cert(vec![own.cert.der().clone()], key)
        .unwrap();
    config.alpn_protocols = vec!["h2".into(), "http/1.1".into()];

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap());
    thread::spawn(|| {
        tokio::runtime::Runtime::new().unwrap().block_on(async {
            let tls = RustlsConfig::from_config(config.into());
            let server = axum_server::from_tcp_rustls(listener, tls).unwrap();
            server.serve(both_protocols(exports).into_make_service()).await
        })
    });
    url
}

#[test]
fn spans_go_compressed_over_mutual_tls_in_either_protocol() {
    let [own, client] =
        [(); 2].map(|()| generate_simple_self_signed(["127.0.0.1".into()]).unwrap());
    let dir = TempDir::new().unwrap();
    let file = |name: &str, pem: String| {
        fs::write(dir.path().join(name), pem).unwrap();
        dir.path().join(name).display().to_string()
    };
    for protocol in ["http/protobuf", "grpc"] {
        let (sender, exports) = mpsc::channel();
        let options = [
            ("ENDPOINT", collector(&own, &client, sender)),
            ("TRACES_PROTOCOL", protocol.into()),
            ("COMPRESSION", "gzip".into()),
            ("HEADERS", "x-tenant=provers".into()),
            ("CERTIFICATE", file("roots", own.cert.pem())),
            ("CLIENT_CERTIFICATE", file("chain", client.cert.pem())),
            ("TRACES_CLIENT_KEY", file("key", client.signing_key.serialize_pem())),
        ];
        let mut command = serve(&PARAMS, &["--dev-params"]);
        command.envs(options.map(|(name, value)| (format!("OTEL_EXPORTER_OTLP_{name}"), value)));
        let mut server = Server::of(command.env("NO_PROXY", "*"));
        // A refused request has its spans too.
        assert_eq!(server.post("{}").status, 400);
        server.signal("TERM");
        assert!(server.process.wait().unwrap().success());

        let (used, headers, spans) = exports.recv_timeout(Duration::from_secs(10)).unwrap();
        assert_eq!((used, headers["x-tenant"].to_str().unwrap()), (protocol, "provers"));
        let later = exports.try_iter().flat_map(|(_, _, spans)| spans);
        let spans: Vec<Span> = spans.into_iter().chain(later).collect();
        let kind = |name: &str| spans.iter().find(|span| span.name == name).unwrap().kind();
        assert_eq!((kind("job"), kind("receive")), (SpanKind::Server, SpanKind::Internal));
    }
}

#[test]
fn what_is_not_supported_is_named_at_the_start() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let with = |code, name: &str, value: &str| {
        let mut command = proofd();
        let endpoint = format!("http://{}", silent.local_addr().unwrap());
        command.args(["completions", "fish"]).env("OTEL_EXPORTER_OTLP_ENDPOINT", endpoint);
        let said = exits(code, command.env(name, value).env_remove("PROOFD_LOG"));
        assert!(said.contains(name), "{said}");
        said
    };
    let ignored = [
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "http/json"),
        ("OTEL_EXPORTER_OTLP_TRACES_COMPRESSION", "zstd"),
        ("OTEL_TRACES_SAMPLER", "xray"),
        ("OTEL_TRACES_EXPORTER", "zipkin"),
        ("OTEL_PROPAGATORS", "b3multi"),
    ];
    for (name, value) in ignored {
        assert!(with(0, name, value).contains(value));
    }
    assert!(with(2, "OTEL_EXPORTER_OTLP_CERTIFICATE", "Cargo.toml").contains("no certificate"));
    assert!(with(2, "OTEL_EXPORTER_OTLP_CLIENT_KEY", "missing.pem").contains("cannot read"));
}
