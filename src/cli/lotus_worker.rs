//! `proofd lotus-worker`

use std::{net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use sysinfo::System;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use ureq::http::uri::Authority;
use uuid::Uuid;

use super::{client::Remote, exit::Exit, output, serve::LISTENING};
use crate::{
    api::{ConnectionLimits, Listener, Protocol},
    hosts::lotus::{self, ApiInfo, CallFolder, Miner, Worker},
};

/// The miner closes an idle connection after 90 s, and a call would fail on one that closed under it.
const CONNECTIONS: ConnectionLimits =
    ConnectionLimits { most: 256, idle_time: Duration::from_secs(120), unread_bytes: 1 << 20 };
/// How long the calls that are arriving get at a stop.
const LAST_CALLS: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub struct Args {
    /// The miner's admin token and address, as `lotus-miner auth api-info --perm admin` prints them
    #[arg(
        long,
        env = "MINER_API_INFO",
        value_name = "TOKEN:ADDRESS",
        hide_env_values = true,
        hide_default_value = true
    )]
    miner_api_info: Option<String>,

    // It has no variable, since PROOFD_LISTEN and the settings file's `listen` are the service's.
    /// Where the miner's calls arrive
    #[arg(long, default_value = "127.0.0.1:3456", value_name = "IP:PORT")]
    listen: SocketAddr,

    /// The address that the miner is told to call [default: that of --listen]
    #[arg(long, env = "PROOFD_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<Authority>,

    /// How many tasks the miner may hand over at once
    #[arg(long, env = "PROOFD_MAX_TASKS", default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_tasks: u16,

    /// What the miner lists this worker as [default: proofd@ and the host's name]
    #[arg(long, env = "PROOFD_WORKER_NAME", value_name = "NAME")]
    worker_name: Option<String>,

    /// Where calls are kept until the miner has their results
    #[arg(long, env = "PROOFD_DATA_DIR", default_value = "proofd-data", value_name = "DIR")]
    data_dir: PathBuf,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let api = self.api_info().map_err(|error| Exit::Usage.with(error))?;
        if self.listen.ip().is_unspecified() && self.advertise.is_none() {
            return Err(Exit::Usage.with(anyhow!(
                "the miner cannot call {}: give --listen this machine's address, or add --advertise",
                self.listen
            )));
        }
        let default_name = || format!("proofd@{}", System::host_name().unwrap_or_default());
        let worker = Worker {
            miner: Miner::new(api),
            service: self.remote.client()?.into(),
            calls: CallFolder::open(&self.data_dir)?,
            name: self.worker_name.clone().unwrap_or_else(default_name),
            max_tasks: self.max_tasks,
            session: Uuid::new_v4(),
        };
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let served = runtime.block_on(self.serve(worker.into()));
        runtime.shutdown_background();
        served
    }

    /// clap would quote a value that it cannot parse, with its token.
    fn api_info(&self) -> Result<ApiInfo> {
        let text = self.miner_api_info.as_deref().context(
            "set MINER_API_INFO to what `lotus-miner auth api-info --perm admin` prints after the =",
        )?;
        text.parse().context("MINER_API_INFO is not TOKEN:ADDRESS")
    }

    async fn serve(&self, worker: Arc<Worker>) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let listener = Listener::bind(Protocol::Http, &self.listen.to_string(), None)
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        let url = match &self.advertise {
            Some(address) => format!("http://{address}/rpc/v0"),
            None => format!("{}/rpc/v0", listener.url),
        };
        worker.resume().context("cannot resume the stored calls")?;
        output::line(format_args!("{LISTENING}{}", listener.url))?;

        let stop = CancellationToken::new();
        let router = lotus::router(worker.clone());
        let mut server = tokio::spawn(listener.serve(router, CONNECTIONS, stop.clone()));
        tokio::select! {
            refusal = spawn_blocking(move || worker.stay_joined(&url)) => {
                return Err(Exit::Unauthorized.with(refusal?));
            }
            served = &mut server => return Ok(served??),
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        stop.cancel();
        let _ = timeout(LAST_CALLS, server).await;
        Ok(())
    }
}
