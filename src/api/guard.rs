//! Lets a call in, or counts why not.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use tracing::warn;

use super::{error::ApiError, tokens::Tokens};
use crate::{
    pipeline::{Denial, Identity, Metrics, Role, ServiceError},
    queue::name,
};

#[derive(Clone)]
pub struct Guard {
    pub tokens: Tokens,
    pub metrics: Arc<Metrics>,
}

impl Guard {
    /// Whose call it is, if its token has the role that it needs.
    pub fn admit(&self, token: Option<&str>, needed: Role) -> Result<Arc<Identity>, ApiError> {
        let (denial, error) = match (self.tokens.identify(token), token) {
            (Some(identity), _) if identity.role >= needed => return Ok(identity),
            (Some(identity), _) => {
                let [own, needed] = [identity.role, needed].map(name);
                let detail = format!("this call needs the role {needed}, and the token has {own}");
                warn!(caller = identity.name, "denied: {detail}");
                (Denial::Role, ServiceError::Forbidden(detail).into())
            }
            (None, Some(_)) => (
                Denial::WrongToken,
                ApiError::Unauthorized("the bearer token is not one of this service's"),
            ),
            (None, None) => (
                Denial::NoToken,
                ApiError::Unauthorized(
                    "this service needs the header `Authorization: Bearer TOKEN`",
                ),
            ),
        };
        self.metrics.count_denial(denial);
        Err(error)
    }
}

/// What follows `scheme` in the Authorization header.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}
