//! A socket, and the server on it.

use std::{
    fs, io,
    net::TcpListener,
    os::unix::{
        fs::FileTypeExt,
        net::{UnixListener, UnixStream},
    },
    path::Path,
    time::Duration,
};

use anyhow::Context;
use axum::Router;
use axum_server::{
    Address, Handle, Server,
    accept::NoDelayAcceptor,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use tokio_util::sync::CancellationToken;

/// How long a new connection may stay silent.
const FIRST_REQUEST: Duration = Duration::from_secs(60);
/// What a connection may buffer. hyper's default is six times this, and a connection keeps it.
const BUFFER_BYTES: usize = 64 << 10;
/// A gRPC client puts all its calls on one connection, and each may buffer this much while it waits its
/// turn. The connection's window holds them all, so that those never stall the one that has its turn.
const STREAM_BYTES: u32 = 256 << 10;
const STREAMS: u32 = 512;
/// Time for the answers about jobs that have just ended.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    /// HTTP/1.1 only: under HTTP/2, uploads would share a flow-control window.
    Http,
    Grpc,
}

enum Socket {
    Tcp(TcpListener, Option<RustlsConfig>),
    Unix(UnixListener),
}

pub struct Listener {
    pub protocol: Protocol,
    pub url: String,
    /// Whether only this machine can reach it.
    pub is_local: bool,
    socket: Socket,
}

/// A PEM file, without any byte-order mark.
pub fn read_pem(path: &Path) -> anyhow::Result<Vec<u8>> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes).to_vec())
}

/// A server's settings for TLS, from its chain of certificates and its private key.
pub async fn tls_config(cert: &Path, key: &Path) -> anyhow::Result<RustlsConfig> {
    RustlsConfig::from_pem(read_pem(cert)?, read_pem(key)?).await.with_context(|| {
        format!("{} and {} are not a certificate and its key", cert.display(), key.display())
    })
}

/// Binds a unix socket. It replaces one that a killed service has left, but no other file.
fn bind_unix(path: &str) -> io::Result<UnixListener> {
    if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let socket = UnixListener::bind(path)?;
    socket.set_nonblocking(true).map(|()| socket)
}

fn configured<A>(server: Server<A>, protocol: Protocol, stop: CancellationToken) -> Server<A>
where
    A: Address + Send + 'static,
{
    let handle = Handle::new();
    let mut server = server.first_request_timeout(FIRST_REQUEST).handle(handle.clone());
    tokio::spawn(async move {
        stop.cancelled().await;
        handle.graceful_shutdown(Some(LAST_ANSWERS));
    });
    server.http_builder().http1().max_buf_size(BUFFER_BYTES);
    server
        .http_builder()
        .http2()
        .max_concurrent_streams(STREAMS)
        .max_frame_size(STREAM_BYTES / 4)
        .initial_stream_window_size(STREAM_BYTES)
        .initial_connection_window_size(STREAMS * STREAM_BYTES);
    match protocol {
        Protocol::Http => server.http1_only(),
        Protocol::Grpc => server.http2_only(),
    }
}

impl Listener {
    pub fn bind(protocol: Protocol, address: &str, tls: Option<&RustlsConfig>) -> io::Result<Self> {
        if let Some(path) = address.strip_prefix("unix:").filter(|_| protocol == Protocol::Grpc) {
            let socket = Socket::Unix(bind_unix(path.strip_prefix("//").unwrap_or(path))?);
            return Ok(Self { protocol, url: address.into(), is_local: true, socket });
        }
        let socket = TcpListener::bind(address)?;
        socket.set_nonblocking(true)?;
        let tls = tls.map(|config| {
            let mut config = rustls::ServerConfig::clone(&config.get_inner());
            let name = if protocol == Protocol::Http { "http/1.1" } else { "h2" };
            config.alpn_protocols = vec![name.into()];
            RustlsConfig::from_config(config.into())
        });
        let (scheme, bound) = (if tls.is_some() { "https" } else { "http" }, socket.local_addr()?);
        let is_local = bound.ip().to_canonical().is_loopback();
        Ok(Self {
            protocol,
            url: format!("{scheme}://{bound}"),
            is_local,
            socket: Socket::Tcp(socket, tls),
        })
    }

    pub async fn serve(self, router: Router, stop: CancellationToken) -> io::Result<()> {
        let service = router.into_make_service();
        match self.socket {
            Socket::Tcp(socket, tls) => {
                let server = configured(axum_server::from_tcp(socket)?, self.protocol, stop);
                match tls {
                    Some(config) => {
                        let acceptor = RustlsAcceptor::new(config).acceptor(NoDelayAcceptor);
                        server.acceptor(acceptor).serve(service).await
                    }
                    None => server.acceptor(NoDelayAcceptor).serve(service).await,
                }
            }
            Socket::Unix(socket) => {
                configured(axum_server::from_unix(socket)?, self.protocol, stop)
                    .serve(service)
                    .await
            }
        }
    }
}
