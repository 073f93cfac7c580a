//! Bearer tokens.

use std::sync::Arc;

use axum::{
    extract::{Request, State},
    http::{HeaderMap, StatusCode, header},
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

    pub fn check(&self, headers: &HeaderMap) -> Result<(), Problem> {
        match credentials(headers, "bearer") {
            given if self.accept(given) => Ok(()),
            Some(_) => Err(unauthorized("the bearer token is not one of this service's")),
            None => {
                Err(unauthorized("this service needs the header `Authorization: Bearer TOKEN`"))
            }
        }
    }

    fn accept(&self, given: Option<&str>) -> bool {
        self.0.is_empty()
            || given.is_some_and(|given| self.0.contains(&blake2b(given.trim().as_bytes())))
    }
}

fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}

fn unauthorized(detail: &str) -> Problem {
    Problem::new(StatusCode::UNAUTHORIZED, "unauthorized", detail)
}

fn refusal(challenge: &'static str, problem: Problem) -> Response {
    ([(header::WWW_AUTHENTICATE, challenge)], problem).into_response()
}

pub async fn require(State(tokens): State<Tokens>, request: Request, next: Next) -> Response {
    match tokens.check(request.headers()) {
        Ok(()) => next.run(request).await,
        Err(problem) => refusal("Bearer", problem),
    }
}

/// Also takes the token as a password, which a browser asks for. A browser repeats that for any site
/// that sends it here, so it is only for routes that change nothing.
pub async fn require_in_browser(
    State(tokens): State<Tokens>,
    request: Request,
    next: Next,
) -> Response {
    let login = credentials(request.headers(), "basic")
        .and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let password = login.as_ref().and_then(|login| Some(login.split_once(':')?.1));
    match tokens.accept(password.or(credentials(request.headers(), "bearer"))) {
        true => next.run(request).await,
        false => refusal(
            "Basic realm=\"proofd\"",
            unauthorized("give any user name, and a token as the password"),
        ),
    }
}
