//! Bearer tokens.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use blake2b_simd::{Hash, blake2b};

use super::Problem;

/// The digests of the accepted tokens. Two `Hash`es are compared in constant time.
#[derive(Clone)]
pub struct Tokens(Arc<[Hash]>);

impl Tokens {
    /// With none, every request is accepted.
    pub fn new(tokens: &[String]) -> Self {
        Self(tokens.iter().map(|token| blake2b(token.trim().as_bytes())).collect())
    }
}

pub async fn require(
    State(Tokens(tokens)): State<Tokens>,
    request: Request,
    next: Next,
) -> Response {
    let credentials = request.headers().get(header::AUTHORIZATION);
    let bearer = credentials
        .and_then(|value| value.to_str().ok()?.split_once(' '))
        .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"));
    let detail = match bearer.map(|(_, token)| blake2b(token.trim().as_bytes())) {
        given if tokens.is_empty() || given.is_some_and(|given| tokens.contains(&given)) => {
            return next.run(request).await;
        }
        Some(_) => "the bearer token is not one of this service's",
        None => "this service needs the header `Authorization: Bearer TOKEN`",
    };
    let problem = Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail);
    ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response()
}
