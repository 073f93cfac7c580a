//! Where the service listens, and who may use it.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use axum_server::tls_rustls::RustlsConfig;
use clap::builder::BoolishValueParser;
use rustix::process::{Resource, getrlimit};
use tokio::signal::unix::Signal;
use tracing::{info, warn};

use super::tokens;
use crate::{
    api::{ConnectionLimits, Listener, ListenerTls, LocalNames, Protocol, Tokens, tls_config},
    exit::Exit,
    pipeline::Identity,
    secrets::masked_url,
    values::{self, duration},
};

/// The open files that one connection may hold: its socket twice, and an upload.
const FILES_PER_CONNECTION: u64 = 3;

#[derive(clap::Args)]
#[command(next_help_heading = "Access")]
pub struct Access {
    /// The address to listen on, or systemd:NAME for a socket from systemd; port 0 picks a free one
    #[arg(long, env = "PROOFD_LISTEN", default_value = "127.0.0.1:9830", value_name = "ADDR")]
    listen: String,

    /// Also speak cuzk's gRPC protocol, at HOST:PORT, unix:///PATH or systemd:NAME
    #[arg(long, env = "PROOFD_GRPC_LISTEN", value_delimiter = ',', value_name = "ADDR,...")]
    pub grpc_listen: Vec<String>,

    /// Speak gRPC with no token and no TLS, as Curio needs; with =false, it has those of HTTP. With a token or TLS, one of the two must be given
    #[arg(
        long,
        env = "PROOFD_GRPC_INSECURE",
        num_args = 0..=1,
        require_equals = true,
        default_missing_value = "true",
        value_name = "BOOL",
        hide_possible_values = true,
        value_parser = BoolishValueParser::new()
    )]
    grpc_insecure: Option<bool>,

    /// The bearer tokens that give full access
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        value_name = "TOKEN,...",
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,

    /// Tokens with a name, a role and optionally miners, as a TOML table; in the file, sections
    #[arg(
        long,
        env = "PROOFD_NAMED_TOKENS",
        value_name = "TABLE",
        hide_env_values = true,
        hide_default_value = true
    )]
    named_tokens: Option<String>,

    /// With no token, listen beyond loopback, and answer to any host name
    #[arg(long, env = "PROOFD_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    allow_unauthenticated: bool,

    /// Speak TLS, with this chain of certificates in PEM
    #[arg(long, env = "PROOFD_TLS_CERT", value_name = "FILE")]
    pub tls_cert: Option<PathBuf>,

    /// Its private key, in PEM
    #[arg(long, env = "PROOFD_TLS_KEY", value_name = "FILE")]
    pub tls_key: Option<PathBuf>,

    /// The most connections on each address; the least busy one is closed for a new one [default: 1024 to 16384, by the memory]
    #[arg(long, env = "PROOFD_MAX_CONNECTIONS", value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_connections: Option<u32>,

    /// How long a connection may have no request under way
    #[arg(long, env = "PROOFD_IDLE_TIMEOUT", default_value = "2m", value_name = "TIME", value_parser = duration)]
    idle_timeout: Duration,
}

/// The tokens and the certificate, which a running service can replace.
pub struct Credentials {
    http_tokens: Tokens,
    /// `None` with no gRPC listener.
    grpc_tokens: Option<Tokens>,
    tls: Vec<ListenerTls>,
    /// Whether gRPC started with TLS, if its listeners could have had that.
    grpc_has_tls: Option<bool>,
}

impl Credentials {
    /// At each signal, takes the tokens and the certificate of the settings that `read_again` gives.
    pub async fn reload_on(self, mut hang_ups: Signal, read_again: fn() -> Result<Access>) {
        while hang_ups.recv().await.is_some() {
            let reloaded = match read_again() {
                Ok(access) => self.replace(&access).await,
                Err(error) => Err(error),
            };
            match reloaded {
                Ok(()) => info!("read the tokens and the certificate again, on SIGHUP"),
                Err(error) => warn!("the tokens and the certificate stay as they were: {error:#}"),
            }
        }
    }

    pub fn tokens(&self, protocol: Protocol) -> Tokens {
        match protocol {
            Protocol::Http => self.http_tokens.clone(),
            Protocol::Grpc => self.grpc_tokens.clone().expect("it has a gRPC listener"),
        }
    }

    /// Takes the tokens and the certificate from new settings: both, or after an error neither.
    async fn replace(&self, access: &Access) -> Result<()> {
        let tokens = access.read_tokens()?;
        ensure!(self.http_tokens.is_empty() || !tokens.is_empty(), "no token would be left");
        if self.grpc_tokens.is_some() && !tokens.is_empty() {
            access.ensure_grpc_choice("a token")?;
        }
        ensure!(
            self.grpc_has_tls.is_none_or(|has_tls| has_tls != access.is_exempt(Protocol::Grpc)),
            "grpc_insecure also turns gRPC's TLS on or off, so changing it needs a restart"
        );
        if !self.tls.is_empty() {
            let config = access.tls().await?.context("no certificate would be left")?;
            self.tls.iter().for_each(|listener| listener.replace(&config));
        }
        self.set_tokens(access, tokens);
        Ok(())
    }

