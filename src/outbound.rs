//! The HTTP client for servers outside the provider's own machines: gateways, and a collector of spans.

use std::env;

use anyhow::{Result, ensure};
use axum::http::Uri;
use reqwest::{
    Certificate,
    blocking::{Client, ClientBuilder},
};
use webpki_root_certs::TLS_SERVER_ROOT_CERTS;

/// A client that follows the proxy variables. It trusts the system's certificate authorities, and
/// Mozilla's too, since a container may have none. With `authorities`, it trusts those alone.
pub fn client(authorities: Option<Vec<Certificate>>) -> ClientBuilder {
    let builder = Client::builder().user_agent(concat!("proofd/", env!("CARGO_PKG_VERSION")));
    let mozillas = TLS_SERVER_ROOT_CERTS.iter().flat_map(|root| Certificate::from_der(root));
    match authorities {
        Some(authorities) => builder.tls_certs_only(authorities),
        None => builder.tls_certs_merge(mozillas),
    }
}

/// Fails if a proxy variable for this scheme is no URL, since the client would then go around the proxy.
/// No error quotes a value, which may hold a password.
pub fn check_proxies(scheme: &str) -> Result<()> {
    let names = [scheme, "all"].map(|scheme| format!("{scheme}_proxy"));
    for name in names.into_iter().flat_map(|name| [name.to_uppercase(), name]) {
        let value = env::var(&name).unwrap_or_default();
        let is_readable = value.is_empty() || value.parse::<Uri>().is_ok();
        ensure!(is_readable, "{name} is not a proxy's URL, such as http://proxy.example:3128");
    }
    Ok(())
}
