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
use tracing::warn;
use ureq::http::uri::Authority;

use super::{
    client::Remote,
    exit::Exit,
    output,
    serve::{LISTENING, duration, raise_file_limit},
};
use crate::{
    api::{ConnectionLimits, Listener, Protocol},
    client::Client,
    hosts::lotus::{self, ApiInfo, Description, Miner, Worker},
};

/// The miner closes an idle connection after 90 s, and a call would fail on one that closed under it.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// Connections beyond one for each task.
const SPARE_CONNECTIONS: usize = 256;
/// Answers to the miner are small.
const UNREAD_BYTES: usize = 1 << 20;
/// How long the requests that are under way get once the listener has closed.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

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
    /// Where the miner's calls arrive, or systemd:NAME for a socket that systemd passes
    #[arg(long, default_value = "127.0.0.1:3456", value_name = "IP:PORT", value_parser = listen_address)]
    listen: String,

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

    /// How long a call that the miner awaits may be missing from the data folder, before the miner is told to repeat its task
    #[arg(long, env = "PROOFD_LOST_CALL_TIMEOUT", default_value = "10m", value_name = "TIME", value_parser = duration)]
    lost_call_timeout: Duration,

    #[command(flatten)]
    remote: Remote,
}

fn listen_address(text: &str) -> Result<String> {
    if !text.starts_with("systemd:") {
        text.parse::<SocketAddr>()?;
    }
    Ok(text.into())
}

impl Args {
    pub fn run(self) -> Result<()> {
        let api = self.api_info().map_err(|error| Exit::Usage.with(error))?;
        let (miner, client) = (Miner::new(api), self.remote.client()?);
        raise_file_limit()?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let served = runtime.block_on(self.serve(miner, client));
        runtime.shutdown_background();
        served
    }

    fn api_info(&self) -> Result<ApiInfo> {
        let text = self.miner_api_info.as_deref().context(
            "set MINER_API_INFO to what `lotus-miner auth api-info --perm admin` prints after the =",
        )?;
        text.parse().context("MINER_API_INFO is not TOKEN:ADDRESS")
    }

    fn description(&self, listener: &Listener) -> Result<Description> {
        let bound = listener.url.strip_prefix("http://").and_then(|text| text.parse().ok());
        let address = match (&self.advertise, bound) {
            (Some(address), _) => address.to_string(),
            (None, Some::<SocketAddr>(bound)) if !bound.ip().is_unspecified() => bound.to_string(),
            (None, _) => {
                return Err(Exit::Usage.with(anyhow!(
                    "the miner cannot call {}: give --listen this machine's address, or add --advertise",
                    listener.url
                )));
            }
        };
        let default_name = || format!("proofd@{}", System::host_name().unwrap_or_default());
        Ok(Description {
            url: format!("http://{address}/rpc/v0"),
            name: self.worker_name.clone().unwrap_or_else(default_name),
            max_tasks: self.max_tasks,
        })
    }

    async fn serve(&self, miner: Miner, client: Client) -> Result<()> {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        // The listener comes first, since delivering a stored call brings the miner's next one.
        let listener = Listener::bind(Protocol::Http, &self.listen, None)
            .with_context(|| format!("cannot listen on {}", self.listen))?;
        let worker = Worker::new(self.description(&listener)?, miner, client);
        worker.keep_calls(&self.data_dir)?;
        output::line(format_args!("{LISTENING}{}", listener.url))?;

        let (router, close) = (lotus::router(worker.clone()), CancellationToken::new());
        let most = SPARE_CONNECTIONS + usize::from(self.max_tasks);
        let limits = ConnectionLimits { most, idle_time: IDLE_TIME, unread_bytes: UNREAD_BYTES };
        let mut server = tokio::spawn(listener.serve(router, limits, close.clone()));
        let outcome = tokio::select! {
            refusal = self.until_refused(&worker) => refusal,
            served = &mut server => return Ok(served??),
            () = signalled() => Ok(()),
        };
        tokio::select! {
            () = worker.stop() => {}
            () = signalled() => warn!("stopping at once, for a second signal"),
        }
        close.cancel();
        let _ = timeout(LAST_ANSWERS, server).await;
        outcome
    }

    /// Keeps the worker joined until the miner or the service refuses its token.
    async fn until_refused(&self, worker: &Arc<Worker>) -> Result<()> {
        let (member, watcher, timeout) = (worker.clone(), worker.clone(), self.lost_call_timeout);
        let refusal = tokio::select! {
            refusal = spawn_blocking(move || member.stay_joined(timeout)) => refusal?,
            refusal = spawn_blocking(move || watcher.watch_service()) => refusal?,
        };
        Err(Exit::Unauthorized.with(refusal))
    }
}
