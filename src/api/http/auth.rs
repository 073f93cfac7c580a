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

pub async fn require(State(guard): State<Guard>, request: Request, next: Next) -> Response {
    let token = credentials(request.headers(), "bearer").map(Into::into);
    let answer = guard.pass(token, needed_role(&request), request, next).await;
    answer.unwrap_or_else(|error| refusal("Bearer", error))
}

/// Like [`require`], but also takes the token as a Basic password, which a browser prompts for. A browser
/// resends that password whichever site sends it here, so this is only for routes that change nothing.
pub async fn require_in_browser(
    State(guard): State<Guard>,
    request: Request,
    next: Next,
) -> Response {
    let login = credentials(request.headers(), "basic")
        .and_then(|text| String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok());
    let password = login.as_ref().and_then(|login| Some(login.split_once(':')?.1));
    let token = password.or(credentials(request.headers(), "bearer")).map(String::from);
    let challenge = || {
        let error = ApiError::Unauthorized("give any user name, and a token as the password");
        refusal("Basic realm=\"proofd\"", error)
    };
    // Every login starts with a call that has no token, so that is no denial to record.
    if token.is_none() && !guard.tokens.is_empty() {
        return challenge();
    }
    guard.pass(token, Role::Read, request, next).await.unwrap_or_else(|_| challenge())
}
