//! The service's systemd unit, on a machine that has it.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use rustix::{
    process::geteuid,
    time::{ClockId, clock_gettime},
};

use crate::cli::settings::SYSTEM_PATH;

const NAME: &str = "proofd.service";
pub const HTTP_SOCKET: &str = "proofd-http.socket";
pub const GRPC_SOCKET: &str = "proofd-grpc.socket";
/// The data folder that the unit's command line names.
pub const DATA_DIR: &str = "/var/lib/proofd";

pub struct Unit {
    user: String,
}

/// Runs a program, and returns what it prints. Fails if the program does.
fn ask(program: &str, arguments: &[&str]) -> Result<String> {
    let output = Command::new(program).args(arguments).stdin(Stdio::null()).output();
    let output = output.with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`{program} {}` failed: {}", arguments.join(" "), said.trim());
    Ok(String::from_utf8_lossy(&output.stdout).trim().into())
}

fn property(name: &str) -> Result<String> {
    ask("systemctl", &["show", "--value", "--property", name, NAME])
}

impl Unit {
    /// Finds the unit, if it reads this settings file and this user can manage it.
    pub fn reading(settings: &Path) -> Option<Self> {
        if settings != Path::new(SYSTEM_PATH) || !geteuid().is_root() {
            return None;
        }
        property("User").ok().filter(|user| !user.is_empty()).map(|user| Self { user })
    }

    /// The first address of one of the service's socket units, in the form that `--grpc-listen` takes.
    pub fn address(&self, socket: &str) -> Option<String> {
        let listed = ask("systemctl", &["show", "--value", "--property", "Listen", socket]).ok()?;
        let address = listed.lines().next()?.strip_suffix(" (Stream)")?;
        Some(format!("{}{address}", if address.starts_with('/') { "unix://" } else { "" }))
    }

    pub fn group(&self) -> Result<u32> {
        Ok(ask("id", &["-g", &self.user])?.parse()?)
    }

    /// Makes the data folder as the unit's first start would, since the service's user cannot.
    pub fn make_data_dir(&self) -> Result<()> {
        if !Path::new(DATA_DIR).exists() {
            let group = self.group()?.to_string();
            ask("install", &["-d", "-m", "700", "-o", &self.user, "-g", &group, DATA_DIR])?;
        }
        Ok(())
    }

    /// A command that runs as the service does, so that it meets the same permissions.
    pub fn command(&self, program: &Path) -> Command {
        let mut command = Command::new("runuser");
        command.args(["-u", &self.user, "--"]).arg(program).current_dir("/");
        command
    }

    /// Starts the service, now and at each boot. A service that has run since before the settings file
    /// was written is restarted.
    pub fn start_with(&self, settings: &Path) -> Result<()> {
        ask("systemctl", &["enable", HTTP_SOCKET, GRPC_SOCKET, NAME])?;
        let started = Duration::from_micros(property("ExecMainStartTimestampMonotonic")?.parse()?);
        let service_age =
            Duration::try_from(clock_gettime(ClockId::Monotonic))?.saturating_sub(started);
        let file_age = fs::metadata(settings)?.modified()?.elapsed().unwrap_or_default();
        ask("systemctl", &[if file_age < service_age { "restart" } else { "start" }, NAME])
            .map(drop)
    }
}
