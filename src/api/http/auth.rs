//! Middleware that asks for a token, and gives the handlers its identity.

use axum::{
    extract::{Request, State},
    http::{Method, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use base64::{Engine, prelude::BASE64_STANDARD};

use super::problem::Problem;
use crate::{
    api::{
        error::ApiError,
        guard::{Guard, credentials},
    },
    pipeline::Role,
};

fn refusal(challenge: &'static str, error: ApiError) -> Response {
    ([(header::WWW_AUTHENTICATE, challenge)], Problem::from(error)).into_response()
}

fn needed_role(request: &Request) -> Role {
    match *request.method() {
        Method::GET | Method::HEAD => Role::Read,
        _ if request.uri().path().starts_with("/proofs") => Role::Submit,
        _ => Role::Admin,
    }
}

pub async fn require(State(guard): State<Guard>, mut request: Request, next: Next) -> Response {
    match guard.admit(credentials(request.headers(), "bearer"), needed_role(&request)) {
        Ok(identity) => {
            request.extensions_mut().insert(identity);
            next.run(request).await
        }
        Err(error) => refusal("Bearer", error),
    }
}

/// Also takes the token as a password, which a browser asks for. A browser repeats that for any site
/// that sends it here, so it is only for routes that change nothing.
pub async fn require_in_browser(
    State(guard): State<Guard>,
    mut request: Request,
    next: Next,
) -> Response {
    let login = credentials(request.headers(), "basic")
        .and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let password = login.as_ref().and_then(|login| Some(login.split_once(':')?.1));
    match guard.admit(password.or(credentials(request.headers(), "bearer")), Role::Read) {
        Ok(identity) => {
            request.extensions_mut().insert(identity);
            next.run(request).await
        }
        Err(_) => refusal(
            "Basic realm=\"proofd\"",
            ApiError::Unauthorized("give any user name, and a token as the password"),
        ),
    }
}
