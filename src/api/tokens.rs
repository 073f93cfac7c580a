//! Bearer tokens.

use std::sync::Arc;

use axum::http::{HeaderMap, header};
use blake2b_simd::{Hash, blake2b};
use parking_lot::RwLock;

use super::error::ApiError;

/// The digests of the accepted tokens. Two `Hash`es are compared in constant time.
#[derive(Clone, Default)]
pub struct Tokens(Arc<RwLock<Vec<Hash>>>);

impl Tokens {
    /// For every clone too. With no tokens, every request is accepted.
    pub fn set(&self, tokens: &[String]) {
        *self.0.write() = tokens.iter().map(|token| blake2b(token.trim().as_bytes())).collect();
    }

    pub fn is_empty(&self) -> bool {
        self.0.read().is_empty()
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
        let digests = self.0.read();
        digests.is_empty()
            || given.is_some_and(|given| digests.contains(&blake2b(given.trim().as_bytes())))
    }
}

/// What follows `scheme` in the Authorization header.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}
