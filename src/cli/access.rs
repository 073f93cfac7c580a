//! Where the service listens, and who may use it.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use axum_server::tls_rustls::RustlsConfig;
use clap::builder::BoolishValueParser;
use tracing::{info, warn};

use crate::api::{Listener, Protocol, Tokens, tls_config};

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, env = "PROOFD_LISTEN", default_value = "127.0.0.1:9830", value_name = "ADDR")]
    listen: String,

    /// Also speak cuzk's gRPC protocol, at HOST:PORT or unix:///PATH
    #[arg(long, env = "PROOFD_GRPC_LISTEN", value_delimiter = ',', value_name = "ADDR,...")]
    pub grpc_listen: Vec<String>,

    /// Speak gRPC with no token and no TLS, as Curio does, whatever HTTP has
    #[arg(long, env = "PROOFD_GRPC_INSECURE", value_parser = BoolishValueParser::new())]
    grpc_insecure: bool,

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

impl Access {
    pub fn tokens(&self, protocol: Protocol) -> Tokens {
        Tokens::new(if self.is_exempt(protocol) { &[] } else { &self.token })
    }

    fn is_exempt(&self, protocol: Protocol) -> bool {
        protocol == Protocol::Grpc && self.grpc_insecure
    }

    /// The first is for HTTP.
    pub async fn bind(&self) -> Result<Vec<Listener>> {
        let sendable =
            |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.token.iter().all(|token| sendable(token.trim())),
            "a token is empty, or holds a space or a character outside ASCII"
        );
        let tls = self.tls().await?;
        let grpc = self.grpc_listen.iter().map(|address| (Protocol::Grpc, address));
        let bind = |(protocol, address): (Protocol, &String)| {
            let exempt = self.is_exempt(protocol);
            let listener =
                Listener::bind(protocol, address.trim(), tls.as_ref().filter(|_| !exempt))
                    .with_context(|| format!("cannot listen on {address}"))?;
            if (exempt || self.token.is_empty()) && !listener.is_local {
                let way = match protocol {
                    Protocol::Http => "--allow-unauthenticated",
                    Protocol::Grpc => "--grpc-insecure, which Curio needs",
                };
                ensure!(
                    exempt || self.allow_unauthenticated,
                    "{address} is open to the network: set PROOFD_TOKEN, or give {way}"
                );
                warn!("{address} is open to the network, and anyone may use it");
            }
            if protocol == Protocol::Grpc {
                info!("speaking cuzk's protocol on {}", listener.url);
            }
            Ok(listener)
        };
        [(Protocol::Http, &self.listen)].into_iter().chain(grpc).map(bind).collect()
    }

    async fn tls(&self) -> Result<Option<RustlsConfig>> {
        ensure!(
            self.tls_cert.is_some() == self.tls_key.is_some(),
            "--tls-cert and --tls-key go together"
        );
        let (Some(cert), Some(key)) = (&self.tls_cert, &self.tls_key) else { return Ok(None) };
        tls_config(cert, key).await.map(Some)
    }
}
