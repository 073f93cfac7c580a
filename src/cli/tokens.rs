//! The tokens in the settings. No error here quotes one.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::Deserialize;
use toml::Value;

use crate::{
    filecoin::miner_id,
    pipeline::{Identity, Role},
};

const MOST_NAME_BYTES: usize = 64;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    /// Not a `String`, since serde's error would quote one of another type.
    token: Value,
    role: Role,
    miners: Option<Vec<serde_json::Value>>,
}

fn check_sendable(token: &str) -> Result<()> {
    ensure!(
        !token.trim().is_empty() && token.trim().bytes().all(|byte| byte.is_ascii_graphic()),
        "a token is empty, or holds a space or a character outside ASCII"
    );
    Ok(())
}

fn read_entry(name: &str, entry: Value) -> Result<(String, Identity)> {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    ensure!(
        (1..=MOST_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain),
        "a name has 1 to {MOST_NAME_BYTES} letters, digits, hyphens, underscores and dots"
    );
    ensure!(entry.is_table(), "it is not a table of token, role and optionally miners");
    let Entry { token, role, miners } =
        entry.try_into().map_err(|error: toml::de::Error| anyhow!("{}", error.message()))?;
    let Value::String(token) = token else { bail!("its token is not in quotes") };
    check_sendable(&token)?;
    ensure!(
        miners.as_ref().is_none_or(|miners| !miners.is_empty()),
        "its miners are empty: for every miner, leave them out"
    );
    let miners = miners.map(|miners| miners.iter().map(miner_id).collect()).transpose()?;
    Ok((token, Identity { name: Some(name.into()), role, miners }))
}

/// Each token with its identity. `named` is a TOML table, in braces, of each name's entry.
pub fn read(unnamed: &[String], named: Option<&str>) -> Result<Vec<(String, Identity)>> {
    unnamed.iter().try_for_each(|token| check_sendable(token))?;
    let mut tokens: Vec<_> =
        unnamed.iter().map(|token| (token.clone(), Identity::UNNAMED)).collect();
    let Some(named) = named else { return Ok(tokens) };
    let Ok(Value::Table(named)) = named.trim().parse() else {
        bail!(
            r#"named_tokens is not a TOML table such as {{alice = {{token = "...", role = "read"}}}}"#
        );
    };
    let mut taken: HashSet<String> = unnamed.iter().map(|token| token.trim().into()).collect();
    for (name, entry) in named {
        let (token, identity) =
            read_entry(&name, entry).with_context(|| format!("in the named token {name:?}"))?;
        ensure!(
            taken.insert(token.trim().into()),
            "the named token {name:?} is the same as another"
        );
        tokens.push((token, identity));
    }
    Ok(tokens)
}
