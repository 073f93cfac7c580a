//! clap's errors, with the place that a value came from, and without secrets.

use std::env;

use clap::error::{ContextKind, ContextValue, Error, ErrorKind};

use super::{Setting, file::File};
use crate::secrets::masked_url;

const HIDDEN: &str = "***";

fn command_line() -> Vec<String> {
    env::args_os().map(|word| word.to_string_lossy().into()).collect()
}

fn is_flag_of(setting: &Setting, word: &str) -> bool {
    word.split(['=', ' ', '[']).next().and_then(|flag| flag.strip_prefix("--"))
        == Some(setting.flag)
}

/// Masks a word's URL password, and whatever follows an `=`, as in `PROOFD_TOKEN=...`.
fn masked(word: &str) -> String {
    let word = masked_url(word);
    word.split_once('=').map_or(word.clone(), |(name, _)| format!("{name}={HIDDEN}"))
}

/// Whether a stray word may be a secret, or the rest of one, as in `--token a b` and `--token -a`.
fn follows_secret(word: &str, settings: &[Setting]) -> bool {
    let is_secret = |flag: &str| settings.iter().any(|it| it.is_secret() && is_flag_of(it, flag));
    let words = command_line();
    let Some(place) = words.iter().rposition(|given| given.starts_with(word)) else { return false };
    let last_flag = words[..place].iter().rposition(|given| given.starts_with("--"));
    last_flag.is_some_and(|at| {
        let lacks_value = at + 1 == place && !words[at].contains('=');
        is_secret(&words[at]) && (lacks_value || !word.starts_with("--"))
    })
}

/// Names the variable or the file that a setting's value came from, unless a flag gave it. clap blames
/// the flag for a bad value, wherever the value came from.
fn origin(setting: &Setting, file: &File) -> Option<String> {
    if command_line().iter().any(|word| is_flag_of(setting, word)) {
        return None;
    }
    let variable = env::var_os(setting.variable).map(|_| setting.variable.into());
    let in_file = file.get(setting.flag).map(|_| file.path.display().to_string());
    Some(format!("the value is from {}", variable.or(in_file)?))
}

pub fn amended(mut error: Error, settings: &[Setting], file: &File) -> Error {
    let quoting = match error.kind() {
        ErrorKind::UnknownArgument => ContextKind::InvalidArg,
        ErrorKind::InvalidSubcommand => ContextKind::InvalidSubcommand,
        _ => ContextKind::InvalidValue,
    };
    let Some(word) = error.get(quoting).map(ToString::to_string) else { return error };
    let flag = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let is_value = quoting == ContextKind::InvalidValue;
    let setting = settings.iter().find(|setting| is_value && is_flag_of(setting, &flag));
    let is_secret = match is_value {
        true => setting.is_some_and(Setting::is_secret) && !word.is_empty(),
        false => follows_secret(&word, settings),
    };
    let shown = if is_secret { HIDDEN.into() } else { masked(&word) };
    if shown != word {
        error.insert(quoting, ContextValue::String(shown));
        // A tip may repeat the word.
        error.remove(ContextKind::Suggested);
    }
    if let Some(origin) = setting.and_then(|setting| origin(setting, file)) {
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![origin.into()]));
    }
    error
}

/// Puts clap's error on one line for the log, without its advice to try `--help`.
pub fn in_one_line(error: &Error) -> String {
    let text = error.to_string();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let lines = lines.take_while(|line| !line.contains("--help"));
    let lines = lines.map(|line| line.trim_start_matches("error: ").trim_start_matches("tip: "));
    lines.collect::<Vec<_>>().join("; ")
}
