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

/// Fails if the proxy variable for this scheme cannot be read, since the client would then go around the
/// proxy. No error quotes a value, which may hold a password.
pub fn check_proxies(scheme: &str) -> Result<()> {
    const SCHEMES: [&str; 6] = ["http", "https", "socks4", "socks4a", "socks5", "socks5h"];
    let names = [scheme, "all"].map(|scheme| format!("{scheme}_proxy"));
    let mut names = names.into_iter().flat_map(|name| [name.to_uppercase(), name]);
    let set =
        names.find_map(|name| Some((env::var(&name).ok().filter(|it| !it.is_empty())?, name)));
    let Some((value, name)) = set else { return Ok(()) };
    let is_proxy = |url: Uri| url.scheme_str().is_none_or(|scheme| SCHEMES.contains(&scheme));
    ensure!(
        value.parse().is_ok_and(is_proxy),
        "{name} is not a proxy's URL, such as http://proxy.example:3128 or socks5h://proxy.example:1080"
    );
    Ok(())
}
