//! A service of this same program, on a free port, for as long as a command needs it.

use std::{
    io::{BufRead, BufReader},
    path::Path,
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use tempfile::TempDir;
use ureq::tls::RootCerts;
use uuid::Uuid;

use super::{hardware::Hardware, serve::LISTENING};
use crate::client::Client;

pub struct ChildService {
    url: String,
    token: String,
    process: Child,
    _scratch: TempDir,
}

impl ChildService {
    /// Starts a service with `--dev-params`. Without `params_dir`, its keys are deleted when it stops.
    pub fn start(hardware: &Hardware, params_dir: Option<&Path>) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("proofd-").tempdir()?;
        let token = Uuid::new_v4().to_string();
        let process = Command::new(std::env::current_exe()?)
            .args(["serve", "--scratch", "--listen=127.0.0.1:0", "--dev-params", "--data-dir"])
            .arg(scratch.path().join("data"))
            .arg("--params-dir")
            .arg(params_dir.unwrap_or(&scratch.path().join("params")))
            .args(hardware.flags())
            .env("PROOFD_TOKEN", &token)
            .stdout(Stdio::piped())
            .spawn()?;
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
