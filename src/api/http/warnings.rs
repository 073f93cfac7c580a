//! Points out the fields and query parameters that a request has and the service ignores.

use axum::{
    extract::Query,
    http::{HeaderName, Uri, header},
    response::AppendHeaders,
};
use utoipa::IntoParams;

use crate::filecoin::Remarks;

/// `Warning` headers, as Kubernetes sends for the same purpose.
pub type Warnings = AppendHeaders<Vec<(HeaderName, String)>>;

pub fn of(remarks: &Remarks) -> Warnings {
    let warning = |text: String| (header::WARNING, format!("299 proofd \"{text}\""));
    AppendHeaders(remarks.ignored().into_iter().map(warning).collect())
}

pub fn note_query(remarks: &Remarks, uri: &Uri, known: &[&str]) {
    let Query(given) = Query::<Vec<(String, String)>>::try_from_uri(uri).unwrap_or_default();
    for (name, _) in given.iter().filter(|(name, _)| !known.contains(&&**name)) {
        remarks.note_ignored("query parameter", name, known);
    }
}

/// The warnings for a request's query parameters that are not fields of `Known`.
pub fn of_query<Known: IntoParams>(uri: &Uri) -> Warnings {
    let (remarks, known) = (Remarks::default(), Known::into_params(|| None));
    note_query(&remarks, uri, &known.iter().map(|known| &*known.name).collect::<Vec<_>>());
    of(&remarks)
}
