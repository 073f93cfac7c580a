//! The tokens in the settings. No error here quotes one.

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow, bail, ensure};
use toml::{Table, Value};

use crate::{
    filecoin::miner_id,
    pipeline::{Identity, Role},
    secrets::is_name,
    values,
};

const MOST_NAME_BYTES: usize = 64;

/// What people and templates write for "no token". As tokens, they would be the first to be guessed.
const SWITCHES: [&str; 11] =
    ["false", "true", "no", "yes", "off", "on", "none", "null", "nil", "undefined", "disabled"];

fn checked(token: &str) -> Result<String> {
    let token = values::text(token)?;
    ensure!(
        !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()),
        "a token is empty, or holds a space or a character outside ASCII"
    );
    ensure!(
        !SWITCHES.iter().any(|word| token.eq_ignore_ascii_case(word)),
        "it is a word for yes or no, and not a secret: for no token, leave the setting out"
    );
    Ok(token)
}

/// Reads a token's `miners`: a list, or one value that stands for a list.
fn read_miners(miners: Value) -> Result<Vec<u64>> {
    let items = match miners {
        Value::Array(items) => items,
        one => vec![one],
    };
    ensure!(!items.is_empty(), "its miners are empty: for every miner, leave them out");
    let text = |item: &Value| item.as_str().map_or_else(|| item.to_string(), Into::into);
    let list = items.iter().map(text).collect::<Vec<_>>().join(",");
    let ids: Result<_, _> = list.split(',').map(|miner| miner_id(&miner.trim().into())).collect();
    ids.map_err(|_| anyhow!("one of its miners is not a number or an ID address such as f01000"))
}

fn read_entry(name: &str, mut entry: Table) -> Result<(String, Identity)> {
    let [token, role, miners] = ["token", "role", "miners"].map(|field| entry.remove(field));
    if let Some(field) = entry.keys().next() {
        let field = if is_name(field) { format!(" `{field}`") } else { String::new() };
        bail!(
            "it has an unknown field{field}: it takes token, role and miners, and other settings go above the first section"
        );
    }
    let Some(Value::String(token)) = token else { bail!("its token is not in quotes") };
    let role = role.and_then(|role| role.try_into::<Role>().ok());
    let role = role.context("its role is not read, submit or admin")?;
    let miners = miners.map(read_miners).transpose()?;
    Ok((checked(&token).context("its token")?, Identity { name: Some(name.into()), role, miners }))
}

/// Reads each token with its identity. `named` is a TOML table, in braces, of each name's entry.
pub fn read(unnamed: &[String], named: Option<&str>) -> Result<Vec<(String, Identity)>> {
    let full_access = |token: &String| Ok((checked(token)?, Identity::UNNAMED));
    let mut tokens: Vec<_> =
        unnamed.iter().map(full_access).collect::<Result<_>>().context("in the setting token")?;
    let Some(named) = named else { return Ok(tokens) };
    let Ok(Value::Table(named)) = named.trim().parse() else {
        bail!(
            r#"named_tokens is not a TOML table such as {{alice = {{token = "...", role = "read"}}}}"#
        );
    };
    let mut taken: HashSet<String> = tokens.iter().map(|(token, _)| token.clone()).collect();
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-.".contains(&byte);
    for (name, entry) in named {
        // Until these checks have passed, the name may be a token in the wrong place.
        let entry = entry.as_table().filter(|entry| entry.contains_key("token")).context(
            "an entry of named_tokens is not a table of token, role and optionally miners",
        )?;
        ensure!(
            (1..=MOST_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain),
            "in named_tokens, a name has 1 to {MOST_NAME_BYTES} letters, digits, hyphens, underscores and dots"
        );
        let (token, identity) = read_entry(&name, entry.clone())
            .with_context(|| format!("in the named token {name:?}"))?;
        ensure!(taken.insert(token.clone()), "the named token {name:?} is the same as another");
        tokens.push((token, identity));
    }
    Ok(tokens)
}
