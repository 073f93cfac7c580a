//! Where the service listens, and who may use it.

use std::{
    net::{SocketAddr, TcpListener},
    path::PathBuf,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use axum::Router;
use axum_server::{
    Handle,
    tls_rustls::{RustlsAcceptor, RustlsConfig},
};
use clap::builder::BoolishValueParser;
use tokio::task::JoinHandle;
use tracing::warn;

use super::client::read_pem;
use crate::http::Tokens;

/// How long a new connection may stay silent.
const FIRST_REQUEST: Duration = Duration::from_secs(60);
/// What a connection may buffer. hyper's default is six times this, and a connection keeps it.
const BUFFER_BYTES: usize = 64 << 10;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, env = "PROOFD_LISTEN", default_value = "127.0.0.1:9830", value_name = "ADDR")]
    listen: String,

    /// The bearer tokens that clients may use
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        value_name = "TOKEN,...",
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,

    /// Listen beyond loopback with no token
    #[arg(long, env = "PROOFD_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    allow_unauthenticated: bool,

    /// Speak TLS, with this chain of certificates in PEM
    #[arg(long, env = "PROOFD_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, env = "PROOFD_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,
}

pub struct Listener {
    pub url: String,
    socket: TcpListener,
    tls: Option<RustlsConfig>,
}

impl Access {
    pub fn tokens(&self) -> Tokens {
        Tokens::new(&self.token)
    }

    pub async fn bind(&self) -> Result<Listener> {
        let listen = &self.listen;
        let sendable =
            |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.token.iter().all(|token| sendable(token.trim())),
            "a token is empty, or holds a space or a character outside ASCII"
        );
        let tls = self.tls().await?;
        let socket =
            TcpListener::bind(listen).with_context(|| format!("cannot listen on {listen}"))?;
        if self.token.is_empty() && !socket.local_addr()?.ip().to_canonical().is_loopback() {
            ensure!(
                self.allow_unauthenticated,
                "{listen} is open to the network: set PROOFD_TOKEN, or give --allow-unauthenticated"
            );
            warn!("{listen} is open to the network, and anyone may use it");
        }
        socket.set_nonblocking(true)?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        Ok(Listener { url: format!("{scheme}://{}", socket.local_addr()?), socket, tls })
    }

    async fn tls(&self) -> Result<Option<RustlsConfig>> {
        ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "--tls-cert and --tls-key go together"
        );
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        let config = RustlsConfig::from_pem(read_pem(cert)?, read_pem(key)?).await;
        let config = config.with_context(|| {
            format!("{} and {} are not a certificate and its key", cert.display(), key.display())
        })?;
        let mut config = rustls::ServerConfig::clone(&config.get_inner());
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Some(RustlsConfig::from_config(config.into())))
    }
}

impl Listener {
    /// Serves until the handle stops it.
    pub fn serve(
        self,
        router: Router,
    ) -> Result<(Handle<SocketAddr>, JoinHandle<std::io::Result<()>>)> {
        let (handle, service) = (Handle::new(), router.into_make_service());
        let server = axum_server::from_tcp(self.socket)?
            .first_request_timeout(FIRST_REQUEST)
            .handle(handle.clone());
        // In HTTP/2, uploads that wait their turn would use up the window of one that has it.
        let mut server = server.http1_only();
        server.http_builder().http1().max_buf_size(BUFFER_BYTES);
        let task = match self.tls {
            Some(config) => {
                tokio::spawn(server.acceptor(RustlsAcceptor::new(config)).serve(service))
            }
            None => tokio::spawn(server.serve(service)),
        };
        Ok((handle, task))
    }
}
