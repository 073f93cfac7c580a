//! Lets a call in, or counts why not.

use std::sync::Arc;

use axum::http::{HeaderMap, header};

use super::{error::ApiError, tokens::Tokens};
use crate::pipeline::{Denial, Metrics};

#[derive(Clone)]
pub struct Guard {
    pub tokens: Tokens,
    pub metrics: Arc<Metrics>,
}

impl Guard {
    pub fn admit(&self, token: Option<&str>) -> Result<(), ApiError> {
        let (denial, detail) = match token {
            given if self.tokens.accept(given) => return Ok(()),
            Some(_) => (Denial::WrongToken, "the bearer token is not one of this service's"),
            None => {
                (Denial::NoToken, "this service needs the header `Authorization: Bearer TOKEN`")
            }
        };
        self.metrics.count_denial(denial);
        Err(ApiError::Unauthorized(detail))
    }
}

/// What follows `scheme` in the Authorization header.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}