    fn set_tokens(&self, access: &Access, tokens: Vec<(String, Identity)>) {
        if let Some(own) = &self.grpc_tokens {
            let is_exempt = access.is_exempt(Protocol::Grpc);
            if is_exempt && !own.is_empty() {
                warn!("with grpc_insecure, gRPC no longer asks for a token");
            }
            own.set(if is_exempt { Vec::new() } else { tokens.clone() });
        }
        self.http_tokens.set(tokens);
    }
}

/// Returns the address with any unix socket's path expanded, as other paths in the settings are.
fn with_socket_path(address: &str) -> Result<String> {
    let Some(path) = address.strip_prefix("unix:") else { return Ok(address.into()) };
    let path = values::path(path.strip_prefix("//").unwrap_or(path).into())?;
    Ok(format!("unix://{}", path.display()))
}

impl Access {
    pub fn credentials(&self, listeners: &[Listener]) -> Result<Credentials> {
        let grpc = || listeners.iter().filter(|listener| listener.protocol == Protocol::Grpc);
        let could_have_tls = self.tls_cert.is_some() && grpc().any(Listener::is_tcp);
        let credentials = Credentials {
            http_tokens: Tokens::default(),
            grpc_tokens: grpc().next().map(|_| Tokens::default()),
            tls: listeners.iter().filter_map(Listener::tls).collect(),
            grpc_has_tls: could_have_tls.then(|| !self.is_exempt(Protocol::Grpc)),
        };
        credentials.set_tokens(self, self.read_tokens()?);
        Ok(credentials)
    }

    /// The only host names that a listener answers to while there is no token, or `None` if it answers
    /// to any. With TLS, a browser checks the host against the certificate.
    pub fn local_names(&self, listener: &Listener) -> Option<LocalNames> {
        let is_limited =
            listener.is_tcp() && listener.tls().is_none() && !self.allow_unauthenticated;
        is_limited.then(|| LocalNames::of_listener(&self.listen))
    }

    /// Fails unless the operator has set `--grpc-insecure` one way or the other. Curio speaks gRPC with
    /// neither a token nor TLS. So giving gRPC those of HTTP would shut Curio out, and not giving them
    /// would leave a way in that the operator may not expect.
    fn ensure_grpc_choice(&self, protection: &str) -> Result<()> {
        self.grpc_insecure.map(drop).ok_or_else(|| {
            Exit::Usage.with(anyhow!(
                "there is {protection} and a gRPC listener, so choose for gRPC. For Curio, which has neither \
                 tokens nor TLS, give --grpc-insecure (in the settings file, grpc_insecure = true), and let only \
                 Curio reach that address. To guard gRPC as HTTP is, give --grpc-insecure=false"
            ))
        })
    }

    /// The limits on each listener's connections. By default there is a connection for each MiB that
    /// jobs share. All connections together get at most half of the open files.
    pub fn connection_limits(&self, job_bytes: u64) -> ConnectionLimits {
        let wanted = self.max_connections.map_or((job_bytes >> 20).clamp(1024, 16384), u64::from);
        let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let each = files / 2 / FILES_PER_CONNECTION / (1 + self.grpc_listen.len() as u64);
        let most = each.clamp(1, wanted) as usize;
        if each < wanted {
            warn!("with at most {files} open files, each address takes {most} connections");
        }
        let unread_bytes = (job_bytes / 8).min(256 << 20) as usize;
        ConnectionLimits { most, idle_time: self.idle_timeout, unread_bytes }
    }

    fn is_exempt(&self, protocol: Protocol) -> bool {
        protocol == Protocol::Grpc && self.grpc_insecure == Some(true)
    }

    fn read_tokens(&self) -> Result<Vec<(String, Identity)>> {
        tokens::read(&self.token, self.named_tokens.as_deref())
            .map_err(|error| Exit::Usage.with(error))
    }

    /// Binds every listener. The first in the list is the one for HTTP.
    pub async fn bind(&self) -> Result<Vec<Listener>> {
        let is_open = self.read_tokens()?.is_empty();
        let tls = self.tls().await?;
        let grpc = self.grpc_listen.iter().map(|address| (Protocol::Grpc, address));
        let bind = |(protocol, address): (Protocol, &String)| {
            let exempt = self.is_exempt(protocol);
            let tls = tls.as_ref().filter(|_| !exempt);
            let listener = with_socket_path(address)
                .and_then(|address| Ok(Listener::bind(protocol, &address, tls)?))
                .with_context(|| format!("cannot listen on {}", masked_url(address)))?;
            if protocol == Protocol::Grpc && (!is_open || listener.tls().is_some()) {
                self.ensure_grpc_choice(if is_open { "a certificate" } else { "a token" })?;
            }
            if (exempt || is_open) && !listener.is_local {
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
