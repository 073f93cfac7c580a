//! Lets a call in for as long as its token allows it, or records why not.

use std::{net::IpAddr, sync::Arc};

use axum::{
    body::Body,
    extract::Request,
    http::{HeaderMap, header},
    middleware::Next,
    response::Response,
};
use futures_util::StreamExt;
use jiff::Timestamp;

use super::{connections::Connection, error::ApiError, tokens::Tokens};
use crate::{
    pipeline::{Denial, DenialReason, Identity, Protocol, Role, Service, ServiceError},
    queue::name,
};

const NO_TOKEN: &str = "this service needs the header `Authorization: Bearer TOKEN`";
const NO_TOKEN_IN_GRPC: &str = "this service needs a token, as `authorization: Bearer TOKEN`. \
                                Curio cannot send it: for Curio, give the service --grpc-insecure";

/// What the record of a denial shows of a request.
pub struct Call {
    line: String,
    peer: Option<IpAddr>,
}

impl Call {
    pub fn of(request: &Request) -> Self {
        let connection = request.extensions().get::<Arc<Connection>>();
        let line = format!("{:.16} {:.100}", request.method().as_str(), request.uri().path());
        Self { line, peer: connection.and_then(|connection| connection.peer) }
    }
}

#[derive(Clone)]
pub struct Guard {
    pub protocol: Protocol,
    pub tokens: Tokens,
    pub service: Arc<Service>,
}

impl Guard {
    /// Records a denial, and returns its error.
    pub fn deny(
        &self,
        call: &Call,
        reason: DenialReason,
        caller: Option<&str>,
        error: impl Into<ApiError>,
    ) -> ApiError {
        let error = error.into();
        self.service.note_denial(Denial {
            protocol: self.protocol,
            reason,
            caller: caller.map(Into::into),
            count: 1,
            at: Timestamp::now(),
            peer: call.peer,
            call: call.line.clone(),
            detail: error.to_string(),
        });
        error
    }

    /// Returns the caller's identity if its token has the `needed` role, or else records a denial.
    fn admit(
        &self,
        call: &Call,
        token: Option<&str>,
        needed: Role,
    ) -> Result<Arc<Identity>, ApiError> {
        let (reason, detail) = match (self.tokens.identify(token), token, self.protocol) {
            (Some(identity), ..) if identity.role >= needed => return Ok(identity),
            (Some(identity), ..) => {
                let [own, needed] = [identity.role, needed].map(name);
                let detail = format!("this call needs the role {needed}, and the token has {own}");
                let (caller, error) = (identity.name.as_deref(), ServiceError::Forbidden(detail));
                return Err(self.deny(call, DenialReason::Role, caller, error));
            }
            (None, Some(_), _) => {
                (DenialReason::WrongToken, "the bearer token is not one of this service's")
            }
            (None, None, Protocol::Http) => (DenialReason::NoToken, NO_TOKEN),
            (None, None, Protocol::Grpc) => (DenialReason::NoToken, NO_TOKEN_IN_GRPC),
        };
        Err(self.deny(call, reason, None, ApiError::Unauthorized(detail)))
    }

    /// Waits until the tokens no longer allow all that a call was admitted with, and returns the error
    /// for it.
    async fn revocation(
        self,
        call: Call,
        token: Option<String>,
        needed: Role,
        admitted: Arc<Identity>,
    ) -> ApiError {
        let mut changes = self.tokens.changes();
        loop {
            match self.admit(&call, token.as_deref(), needed) {
                Ok(now) if now.has_miners_of(&admitted) => {}
                Ok(now) => {
                    let detail = "the token has lost miners since this call began: repeat it";
                    let error = ServiceError::Forbidden(detail.into());
                    return self.deny(&call, DenialReason::Role, now.name.as_deref(), error);
                }
                Err(error) => return error,
            }
            changes.changed().await.expect("the guard holds the sender");
        }
    }

    /// Passes a request on with its identity. If its token is revoked meanwhile, a call that waits gets
    /// the error that a new one would, and a stream of events ends.
    pub async fn pass(
        self,
        token: Option<String>,
        needed: Role,
        mut request: Request,
        next: Next,
    ) -> Result<Response, ApiError> {
        let call = Call::of(&request);
        let identity = self.admit(&call, token.as_deref(), needed)?;
        request.extensions_mut().insert(identity.clone());
        let mut revoked = Box::pin(self.revocation(call, token, needed, identity));
        let response = tokio::select! {
            biased;
            error = &mut revoked => return Err(error),
            response = next.run(request) => response,
        };
        let content_type = response.headers().get(header::CONTENT_TYPE);
        if content_type.is_none_or(|found| found != "text/event-stream") {
            return Ok(response);
        }
        Ok(response.map(|body| Body::from_stream(body.into_data_stream().take_until(revoked))))
    }
}

/// What follows `scheme` in the Authorization header.
pub fn credentials<'a>(headers: &'a HeaderMap, scheme: &str) -> Option<&'a str> {
    let (found, rest) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    found.eq_ignore_ascii_case(scheme).then_some(rest.trim())
}
