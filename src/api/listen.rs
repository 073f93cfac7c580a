//! A socket, and the server on it.

use std::{
    fs, io,
    net::{self, TcpListener},
    os::{
        fd::{BorrowedFd, OwnedFd},
        unix::{
            self,
            fs::FileTypeExt,
            net::{UnixListener, UnixStream},
        },
    },
    path::Path,
    time::Duration,
};

use anyhow::Context;
use axum::{Router, middleware};
use axum_server::{
    AddrListener, Address, Handle, Server,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use rustix::net::{AddressFamily, listen, sockopt::socket_domain};
use tokio_util::sync::CancellationToken;

use super::connections::{ConnectionLimits, Connections, track};
use crate::pipeline::Protocol;

/// How much an HTTP/1 connection may buffer. hyper's default is six times this, and a connection keeps
/// its buffer.
const BUFFER_BYTES: usize = 64 << 10;
/// The flow-control window: how much a gRPC connection may have sent that no call has read. A client puts
/// all its calls on one connection, so a call that left its message unread would stall the others: each
/// message is taken in at once, to memory or the spool.
const WINDOW_BYTES: u32 = 1 << 20;
/// The largest frame accepted, set to HTTP/2's minimum. A call holds one frame while the frame is written.
const FRAME_BYTES: u32 = 16 << 10;
const STREAMS: u32 = 512;
/// How long a connection that was taken just before a stop has to start its request.
const FIRST_BYTES: Duration = Duration::from_millis(200);
const HEADER_BYTES: u32 = 16 << 10;
/// How often a gRPC connection is pinged, so that one whose client has vanished is closed.
const PING_PERIOD: Duration = Duration::from_secs(60);

enum Socket {
    Tcp(TcpListener, Option<ListenerTls>),
    Unix(UnixListener),
}

/// A listener's settings for TLS, which can be replaced while it serves.
#[derive(Clone)]
pub struct ListenerTls(Protocol, RustlsConfig);

impl ListenerTls {
    fn new(protocol: Protocol, config: &RustlsConfig) -> Self {
        let own = Self(protocol, RustlsConfig::from_config(config.get_inner()));
        own.replace(config);
        own
    }

    /// Replaces the TLS settings for the connections that open from now on.
    pub fn replace(&self, config: &RustlsConfig) {
        let mut config = rustls::ServerConfig::clone(&config.get_inner());
        let name = if self.0 == Protocol::Http { "http/1.1" } else { "h2" };
        config.alpn_protocols = vec![name.into()];
        self.1.reload_from_config(config.into());
    }
}

pub struct Listener {
    pub protocol: Protocol,
    pub url: String,
    /// Whether only this machine can reach the listener.
    pub is_local: bool,
    /// Whether systemd holds the socket, so that a connection which this process leaves waits for the next.
    pub outlives_process: bool,
    socket: Socket,
}

/// Reads a PEM file, and strips any byte-order mark.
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

/// Binds with the longest backlog that the kernel allows. The standard library's is 128, and a burst
/// that overflows it has connections delayed or reset.
fn bind_tcp(address: &str) -> io::Result<TcpListener> {
    let socket = TcpListener::bind(address)?;
    listen(&socket, i32::MAX)?;
    Ok(socket)
}

/// Binds a unix socket. It replaces one that a killed service has left, but no other file.
fn bind_unix(path: &str) -> io::Result<UnixListener> {
    if fs::metadata(path).is_ok_and(|file| file.file_type().is_socket())
        && UnixStream::connect(path)
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    UnixListener::bind(path)
}

/// The socket that systemd has passed under this `FileDescriptorName`.
fn inherit(name: &str) -> io::Result<OwnedFd> {
    let found = sd_notify::listen_fds_with_names()?.find(|(_, given)| given == name);
    let (number, _) = found.ok_or_else(|| io::Error::other("systemd has passed no such socket"))?;
    #[allow(unsafe_code)]
    // SAFETY: the descriptor is open, and nothing in this process closes it.
    unsafe { BorrowedFd::borrow_raw(number) }.try_clone_to_owned()
}

/// A listener that takes no connection after `stop`. The server's own way to stop drops the
/// connections that it has just taken, whose requests have not arrived yet.
struct Stoppable<A: Address> {
    listener: A::Listener,
    stop: CancellationToken,
}

#[derive(Clone)]
struct Peer<A>(A);

impl<A: Address<Listener: Sync, Stream: Send> + Send> Address for Peer<A> {
    type Stream = A::Stream;
    type Listener = Stoppable<A>;
}

impl<A: Address<Listener: Sync, Stream: Send> + Send> AddrListener<A::Stream, Peer<A>>
    for Stoppable<A>
{
    async fn bind_to(_: Peer<A>) -> io::Result<Self> {
        Err(io::ErrorKind::Unsupported.into())
    }

    async fn accept_stream(&self) -> io::Result<(A::Stream, Peer<A>)> {
        match self.stop.run_until_cancelled(self.listener.accept_stream()).await {
            Some(accepted) => accepted.map(|(stream, peer)| (stream, Peer(peer))),
            None => std::future::pending().await,
        }
    }

    fn get_local_addr(&self) -> io::Result<Peer<A>> {
        self.listener.get_local_addr().map(Peer)
    }
}

fn server<A>(listener: A::Listener, protocol: Protocol, stop: CancellationToken) -> Server<Peer<A>>
where
    A: Address<Listener: Sync, Stream: Send> + Send + 'static,
{
    let (handle, listener) = (Handle::new(), Stoppable { listener, stop: stop.clone() });
    let mut server = Server::from_listener(listener).handle(handle.clone());
    tokio::spawn(async move {
        stop.cancelled().await;
        tokio::time::sleep(FIRST_BYTES).await;
        handle.graceful_shutdown(None);
    });
    server.http_builder().http1().max_buf_size(BUFFER_BYTES);
    server
        .http_builder()
        .http2()
        .max_header_list_size(HEADER_BYTES)
        .keep_alive_interval(PING_PERIOD)
        .max_concurrent_streams(STREAMS)
        .max_frame_size(FRAME_BYTES)
        .initial_stream_window_size(WINDOW_BYTES / 4)
        .initial_connection_window_size(WINDOW_BYTES);
    match protocol {
        // Under HTTP/2, uploads would share a flow-control window.
        Protocol::Http => server.http1_only(),
        Protocol::Grpc => server.http2_only(),
    }
}

impl Listener {
    pub fn bind(protocol: Protocol, address: &str, tls: Option<&RustlsConfig>) -> io::Result<Self> {
        let socket = match address.split_once(':') {
            Some(("systemd", name)) => inherit(name)?,
            Some(("unix", path)) if protocol == Protocol::Grpc => {
                bind_unix(path.strip_prefix("//").unwrap_or(path))?.into()
            }
            _ => bind_tcp(address)?.into(),
        };
        rustix::io::ioctl_fionbio(&socket, true)?;
        let outlives_process = address.starts_with("systemd:");
        if socket_domain(&socket)? == AddressFamily::UNIX {
            let socket = Socket::Unix(socket.into());
            return Ok(Self {
                protocol,
                url: address.into(),
                is_local: true,
                outlives_process,
                socket,
            });
        }
        let (socket, tls) =
            (TcpListener::from(socket), tls.map(|tls| ListenerTls::new(protocol, tls)));
        let (scheme, bound) = (if tls.is_some() { "https" } else { "http" }, socket.local_addr()?);
        let is_local = bound.ip().to_canonical().is_loopback();
        Ok(Self {
            protocol,
            url: format!("{scheme}://{bound}"),
            is_local,
            outlives_process,
            socket: Socket::Tcp(socket, tls),
        })
    }

    pub fn is_tcp(&self) -> bool {
        matches!(self.socket, Socket::Tcp(..))
    }

    pub fn tls(&self) -> Option<ListenerTls> {
        match &self.socket {
            Socket::Tcp(_, tls) => tls.clone(),
            Socket::Unix(_) => None,
        }
    }

    /// Serves `router`. After `stop`, accepts no connection, and returns once the requests under way have
    /// their answers.
    pub async fn serve(
        self,
        router: Router,
        limits: ConnectionLimits,
        stop: CancellationToken,
    ) -> io::Result<()> {
        let service = router.layer(middleware::from_fn(track)).into_make_service();
        let connections = Connections::new(limits);
        match self.socket {
            Socket::Tcp(socket, tls) => {
                let server = server::<net::SocketAddr>(socket.try_into()?, self.protocol, stop);
                match tls {
                    Some(ListenerTls(_, config)) => {
                        let acceptor = RustlsAcceptor::new(config).acceptor(connections);
                        server.acceptor(acceptor).serve(service).await
                    }
                    None => server.acceptor(connections).serve(service).await,
                }
            }
            Socket::Unix(socket) => {
                let server =
                    server::<unix::net::SocketAddr>(socket.try_into()?, self.protocol, stop);
                server.acceptor(connections).serve(service).await
            }
        }
    }
}
