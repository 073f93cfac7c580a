//! Lists of SQLite's jobs, which read only the rows that they return.

use anyhow::Result;
use rusqlite::{Connection, params_from_iter, types::Value};
use serde::Serialize;

use super::select;
use crate::{
    filecoin::Subject,
    queue::{
        job::{Job, name},
        store::Filter,
    },
};

/// The columns whose filters many jobs may match. A row takes a page or more, so each of these has an
/// index that also holds the others, and a list with several filters reads that index alone.
const BROAD: [&str; 5] = ["status", "partition_index", "miner_id", "registered_proof", "kind"];

/// Creates the lists' missing indexes. They are caches, and no part of the format: a full disk may have
/// no room for them, and the store must open all the same.
pub fn ensure_indexes(writer: &Connection) -> Result<()> {
    for column in BROAD {
        let others =
            BROAD.into_iter().filter(|&other| other != column).collect::<Vec<_>>().join(", ");
        writer.execute_batch(&format!(
            "CREATE INDEX IF NOT EXISTS jobs_listed_by_{column} ON jobs ({column}, number, {others})
             WHERE {column} IS NOT NULL"
        ))?;
    }
    Ok(())
}

/// A value's JSON text, as `encode` writes it within a job and SQLite's `->` reads it from there.
fn json(value: impl Serialize) -> String {
    serde_json::to_string(&value).expect("it has no map")
}

pub fn page_and_one_more(reader: &Connection, filter: Filter) -> Result<Vec<(i64, Job)>> {
    let miners = filter.miner_texts();
    let Filter { status, kind, subject, last_of_each_miner_among, cursor, limit, .. } = filter;
    let Subject { registered_proof, sector_number, partition_index, request_id } = subject;
    let one = |value: Option<String>| value.map(|value| vec![value]);
    // The most selective first. The first condition that is given picks the index.
    let conditions = [
        ("request_id", one(request_id.map(json))),
        ("sector_number", one(sector_number.map(json))),
        (BROAD[0], one(status.map(name))),
        (BROAD[1], one(partition_index.map(json))),
        (BROAD[2], miners),
        (BROAD[3], one(registered_proof.map(json))),
        (BROAD[4], one(kind.map(name))),
    ];
    let (mut given, mut values) = (String::new(), vec![Value::Integer(cursor.unwrap_or(i64::MAX))]);
    for (column, texts) in
        conditions.into_iter().filter_map(|(column, texts)| Some((column, texts?)))
    {
        // A plus keeps SQLite from using a column's own index.
        let (plus, marks) =
            (if given.is_empty() { "" } else { "+" }, vec!["?"; texts.len()].join(", "));
        given += &format!(" AND {plus}{column} IN ({marks})");
        values.extend(texts.into_iter().map(Value::Text));
    }
    values.push(limit.into());
    let matching = format!("FROM jobs WHERE number <= ?{given} ORDER BY number DESC");
    let numbers = match last_of_each_miner_among {
        None => format!("SELECT number {matching} LIMIT ? + 1"),
        Some(among) => format!(
            "SELECT max(number) FROM (SELECT number, miner_id {matching} LIMIT {among})
             GROUP BY miner_id ORDER BY 1 DESC LIMIT ? + 1"
        ),
    };
    select(
        reader,
        &format!("WHERE number IN ({numbers}) ORDER BY number DESC"),
        params_from_iter(values),
    )
}
