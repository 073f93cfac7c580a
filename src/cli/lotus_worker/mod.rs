//! `proofd lotus-worker`

mod miners;

use std::{
    net::SocketAddr,
    path::PathBuf,
    sync::{Arc, atomic::AtomicBool},
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow};
use sysinfo::System;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::mpsc,
    task::JoinSet,
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use tracing::warn;
use ureq::http::uri::Authority;

use self::miners::{Miner, Miners};
use super::{client::Remote, output};
use crate::{
    api::{ConnectionLimits, LISTENING, Listener, Protocol, raise_file_limit},
    client::Client,
    exit::Exit,
    hosts::{
        lotus::{self, Families, POST_PLACES, Settings, Worker},
        retries::spawn,
    },
    values::duration,
};

/// The listener's idle timeout, which outlasts the miner's own 90 s: a call would fail on a connection
/// that closed under it.
const IDLE_TIME: Duration = Duration::from_secs(120);
/// Connections beyond one for each task.
const SPARE_CONNECTIONS: usize = 256;
/// The largest answer, a whole partition of skipped sectors, has about 100 kB.
const UNREAD_BYTES: usize = 64 << 20;
/// How long the requests that are under way get once the listener has closed.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    miners: Miners,

    // This flag has no variable, since PROOFD_LISTEN and the settings file's `listen` are the service's.
    /// Where the miner's calls arrive, or systemd:NAME for a socket that systemd passes
    #[arg(long, default_value = "127.0.0.1:3456", value_name = "IP:PORT", value_parser = listen_address)]
    listen: String,

    /// The address that the miner is told to call [default: that of --listen]
    #[arg(long, env = "PROOFD_ADVERTISE", value_name = "HOST:PORT")]
    advertise: Option<Authority>,

    /// How many sealing tasks a miner may hand over at once
    #[arg(long, env = "PROOFD_MAX_TASKS", default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_tasks: u16,

    /// What the miner lists this worker as [default: proofd@ and the host's name]
    #[arg(long, env = "PROOFD_WORKER_NAME", value_name = "NAME")]
    worker_name: Option<String>,

    /// Where calls for sealing are kept until the miner has their results
    #[arg(long, env = "PROOFD_DATA_DIR", default_value = "proofd-data", value_name = "DIR")]
    data_dir: PathBuf,

    /// How long a call that the miner awaits may be missing from the data folder, before the miner is told to repeat its task
    #[arg(long, env = "PROOFD_LOST_CALL_TIMEOUT", default_value = "10m", value_name = "TIME", value_parser = duration)]
    lost_call_timeout: Duration,

    /// How many of a miner's partitions are read or proved at once; others wait their turn
    #[arg(long, env = "PROOFD_MAX_PARTITIONS", default_value_t = 4, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_partitions: u16,

    /// How many sectors of a partition are read at once; up to four times as many while reads hang
    #[arg(long, env = "PROOFD_PARALLEL_READS", default_value_t = 64, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    parallel_reads: u16,

    /// How long a PoSt waits out trouble of the miner's index, a token or the service [default: 20s for a WinningPoSt, 2m for a WindowPoSt]
    #[arg(long, env = "PROOFD_RETRY_TIMEOUT", value_name = "TIME", value_parser = duration)]
    retry_timeout: Option<Duration>,

    /// How long a PoSt waits for a copy of a sector whose storage gives no answer [default: --retry-timeout, but from 10s to 2m]
    #[arg(long, env = "PROOFD_READ_TIMEOUT", value_name = "TIME", value_parser = duration)]
    read_timeout: Option<Duration>,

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
        let miners = self.miners.read().map_err(|error| Exit::Usage.with(error))?;
        let client = self.remote.client()?;
        raise_file_limit()?;
        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        let served = runtime.block_on(self.serve(miners, client));
        runtime.shutdown_background();
        served
    }

    /// The `HOST:PORT` that miners are told to call.
    fn address(&self, listener: &Listener) -> Result<String> {
        let bound = listener.url.strip_prefix("http://").and_then(|text| text.parse().ok());
        match (&self.advertise, bound) {
            (Some(address), _) => Ok(address.to_string()),
            (None, Some::<SocketAddr>(bound)) if !bound.ip().is_unspecified() => Ok(bound.to_string()),
            (None, _) => Err(Exit::Usage.with(anyhow!(
                "the miner cannot call {}: give --listen this machine's address, or add --advertise",
                listener.url
            ))),
        }
    }

    fn worker(
        &self,
        miner: Miner,
        address: &str,
        client: &Client,
        metrics: &Families,
    ) -> Arc<Worker> {
        let default_name = || format!("proofd@{}", System::host_name().unwrap_or_default());
        let settings = Settings {
            section: miner.section,
            address: address.into(),
            worker_name: self.worker_name.clone().unwrap_or_else(default_name),
            schedulers: miner.schedulers,
            max_tasks: self.max_tasks,
            lost_call_timeout: self.lost_call_timeout,
            max_partitions: self.max_partitions.into(),
            parallel_reads: self.parallel_reads.into(),
            retry_timeout: self.retry_timeout,
            read_timeout: self.read_timeout,
        };
        Worker::new(settings, miner.api, client.clone(), metrics)
    }

    async fn serve(&self, miners: Vec<Miner>, client: Client) -> Result<()> {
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
        let (address, metrics) = (self.address(&listener)?, Families::default());
        let workers: Vec<_> = miners
            .into_iter()
            .map(|miner| self.worker(miner, &address, &client, &metrics))
            .collect();
        workers.iter().try_for_each(|worker| worker.keep_calls(&self.data_dir))?;
        output::line(format_args!("{LISTENING}{}", listener.url))?;

        let (router, close) = (lotus::router(&workers, metrics), CancellationToken::new());
        let tasks = usize::from(self.max_tasks) + 2 * usize::from(POST_PLACES);
        let most = SPARE_CONNECTIONS + workers.len() * tasks;
        let limits = ConnectionLimits { most, idle_time: IDLE_TIME, unread_bytes: UNREAD_BYTES };
        let mut server = tokio::spawn(listener.serve(router, limits, close.clone()));
        let outcome = tokio::select! {
            refusal = until_refused(&workers) => Err(Exit::Unauthorized.with(refusal)),
            served = &mut server => return Ok(served??),
            () = signalled() => Ok(()),
        };
        let stops: JoinSet<()> =
            workers.into_iter().map(|worker| async move { worker.stop().await }).collect();
        tokio::select! {
            _ = stops.join_all() => {}
            () = signalled() => warn!("stopping at once, for a second signal"),
        }
        close.cancel();
        let _ = timeout(LAST_ANSWERS, server).await;
        outcome
    }
}

/// Keeps every session joined, until the service or the only miner refuses its token. If one of several
/// miners refuses, the others must not lose their worker.
async fn until_refused(workers: &[Arc<Worker>]) -> Error {
    let (tell, mut refusals) = mpsc::unbounded_channel();
    let (is_for_one_miner, has_been_ready) = (workers.len() == 1, Arc::new(AtomicBool::new(false)));
    for worker in workers {
        for &scheduler in &worker.settings.schedulers {
            let (member, told) = (worker.clone(), tell.clone());
            spawn("membership", move || {
                drop(told.send(member.stay_joined(scheduler, is_for_one_miner)))
            });
            let (watcher, told, ready) = (worker.clone(), tell.clone(), has_been_ready.clone());
            spawn("watcher", move || drop(told.send(watcher.watch_service(scheduler, &ready))));
        }
    }
    refusals.recv().await.expect("a sender is held here")
}
