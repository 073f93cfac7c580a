//! The settings file. Its values become the flags' defaults, which puts it below flags and variables.

use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail, ensure};
use clap::{
    Arg, Command, Parser,
    error::{ContextKind, ContextValue},
};
use toml::{Table, Value};
use tracing::warn;

use super::exit::Exit;
use crate::filecoin::{nearest, unmarked};

const PREFIX: &str = "PROOFD_";
/// What the log, the build and the tests read.
const OTHER_VARIABLES: [&str; 3] = ["LOG", "CUDA_ARCHS", "FUZZ_CASES"];

/// Each setting's words, by its flag.
type Settings = BTreeMap<String, Vec<String>>;

/// The settings file that the command line or a variable names, and what it holds.
fn named_file(command: &Command) -> Result<(Option<PathBuf>, Settings)> {
    let early = command.clone().ignore_errors(true).get_matches();
    let path = early.get_one::<PathBuf>("config");
    let file = path.map(|path| {
        read(path, command).with_context(|| format!("in the settings file {}", path.display()))
    });
    Ok((path.cloned(), file.transpose()?.unwrap_or_default()))
}

/// The settings as the file has them now. Unlike [`parse`], it never exits.
pub fn parse_again<Cli: Parser>() -> Result<Cli> {
    let (_, file) = named_file(&Cli::command())?;
    Ok(Cli::from_arg_matches(&with_defaults(Cli::command(), &file).try_get_matches()?)?)
}

pub fn parse<Cli: Parser>() -> Result<Cli> {
    let command = Cli::command();
    let (path, file) = named_file(&command).map_err(|error| Exit::Usage.with(error))?;
    let matches = with_defaults(command.clone(), &file).try_get_matches();
    let matches = matches.unwrap_or_else(|mut error| {
        if let Some(origin) = origin(&error, &command, path.as_deref().map(|path| (path, &file))) {
            error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![origin.into()]));
        }
        error.exit()
    });
    Ok(Cli::from_arg_matches(&matches)?)
}

/// A setting is a flag that also has a variable.
fn settings(command: &Command) -> Vec<(&str, &str)> {
    let own = command.get_arguments().filter_map(|arg| arg.get_long().zip(arg.get_env()?.to_str()));
    own.chain(command.get_subcommands().flat_map(settings)).collect()
}

fn read(path: &Path, command: &Command) -> Result<Settings> {
    let bytes = fs::read(path)?;
    let text = str::from_utf8(unmarked("it", &bytes)?).context("it is not UTF-8")?;
    let flags = || settings(command).into_iter().map(|(flag, _)| flag);
    let mut file = Settings::new();
    for (key, value) in text.parse::<Table>()? {
        let flag = key.replace('_', "-");
        ensure!(
            !value.is_table() || flag == "named-tokens",
            "[{key}] is a section, and the only ones are [named_tokens.NAME]: remove its heading"
        );
        if !flags().any(|known| known == flag) {
            let near = nearest(flag.to_lowercase().trim_start_matches("proofd-"), flags());
            let hint = near.map(|near| format!("; did you mean {:?}?", near.replace('-', "_")));
            bail!("{key:?} is not a setting{}", hint.unwrap_or_default());
        }
        ensure!(file.insert(flag, words(&value)).is_none(), "{key:?} is set twice");
    }
    Ok(file)
}

fn words(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(words).collect(),
        other => vec![other.to_string()],
    }
}

fn with_defaults(command: Command, file: &Settings) -> Command {
    let set = |arg: Arg| match arg.get_env().and(arg.get_long()).and_then(|flag| file.get(flag)) {
        Some(words) => arg.default_values(words.clone()),
        None => arg,
    };
    command.mut_args(set).mut_subcommands(|subcommand| with_defaults(subcommand, file))
}

/// clap blames a flag for a bad value, wherever the value came from.
fn origin(
    error: &clap::Error,
    command: &Command,
    file: Option<(&Path, &Settings)>,
) -> Option<String> {
    let shown =
        error.get(ContextKind::InvalidValue).and(error.get(ContextKind::InvalidArg))?.to_string();
    let given = shown.split(' ').next()?;
    let (flag, variable) =
        settings(command).into_iter().find(|(flag, _)| given.strip_prefix("--") == Some(flag))?;
    if env::args_os().any(|word| word.to_string_lossy().split('=').next() == Some(given)) {
        return None;
    }
    let in_file = file.filter(|(_, file)| file.contains_key(flag)).map(|(path, _)| path.display());
    let source = env::var_os(variable).map(|_| variable.into());
    Some(format!("the value is from {}", source.or(in_file.map(|path| path.to_string()))?))
}

/// What to say of a variable that looks like a setting and is none.
fn complaint(variable: &str, command: &Command) -> Option<String> {
    let name = variable.strip_prefix(PREFIX)?;
    let known = || {
        let variables =
            settings(command).into_iter().filter_map(|(_, name)| name.strip_prefix(PREFIX));
        variables.chain(OTHER_VARIABLES)
    };
    // Kubernetes sets these for each service whose name starts with the program's.
    let injected = name.ends_with("SERVICE_HOST") || name.split('_').any(|word| word == "PORT");
    if injected || name.starts_with("TEST_") || known().any(|known| known == name) {
        return None;
    }
    let hint = nearest(&name.to_uppercase(), known())
        .map(|near| format!("; did you mean {PREFIX}{near}?"));
    Some(format!("{variable} is not a setting{}", hint.unwrap_or_default()))
}

/// Warns of unknown `PROOFD_*` variables. They are no error, since other programs share the environment.
pub fn check_variables(command: &Command) {
    for (variable, _) in env::vars_os() {
        if let Some(complaint) = complaint(&variable.to_string_lossy(), command) {
            warn!("{complaint}");
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn only_variables_that_nothing_reads_or_injects_are_named() {
        let command = crate::cli::Cli::command();
        let of = |name: &str| complaint(&format!("{PREFIX}{name}"), &command);
        let quiet = "URL LOG CUDA_ARCHS GATEWAY SERVICE_HOST SERVICE_PORT SERVICE_PORT_HTTP PORT \
                     PORT_9830_TCP_ADDR POSTGRES_SERVICE_HOST GRPC_PORT_9820_TCP";
        quiet.split(' ').for_each(|name| assert_eq!(of(name), None));
        for (typed, meant) in
            [("PARAM_DIR", "PARAMS_DIR"), ("TOKENS", "TOKEN"), ("listen", "LISTEN")]
        {
            assert!(of(typed).unwrap().ends_with(&format!("did you mean PROOFD_{meant}?")));
        }
        assert_eq!(of("XYZZY").unwrap(), "PROOFD_XYZZY is not a setting");
    }
}
