//! Bearer tokens.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use blake2b_simd::{Hash, blake2b};

use super::error::ApiError;

/// The digests of the accepted tokens. Two `Hash`es are compared in constant time.
#[derive(Clone)]
pub struct Tokens(Arc<[Hash]>);

impl Tokens {
    /// With no tokens, every request is accepted.
    pub fn new(tokens: &[String]) -> Self {
        Self(tokens.iter().map(|token| blake2b(token.trim().as_bytes())).collect())
    }

    pub fn check(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        match credentials(headers, "bearer") {
            given if self.accept(given) => Ok(()),
            Some(_) => Err(ApiError::Unauthorized("the bearer token is not one of this service's")),
            None => Err(ApiError::Unauthorized(
                "this service needs the header `Authorization: Bearer TOKEN`",
            )),
        }
    }

    pub fn accept(&self, given: Option<&str>) -> bool {
        self.0.is_empty()
            || given.is_some_and(|given| self.0.contains(&blake2b(given.trim().as_bytes())))
    }
}

/// What follows `scheme` in the Authorization header.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}
