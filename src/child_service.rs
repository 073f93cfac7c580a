//! A service of this same program, on a free port, for as long as a command needs it.

use std::{
    env,
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use ureq::tls::RootCerts;
use uuid::Uuid;

use crate::{api::LISTENING, client::Client, hardware::Hardware};

pub struct ChildService {
    url: String,
    token: String,
    process: Child,
    _scratch: TempDir,
}

impl ChildService {
    /// Starts a service with `--dev-params`. Without `params_dir`, its keys are deleted when it stops.
    pub fn start(hardware: &Hardware, params_dir: Option<&Path>) -> Result<Self> {
        Self::with(hardware, params_dir, |command| command.arg("--dev-params"))
    }

    /// Starts a service that takes the keys in `params_dir` as the real one would, and logs only errors.
    pub fn for_trial(hardware: &Hardware, params_dir: &Path, dev_params: bool) -> Result<Self> {
        let log = env::var_os("PROOFD_LOG").unwrap_or("error".into());
        let variables = [("PROOFD_DEV_PARAMS", dev_params.to_string().into()), ("PROOFD_LOG", log)];
        Self::with(hardware, Some(params_dir), |command| command.envs(variables))
    }

    fn with(
        hardware: &Hardware,
        params_dir: Option<&Path>,
        amend: impl FnOnce(&mut Command) -> &mut Command,
    ) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("proofd-").tempdir()?;
        let (token, mut command) = (Uuid::new_v4().to_string(), Command::new(env::current_exe()?));
        command
            .args(["serve", "--scratch", "--listen=127.0.0.1:0", "--data-dir"])
            .arg(scratch.path().join("data"))
            .arg("--params-dir")
            .arg(params_dir.unwrap_or(&scratch.path().join("params")))
            .args(hardware.flags())
            .env("PROOFD_TOKEN", &token)
            .stdout(Stdio::piped());
        let process = amend(&mut command).spawn()?;
        let mut service = Self { url: String::new(), token, process, _scratch: scratch };
        let mut line = String::new();
        BufReader::new(service.process.stdout.take().expect("it is piped")).read_line(&mut line)?;
        service.url =
            line.trim().strip_prefix(LISTENING).context("the service did not start")?.into();
        Ok(service)
    }

    pub fn client(&self) -> Result<Client> {
        Client::new(&self.url, Some(&self.token), RootCerts::WebPki)
    }
}

impl Drop for ChildService {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
