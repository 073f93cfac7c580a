//! The flags that name a service.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use ureq::tls::{PemItem, RootCerts, parse_pem};

use crate::{api::read_pem, client::Client, exit::Exit};

#[derive(clap::Args)]
pub struct Credentials {
    /// The service's bearer token; of several, the first
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,

    /// For an https URL: the certificates to trust, in PEM [default: Mozilla's roots]
    #[arg(long, env = "PROOFD_CA_CERT", value_name = "FILE")]
    ca_cert: Option<PathBuf>,
}

/// Reads the certificates in a PEM file, ignoring the byte-order mark that some editors add.
fn read_roots(path: &Path) -> Result<RootCerts> {
    let pem = read_pem(path)?;
    let certificates = parse_pem(&pem).filter_map(|item| match item {
        Ok(PemItem::Certificate(certificate)) => Some(certificate),
        _ => None,
    });
    let certificates: Vec<_> = certificates.collect();
    ensure!(!certificates.is_empty(), "{} holds no certificate in PEM", path.display());
    Ok(certificates.into())
}

impl Credentials {
    pub fn client(&self, url: &str) -> Result<Client> {
        let roots = self.ca_cert.as_deref().map_or(Ok(RootCerts::WebPki), read_roots);
        let token = self.token.first().map(String::as_str);
        let client = roots.and_then(|roots| Client::new(url, token, roots));
        client.map_err(|error| Exit::Usage.with(error))
    }
}

#[derive(clap::Args)]
pub struct Remote {
    /// The service
    #[arg(
        long,
        env = "PROOFD_URL",
        default_value = "http://127.0.0.1:9830",
        hide_env_values = true
    )]
    url: String,

    #[command(flatten)]
    credentials: Credentials,
}

impl Remote {
    pub fn client(&self) -> Result<Client> {
        self.credentials.client(&self.url)
    }
}
