//! Bearer tokens.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};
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

    fn accept(&self, given: Option<&str>) -> bool {
        self.0.is_empty()
            || given.is_some_and(|given| self.0.contains(&blake2b(given.trim().as_bytes())))
    }
}

fn credentials<'a>(request: &'a Request, scheme: &str) -> Option<&'a str> {
    let (found, rest) =
        request.headers().get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}

fn refusal(challenge: &'static str, detail: &str) -> Response {
    let problem = Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail);
    ([(header::WWW_AUTHENTICATE, challenge)], problem).into_response()
}

pub async fn require(State(tokens): State<Tokens>, request: Request, next: Next) -> Response {
    match credentials(&request, "bearer") {
        given if tokens.accept(given) => next.run(request).await,
        Some(_) => refusal("Bearer", "the bearer token is not one of this service's"),
        None => refusal("Bearer", "this service needs the header `Authorization: Bearer TOKEN`"),
    }
}

/// Also takes the token as a password, which a browser asks for. A browser repeats that for any site
/// that sends it here, so it is only for routes that change nothing.
pub async fn require_in_browser(
    State(tokens): State<Tokens>,
    request: Request,
    next: Next,
) -> Response {
    let login = credentials(&request, "basic")
        .and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let password = login.as_ref().and_then(|login| Some(login.split_once(':')?.1));
    match tokens.accept(password.or(credentials(&request, "bearer"))) {
        true => next.run(request).await,
        false => {
            refusal("Basic realm=\"proofd\"", "give any user name, and a token as the password")
        }
    }
}
