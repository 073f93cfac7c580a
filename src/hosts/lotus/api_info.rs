//! The value of `MINER_API_INFO`.

use std::str::FromStr;

use anyhow::{Context, Error, Result, bail, ensure};
use multiaddr::{
    Multiaddr,
    Protocol::{Dns, Dns4, Dns6, Https, Ip4, Ip6, Tcp, Tls, Wss},
};
use ureq::http::{HeaderValue, Uri};
use url::{Host, Url};

/// Where a miner's API is, and a token for it.
pub struct ApiInfo {
    pub(super) token: String,
    /// The URL of the miner's JSON-RPC endpoint.
    pub(super) url: String,
}

/// Whether a URL's host means the machine of whoever reads it.
fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Ipv4(ip)) => ip.is_loopback() || ip.is_unspecified(),
        Some(Host::Ipv6(ip)) => ip.is_loopback() || ip.is_unspecified(),
        Some(Host::Domain(name)) => name == "localhost",
        None => false,
    }
}

impl ApiInfo {
    pub fn has_address_of(&self, other: &Self) -> bool {
        self.url == other.url
    }

    /// Turns a storage URL that the miner's index lists into the one that this machine must call.
    ///
    /// By default a miner lists its own storage at 127.0.0.1. From another machine that would send the
    /// token to whatever listens there, so a local host is replaced by the miner's.
    pub(super) fn storage_url(&self, listed: &str) -> String {
        let moved = || {
            let miner = Url::parse(&self.url).ok().filter(|miner| !is_local(miner))?;
            let mut storage = Url::parse(listed).ok().filter(is_local)?;
            storage.set_host(miner.host_str()).ok().map(|()| storage.to_string())
        };
        moved().as_deref().unwrap_or(listed).trim_end_matches('/').into()
    }
}

/// Turns a URL or a multiaddress into an HTTP or HTTPS URL. Lotus serves plain HTTP and WebSockets on
/// one port, so an address of either will do.
fn base_url(address: &str) -> Result<String> {
    if let Some((scheme, rest)) = address.split_once("://") {
        return match scheme {
            "http" | "ws" => Ok(format!("http://{rest}")),
            "https" | "wss" => Ok(format!("https://{rest}")),
            _ => bail!("its URL's scheme is not http, https, ws or wss"),
        };
    }
    const NEITHER: &str =
        "its address is neither a URL nor a multiaddress such as /ip4/10.0.0.1/tcp/2345/http";
    let address: Multiaddr = address.trim_end_matches('/').parse().context(NEITHER)?;
    let [host, Tcp(port), above @ ..] = &address.iter().collect::<Vec<_>>()[..] else {
        bail!(NEITHER)
    };
    let host = match host {
        Ip4(ip) => ip.to_string(),
        Ip6(ip) => format!("[{ip}]"),
        Dns(name) | Dns4(name) | Dns6(name) => name.to_string(),
        _ => bail!(NEITHER),
    };
    let is_tls = above.iter().any(|protocol| matches!(protocol, Tls | Wss(_) | Https));
    Ok(format!("{}://{host}:{port}", if is_tls { "https" } else { "http" }))
}

/// Parses `TOKEN:ADDRESS`, or the first of several with commas between them. No error quotes the text.
impl FromStr for ApiInfo {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let first = text.split(',').next().unwrap_or_default().trim();
        let (token, address) = first
            .split_once(':')
            .filter(|(token, address)| {
                !token.is_empty() && !token.starts_with('/') && !address.starts_with("//")
            })
            .context("it has no token before its address")?;
        ensure!(HeaderValue::from_str(token).is_ok(), "its token holds a control character");
        let url = format!("{}/rpc/v0", base_url(address)?.trim_end_matches('/'));
        url.parse::<Uri>().context("its address is not valid")?;
        Ok(Self { token: token.into(), url })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_a_multiaddress_or_a_url() {
        let cases = [
            ("/ip4/10.0.0.1/tcp/2345/http", "http://10.0.0.1:2345"),
            ("/ip4/10.0.0.1/tcp/2345\n", "http://10.0.0.1:2345"),
            ("/ip4/10.0.0.1/tcp/2345/http/", "http://10.0.0.1:2345"),
            ("/ip6/::1/tcp/2345/http", "http://[::1]:2345"),
            ("/dns/miner.example/tcp/443/wss", "https://miner.example:443"),
            ("/dns4/miner.example/tcp/443/tls/ws", "https://miner.example:443"),
            ("ws://miner.example:2345/", "http://miner.example:2345"),
            ("https://miner.example/f01000,other:/ip4/::/tcp/1", "https://miner.example/f01000"),
        ];
        for (address, base) in cases {
            let ApiInfo { token, url } = format!("a.b.c:{address}").parse().unwrap();
            assert_eq!((&*token, url), ("a.b.c", format!("{base}/rpc/v0")));
        }
    }

    #[test]
    fn loopback_in_the_index_is_the_miners_host() {
        let cases = [
            (
                "/ip4/10.0.0.1/tcp/2345",
                "http://127.0.0.1:2345/remote",
                "http://10.0.0.1:2345/remote",
            ),
            (
                "/ip6/fd00::1/tcp/2345",
                "http://0.0.0.0:3456/remote/",
                "http://[fd00::1]:3456/remote",
            ),
            ("http://miner.example", "http://localhost:1/remote", "http://miner.example:1/remote"),
            (
                "/ip4/10.0.0.1/tcp/2345",
                "http://10.0.0.2:3456/remote",
                "http://10.0.0.2:3456/remote",
            ),
            (
                "/ip4/127.0.0.1/tcp/2345",
                "http://127.0.0.2:3456/remote",
                "http://127.0.0.2:3456/remote",
            ),
        ];
        for (miner, listed, called) in cases {
            let api: ApiInfo = format!("a.b.c:{miner}").parse().unwrap();
            assert_eq!(api.storage_url(listed), called);
        }
    }

    #[test]
    fn an_error_names_the_cause_and_never_the_token() {
        let cases = [
            ("secret", "no token"),
            ("/ip6/::1/tcp/2345/http", "no token"),
            ("http://miner.example:2345", "no token"),
            ("secret:10.0.0.1:2345", "neither a URL nor a multiaddress"),
            ("secret:/ip4/10.0.0.1/tcp/70000", "number too large"),
            ("secret:ftp://miner.example", "scheme"),
            ("secret:/dns/a b/tcp/1", "its address is not valid"),
            ("secret\n.:/ip4/10.0.0.1/tcp/1", "control character"),
        ];
        for (text, cause) in cases {
            let error = format!("{:#}", text.parse::<ApiInfo>().err().unwrap());
            assert!(error.contains(cause) && !error.contains("secret"), "{error}");
        }
    }
}
