//! The settings file. No error quotes a line or a value of it, since any may hold a secret.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use toml::{Spanned, Value};

use super::{Setting, takes};
use crate::{
    filecoin::{nearest, unmarked},
    secrets::is_name,
};

const SECTIONS: &str = "[named_tokens.NAME] and [miners.NAME]";

#[derive(Default)]
pub struct File {
    pub path: PathBuf,
    /// Each setting's values as a command line would have them, by its flag.
    words: BTreeMap<String, Vec<String>>,
}

impl File {
    pub fn read(path: &Path, settings: &[Setting]) -> Result<Self> {
        let bytes = fs::read(path)?;
        let text = str::from_utf8(unmarked("it", &bytes)?).context("it is not UTF-8")?;
        let table: BTreeMap<Spanned<String>, Value> =
            toml::from_str(text).map_err(|error| syntax_error(text, &error, settings))?;
        let mut words = BTreeMap::new();
        for (key, value) in table {
            let (line, key) = (Place::of(text, key.span().start).line, key.into_inner());
            let Some(setting) = find(settings, &key) else {
                bail!("line {line}: {}", unknown_key(&key, &value, settings));
            };
            let own = words_of(setting, value).with_context(|| format!("line {line}: {key}"))?;
            ensure!(words.insert(setting.flag.into(), own).is_none(), "{key:?} is set twice");
        }
        Ok(Self { path: path.into(), words })
    }

    pub fn get(&self, flag: &str) -> Option<&[String]> {
        self.words.get(flag).map(Vec::as_slice)
    }
}

fn find<'a>(settings: &'a [Setting<'a>], key: &str) -> Option<&'a Setting<'a>> {
    settings.iter().find(|setting| setting.flag == key.replace('_', "-"))
}

struct Place<'a> {
    /// The line's number, counted from 1.
    line: usize,
    /// The text of that line, up to the place.
    start: &'a str,
}

impl<'a> Place<'a> {
    fn of(text: &'a str, offset: usize) -> Self {
        let mut lines = text[..text.floor_char_boundary(offset)].split('\n');
        Self { line: lines.clone().count(), start: lines.next_back().unwrap_or_default() }
    }
}

/// Describes a TOML syntax error by its place, since the error's own text would show the line. The parser's
/// message is made of fixed words, except that it quotes a number that is too large, as a token of digits is.
fn syntax_error(text: &str, error: &toml::de::Error, settings: &[Setting]) -> Error {
    let cause = match error.message() {
        quoting if quoting.starts_with("invalid type") => {
            "the number is too large: put text in quotes"
        }
        fixed => fixed,
    };
    let Some(span) = error.span() else { return anyhow!("{cause}") };
    let Place { line, start } = Place::of(text, span.start);
    let key = text.lines().nth(line - 1).and_then(|line| Some(line.split_once('=')?.0.trim()));
    let key = key.filter(|key| find(settings, key).is_some());
    let setting = key.map(|key| format!(", in {key}")).unwrap_or_default();
    anyhow!("line {line}, column {}{setting}: {cause}", start.chars().count() + 1)
}

fn unknown_key(key: &str, value: &Value, settings: &[Setting]) -> String {
    if value.is_table() {
        let name = if is_name(key) { format!("[{key}]") } else { "it".into() };
        return format!(
            "{name} is a section, and the only ones are {SECTIONS}: remove its heading"
        );
    }
    let flag = key.replace('_', "-").to_lowercase();
    let flags = settings.iter().map(|setting| setting.flag);
    let near = nearest(flag.trim_start_matches("proofd-"), flags);
    let hint = near.map(|near| format!("; did you mean {:?}?", near.replace('-', "_")));
    let name = if is_name(key) { format!("{key:?}") } else { "its key".into() };
    format!("{name} is not a setting{}", hint.unwrap_or_default())
}

fn words_of(setting: &Setting, value: Value) -> Result<Vec<String>> {
    let values = match value {
        Value::Array(values) => values,
        Value::Table(_) if ["named-tokens", "miners"].contains(&setting.flag) => {
            return Ok(vec![value.to_string()]);
        }
        one => vec![one],
    };
    let is_list = setting.arg.get_value_delimiter().is_some();
    ensure!(is_list || values.len() == 1, "it takes one value, and not a list");
    let is_text = takes::<String>(setting.arg) || takes::<PathBuf>(setting.arg);
    let word = |value: Value| match value {
        Value::String(text) => Ok(text),
        Value::Table(_) | Value::Array(_) => {
            bail!("it takes no section or table: the only sections are {SECTIONS}")
        }
        Value::Boolean(_) if is_text || takes::<ByteSize>(setting.arg) => {
            bail!("it is not a switch: give its value in quotes, or leave it out")
        }
        _ if is_text => bail!("it takes text in quotes"),
        other => Ok(other.to_string()),
    };
    values.into_iter().map(word).collect()
}
