//! The routes that supervisors, load balancers and hosts poll. They need no token, disk or database.

use std::sync::Arc;

use axum::extract::{Query, State, rejection::QueryRejection};
use clap::ValueEnum;
use serde::Deserialize;
use utoipa::IntoParams;

use super::problem::Problem;
use crate::{
    filecoin::{Kind, SectorSize},
    pipeline::{ReadyFor, Service},
};

/// Whether the service is up
#[utoipa::path(get, path = "/healthz", responses((status = 200, description = "The service is up", body = str)))]
pub async fn health() -> &'static str {
    "ok\n"
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Question {
    /// A kind of proof, to ask only whether such a job would be accepted and proved, here or in the
    /// fleet. Or `any`, to ask whether this process can prove some job, even with no store or while it
    /// drains.
    #[serde(rename = "for")]
    #[param(pattern = "^(any|porep|snap|window_post|winning_post)$")]
    purpose: Option<String>,
    /// The sector size to ask about, when `for` is a kind. Without this, any size will do.
    #[param(pattern = "^(2KiB|8MiB|512MiB|32GiB|64GiB)$")]
    sector_size: Option<String>,
}

impl TryFrom<Question> for ReadyFor {
    type Error = Problem;

    fn try_from(Question { purpose, sector_size }: Question) -> Result<Self, Problem> {
        let size = sector_size.map(|size| SectorSize::from_str(size.trim(), true)).transpose();
        let size = size.map_err(|_| {
            Problem::malformed("sector_size is not 2KiB, 8MiB, 512MiB, 32GiB or 64GiB".into())
        })?;
        match purpose.as_deref().map(str::trim) {
            None => Ok(Self::Everything),
            Some("any") => Ok(Self::Anything),
            Some(kind) => {
                Kind::from_str(kind, true).map(|kind| Self::Kind(kind, size)).map_err(|_| {
                    Problem::malformed(
                        "for is not any, porep, snap, window_post or winning_post".into(),
                    )
                })
            }
        }
    }
}

/// Whether a job would start without delay
#[utoipa::path(
    get,
    path = "/readyz",
    params(Question),
    responses(
        (status = 200, description = "Such a job would start without delay", body = str),
        (status = 400, description = "A parameter cannot be read", body = Problem, content_type = "application/problem+json"),
        (status = 503, description = "The service is stopping or preloading, a disk or the database has a fault, or it has no prover or no key", body = Problem, content_type = "application/problem+json"),
    )
)]
pub async fn ready(
    State(service): State<Arc<Service>>,
    question: Result<Query<Question>, QueryRejection>,
) -> Result<&'static str, Problem> {
    let Query(question) = question.map_err(|error| Problem::malformed(error.body_text()))?;
    Problem::of_unready(&service, question.try_into()?).map_or(Ok("ok\n"), Err)
}
