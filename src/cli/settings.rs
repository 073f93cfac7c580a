//! The settings file. Its values become the flags' defaults, which puts it below flags and variables.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result, ensure};
use clap::{Command, Parser};
use toml::{Table, Value};

pub fn parse<Cli: Parser>() -> Result<Cli> {
    let mut command = Cli::command();
    let early = command.clone().ignore_errors(true).get_matches();
    if let Some(path) = early.get_one::<PathBuf>("config") {
        let apply = |mut command: Command| -> Result<Command> {
            for (key, value) in fs::read_to_string(path)?.parse::<Table>()? {
                let mut known = false;
                command = with_default(command, &key.replace('_', "-"), &words(&value), &mut known);
                ensure!(known, "{key:?} is not a setting");
            }
            Ok(command)
        };
        command =
            apply(command).with_context(|| format!("in the settings file {}", path.display()))?;
    }
    Ok(Cli::from_arg_matches(&command.get_matches())?)
}

fn words(value: &Value) -> Vec<String> {
    match value {
        Value::String(text) => vec![text.clone()],
        Value::Array(values) => values.iter().flat_map(words).collect(),
        other => vec![other.to_string()],
    }
}

/// A setting is a flag that also has a variable.
fn with_default(command: Command, flag: &str, words: &[String], known: &mut bool) -> Command {
    let command = command.mut_args(|arg| {
        let matches = arg.get_long() == Some(flag) && arg.get_env().is_some();
        *known |= matches;
        if matches { arg.default_values(words.to_vec()) } else { arg }
    });
    command.mut_subcommands(|subcommand| with_default(subcommand, flag, words, known))
}
