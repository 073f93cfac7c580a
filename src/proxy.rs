//! The proxy that the environment names for a URL.

use std::env;

use anyhow::{Result, anyhow};
use ureq::{Proxy, http::Uri};

/// The proxy in `http_proxy` or `https_proxy`, by the URL's scheme, or else in `all_proxy`. Left to
/// itself, ureq takes the first of them that is set, whatever the scheme. No error quotes a variable's
/// value, which may hold a password.
pub fn for_url(url: &Uri) -> Result<Option<Proxy>> {
    // ureq reads `no_proxy` only together with a proxy of its own choice.
    if Proxy::try_from_env().is_some_and(|any| any.is_no_proxy(url)) {
        return Ok(None);
    }
    let names = [url.scheme_str().unwrap_or("http"), "all"].map(|scheme| format!("{scheme}_proxy"));
    let mut names = names.into_iter().flat_map(|name| [name.clone(), name.to_uppercase()]);
    let named = names.find_map(|name| {
        env::var(&name).ok().filter(|value| !value.trim().is_empty()).map(|value| (name, value))
    });
    let parse = |(name, value): (String, String)| {
        Proxy::new(value.trim())
            .map_err(|_| anyhow!("{name} is not a proxy's URL, such as http://proxy.example:3128"))
    };
    named.map(parse).transpose()
}
