//! Results on standard output. Unlike `println!`, these do not panic when its reader has gone.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
};

use anyhow::{Error, Result};
use serde::Serialize;

use crate::exit::Exit;

pub fn bytes(bytes: &[u8]) -> Result<()> {
    let mut out = io::stdout();
    out.write_all(bytes).and_then(|()| out.flush()).map_err(|error| match error.kind() {
        ErrorKind::BrokenPipe => Exit::OutputClosed.with(error),
        _ => Error::from(error).context("cannot write to standard output"),
    })
}

pub fn line(text: impl Display) -> Result<()> {
    bytes(format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(serde_json::to_string_pretty(value)?)
}

/// Prints a table whose columns are each as wide as their longest cell. A cell may hold another user's
/// text, so its control characters are escaped.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Result<()> {
    let escape = |c: char| if c.is_control() { c.escape_default().to_string() } else { c.into() };
    let escaped = |cell: &String| cell.chars().map(escape).collect::<String>();
    let rows: Vec<_> = rows.iter().map(|row| row.each_ref().map(escaped)).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0)
    });
    rows.iter().try_for_each(|row| {
        let cells =
            row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", widths[column]));
        line(cells.collect::<String>().trim_end())
    })
}

/// Prints a remark for people on standard error.
pub fn note(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// A variant's name, as `--json` gives it.
pub fn name(variant: impl Serialize) -> String {
    serde_json::to_value(variant).and_then(serde_json::from_value).expect("it is a unit variant")
}
