//! Refuses the calls that a browser makes for a page of another site.
//!
//! Such a page can send a write, whose answer it cannot read. It can also point its own name at this
//! machine (DNS rebinding), and then only the `Host` header tells it from the service's own page.

use std::{net::IpAddr, sync::Arc};

use axum::{
    Router,
    extract::Request,
    http::{header, uri::Authority},
    middleware::{self, Next},
    response::{IntoResponse, Response},
};
use tower_http::csrf::{CsrfLayer, ProtectionError};

use super::{
    error::ApiError,
    guard::{Call, Guard},
};
use crate::pipeline::{DenialReason, ServiceError};

/// The hosts that no other site can point at this machine: addresses, `localhost` and the names under
/// it, and the name that the service was told to listen on.
#[derive(Clone)]
pub struct LocalNames {
    own: Option<Arc<str>>,
}

fn host_of(authority: &[u8]) -> Option<String> {
    let authority = Authority::try_from(authority).ok()?;
    Some(authority.host().trim_matches(['[', ']']).trim_end_matches('.').to_ascii_lowercase())
}

impl LocalNames {
    pub fn of_listener(address: &str) -> Self {
        Self { own: host_of(address.as_bytes()).map(Into::into) }
    }

    fn contains(&self, authority: &[u8]) -> bool {
        host_of(authority).is_some_and(|host| {
            host.parse::<IpAddr>().is_ok()
                || host.rsplit('.').next() == Some("localhost")
                || self.own.as_deref() == Some(&host)
        })
    }
}

/// Refuses cross-site writes. With `names`, also refuses a `Host` outside them while the service has no
/// token.
/// `ProtocolError` is the protocol's form of an error.
pub fn protect<ProtocolError: From<ApiError> + IntoResponse + 'static>(
    router: Router,
    guard: Guard,
    names: Option<LocalNames>,
) -> Router {
    let check = move |request: Request, next: Next| {
        let (guard, call) = (guard.clone(), Call::of(&request));
        let is_foreign = (names.as_ref().zip(request.headers().get(header::HOST))).is_some_and(
            |(names, host)| guard.tokens.is_empty() && !names.contains(host.as_bytes()),
        );
        let deny = move |reason: DenialReason, detail: &str| -> Response {
            let error = guard.deny(&call, reason, None, ServiceError::Forbidden(detail.into()));
            ProtocolError::from(error).into_response()
        };
        async move {
            if is_foreign {
                return deny(
                    DenialReason::ForeignHost,
                    "with no token, this service answers only to localhost or an IP address as Host: \
                     for another name, give it a token or --allow-unauthenticated",
                );
            }
            let response = next.run(request).await;
            match response.extensions().get::<ProtectionError>() {
                Some(_) => {
                    deny(DenialReason::CrossSite, "a page of another site may change nothing here")
                }
                None => response,
            }
        }
    };
    router.layer(CsrfLayer::new()).layer(middleware::from_fn(check))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_names_that_no_other_site_controls_are_local() {
        let names = LocalNames::of_listener("prover-1:9830");
        for host in
            ["127.0.0.1:1", "[::1]:1", "LocalHost", "localhost.:1", "a.localhost", "Prover-1"]
        {
            assert!(names.contains(host.as_bytes()), "{host}");
        }
        for host in ["", "page.example:9830", "localhost.page.example", "127.0.0.1.example", "a b"]
        {
            assert!(!names.contains(host.as_bytes()), "{host}");
        }
    }
}
