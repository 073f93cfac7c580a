//! Reads the settings from flags, variables and the file. The file's values become the flags' defaults,
//! which puts it below the other two.

mod errors;
mod file;

use std::{any::TypeId, env, path::PathBuf};

use anyhow::{Context, Result, anyhow};
use bytesize::ByteSize;
use clap::{
    Arg, Command, Parser,
    builder::{OsStringValueParser, TypedValueParser},
    parser::ValueSource,
};
use tracing::warn;

use self::file::File;
use crate::{exit::Exit, filecoin::nearest, values};

const PREFIX: &str = "PROOFD_";
/// The `PROOFD_*` variables that are no settings, but that the log, the build and the tests read.
const OTHER_VARIABLES: [&str; 4] = ["LOG", "COMMIT", "CUDA_ARCHS", "FUZZ_CASES"];

/// A flag that also has a variable.
struct Setting<'a> {
    flag: &'a str,
    variable: &'a str,
    arg: &'a Arg,
}

impl Setting<'_> {
    /// A setting that may hold a secret is marked with `hide_env_values`.
    fn is_secret(&self) -> bool {
        self.arg.is_hide_env_values_set()
    }
}

/// The settings of a command and of every command under it.
fn settings(command: &Command) -> Vec<Setting<'_>> {
    let own = command.get_arguments().filter_map(|arg| {
        Some(Setting { flag: arg.get_long()?, variable: arg.get_env()?.to_str()?, arg })
    });
    own.chain(command.get_subcommands().flat_map(settings)).collect()
}

fn takes<T: 'static>(arg: &Arg) -> bool {
    arg.get_value_parser().type_id() == TypeId::of::<T>()
}

/// Has [`values`] read every path, every size and every setting that is text, in place of any parser
/// that the flag names itself.
fn with_parsers(command: Command) -> Command {
    let set = |arg: Arg| {
        if takes::<PathBuf>(&arg) {
            arg.value_parser(OsStringValueParser::new().try_map(values::path))
        } else if takes::<ByteSize>(&arg) {
            arg.value_parser(values::size)
        } else if takes::<String>(&arg) && arg.get_env().is_some() {
            arg.value_parser(values::text)
        } else {
            arg
        }
    };
    command.mut_args(set).mut_subcommands(with_parsers)
}

fn with_defaults(command: Command, file: &File) -> Command {
    let set = |arg: Arg| match arg.get_env().and(arg.get_long()).and_then(|flag| file.get(flag)) {
        Some(words) => arg.default_values(words.to_vec()),
        None => arg,
    };
    command.mut_args(set).mut_subcommands(|subcommand| with_defaults(subcommand, file))
}

/// The settings file that the systemd units read.
pub const SYSTEM_PATH: &str = "/etc/proofd.toml";

/// The settings file that `setup` reads and writes without `--config`.
pub fn default_path() -> PathBuf {
    if rustix::process::geteuid().is_root() { SYSTEM_PATH.into() } else { "proofd.toml".into() }
}

/// The values that the command line or a variable gives one of the command's flags, as they were typed.
pub fn typed<Cli: Parser>(id: &str) -> Vec<String> {
    let matches = Cli::command().ignore_errors(true).get_matches();
    let own = matches.subcommand().map(|(_, own)| own);
    let given = own.filter(|own| own.value_source(id) != Some(ValueSource::DefaultValue));
    let words = given.and_then(|own| own.get_raw(id)).into_iter().flatten();
    words.map(|word| word.to_string_lossy().trim().into()).collect()
}

/// Parses the settings. The outer error is about the file, and the inner about a flag or a value.
fn try_parse<Cli: Parser>() -> Result<Result<Cli, clap::Error>> {
    let command = with_parsers(Cli::command());
    let early = command.clone().ignore_errors(true).get_matches();
    let mut path = early.get_one::<PathBuf>("config").cloned();
    if early.subcommand_name() == Some("setup") {
        // `setup` makes the file if there is none.
        path = Some(path.unwrap_or_else(default_path)).filter(|path| path.exists());
    }
    let file = path.map(|path| {
        File::read(&path, &settings(&command))
            .with_context(|| format!("in the settings file {}", path.display()))
    });
    let file = file.transpose()?.unwrap_or_default();
    let matches = with_defaults(command.clone(), &file).try_get_matches();
    let cli = matches.and_then(|matches| Cli::from_arg_matches(&matches));
    Ok(cli.map_err(|error| errors::amended(error, &settings(&command), &file)))
}

pub fn parse<Cli: Parser>() -> Result<Cli> {
    Ok(try_parse().map_err(|error| Exit::Usage.with(error))?.unwrap_or_else(|error| error.exit()))
}

/// Parses the settings again, with the file as it is now. Unlike [`parse`], it never exits.
pub fn parse_again<Cli: Parser>() -> Result<Cli> {
    try_parse()?.map_err(|error| anyhow!(errors::in_one_line(&error)))
}

/// The warning for a variable that looks like a setting but is not one.
fn complaint(variable: &str, command: &Command) -> Option<String> {
    let name = variable.strip_prefix(PREFIX)?;
    let known = || {
        let variables = settings(command)
            .into_iter()
            .filter_map(|setting| setting.variable.strip_prefix(PREFIX));
        variables.chain(OTHER_VARIABLES)
    };
    // Kubernetes sets such variables for each service whose name starts with the program's.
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
