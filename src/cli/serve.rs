//! `proofd serve`

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use clap::{ValueEnum, builder::BoolishValueParser};
use futures_util::future::try_join_all;
use tokio::{
    signal::unix::{SignalKind, signal},
    task::JoinHandle,
    time::{Instant, sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{access::Access, params::ParamsDir};
use crate::{
    api::{
        LISTENING, Listener, Protocol, Uploads, grpc,
        http::{self, TraceUrl},
        raise_file_limit,
    },
    exit::Exit,
    filecoin::{Circuit, Kind, SectorSize},
    hardware::{Hardware, Shares},
    keys::{KeyFolder, private_folder, upstream_folder},
    pipeline::{Limits, Service},
    provers::Settings,
    queue::{Postgres, Store},
    telemetry::LogFormat,
    timeline,
    values::duration,
    worker::{Device, Launch, Setup},
};

/// How long a stopping service leaves for its answers about jobs that have just ended.
const LAST_ANSWERS: Duration = Duration::from_secs(1);

/// For this long before a drain runs out, calls on systemd's sockets are left to the next process. The
/// stop would cut off a WinningPoSt that was taken then, and Curio tries one only once.
const HAND_OVER_TIME: Duration = Duration::from_secs(3);

/// The size of tokio's blocking pool. Each thread has a heap that keeps some of what it has freed, so
/// the default of 512 could outgrow a small memory budget.
const BLOCKING_THREADS: usize = 48;

#[derive(clap::Args)]
pub struct Args {
    /// Where jobs, their results and recorded matrices are kept
    #[arg(long, env = "PROOFD_DATA_DIR", default_value = "proofd-data", value_name = "DIR")]
    data_dir: PathBuf,

    #[command(flatten)]
    pub params_dir: ParamsDir,

    /// Accept keys that are not the network's, and generate missing ones. Their proofs are forgeable
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    pub dev_params: bool,

    /// Join the fleet whose queue is in this PostgreSQL database
    #[arg(
        long,
        env = "PROOFD_DATABASE_URL",
        value_name = "URL",
        hide_env_values = true,
        hide_default_value = true
    )]
    database_url: Option<String>,

    /// In a fleet: how long a replica may stay silent before its jobs go to others
    #[arg(long, env = "PROOFD_LEASE", default_value = "30s", value_name = "TIME", value_parser = duration)]
    lease: Duration,

    /// In a fleet: what jobs and the status page call this replica [default: the host's name]
    #[arg(long, env = "PROOFD_REPLICA_NAME", value_name = "NAME")]
    replica_name: Option<String>,

    /// The most jobs that may wait; the last tenth is kept for PoSt
    #[arg(long, env = "PROOFD_MAX_QUEUED", default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_queued: u32,

    /// How long a job can be read after it ends
    #[arg(long, env = "PROOFD_RETENTION", default_value = "24h", value_name = "TIME", value_parser = duration)]
    retention: Duration,

    /// How long running jobs, and PoSts that come meanwhile, get to end after SIGTERM; the rest start over
    #[arg(long, env = "PROOFD_DRAIN_TIMEOUT", default_value = "25s", value_name = "TIME", value_parser = duration)]
    drain_timeout: Duration,

    /// Keys to load before the service is ready, and to keep, such as winning_post:32GiB
    #[arg(long, env = "PROOFD_PRELOAD", value_delimiter = ',', value_name = "KIND:SIZE,...", value_parser = circuit)]
    preload: Vec<Circuit>,

    /// How long any other key, except a WinningPoSt's, stays loaded with no job for it [default: 8s on GPUs, 1h on the CPU or with --gpu-memory-limit all]
    #[arg(long, env = "PROOFD_KEY_IDLE_TIMEOUT", value_name = "TIME", value_parser = duration)]
    key_idle_timeout: Option<Duration>,

    /// How often each prover proves a sample with each WinningPoSt key that is here; 0s is never [default: 3m on GPUs, never on the CPU]
    #[arg(long, env = "PROOFD_CANARY_INTERVAL", value_name = "TIME", value_parser = duration)]
    canary_interval: Option<Duration>,

    /// The TMPDIR of a miner on this machine, whose PoSts get the GPUs while it holds bellman.priority.lock there [default: the temporary folder on GPUs]
    #[arg(long, env = "PROOFD_BELLPERSON_LOCK_DIR", value_name = "DIR")]
    bellperson_lock_dir: Option<PathBuf>,

    /// How long a task may make no progress before its worker is restarted [default: 2m on GPUs, 12h on the CPU]
    #[arg(long, env = "PROOFD_TASK_TIMEOUT", value_name = "TIME", value_parser = duration)]
    task_timeout: Option<Duration>,

    /// How long no prover may be able to start a worker before the service exits, for its supervisor to restart it
    #[arg(long, env = "PROOFD_WORKER_START_TIMEOUT", default_value = "5m", value_name = "TIME", value_parser = duration)]
    worker_start_timeout: Duration,

    /// Print a TIMELINE line on standard error as each stage of a job starts and ends
    #[arg(long, env = "PROOFD_TIMELINE", value_parser = BoolishValueParser::new())]
    timeline: bool,

    /// Where the status page links traces to, such as http://localhost:16686/trace/{trace_id}
    #[arg(long, env = "PROOFD_TRACE_URL", value_name = "URL")]
    trace_url: Option<String>,

    /// For the service that `demo` or `bench` starts: ignore the settings of TLS, preloading, gRPC and the fleet
    #[arg(long, hide = true)]
    pub scratch: bool,

    /// For tests: the provers, counted from 0, that give wrong points
    #[cfg(feature = "fault-injection")]
    #[arg(long, hide = true, value_delimiter = ',')]
    wrong_points: Vec<usize>,

    /// For tests: a folder whose files make provers misbehave
    #[cfg(feature = "fault-injection")]
    #[arg(long, hide = true)]
    prover_faults: Option<PathBuf>,

    /// The largest body, after decompression. A 64 GiB non-interactive PoRep is about 0.9 GB
    #[arg(long, env = "PROOFD_MAX_BODY_SIZE", default_value = "2GiB", value_name = "SIZE")]
    max_body_size: ByteSize,

    /// How long a body may take to arrive
    #[arg(long, env = "PROOFD_UPLOAD_TIMEOUT", default_value = "10m", value_name = "TIME", value_parser = duration)]
    upload_timeout: Duration,

    /// The most bodies that are unpacked or checked at once: for sealing, for large PoSts and for small ones each
    #[arg(long, env = "PROOFD_MAX_UPLOADS", default_value_t = 3, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_uploads: u16,

    #[command(flatten)]
    pub access: Access,

    #[command(flatten)]
    hardware: Hardware,
}

fn circuit(text: &str) -> Result<Circuit> {
    let parsed = text.split_once(':').and_then(|(kind, size)| {
        let kind = Kind::from_str(&kind.trim().replace('-', "_"), true).ok()?;
        Some(Circuit { kind, size: SectorSize::from_str(&size.replace(' ', ""), true).ok()? })
    });
    parsed.context("it is not porep, snap, window_post or winning_post, a colon, and a sector size such as 32GiB")
}

impl Args {
    /// Returns the private folder where upstream's verifier is shown its keys. It first settles the key
    /// folder, whose default comes from the variable that is about to name the private folder instead.
    pub fn verifier_folder(&mut self) -> PathBuf {
        self.params_dir.params_dir.get_or_insert_with(upstream_folder);
        private_folder()
    }

    fn replica_name(&self) -> String {
        let given = self.replica_name.clone().filter(|name| !name.is_empty());
        given.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into())
    }

    fn key_folder(&self) -> PathBuf {
        self.params_dir.params_dir.clone().expect("`verifier_folder` has settled it")
    }

    /// Runs the service until it is stopped. `read_again` gives the access settings as they are at a SIGHUP.
    pub fn run(mut self, log_format: LogFormat, read_again: fn() -> Result<Access>) -> Result<()> {
        if self.scratch {
            (self.preload, self.access.tls_cert, self.access.tls_key) = (Vec::new(), None, None);
            (self.database_url, self.access.grpc_listen) = (None, Vec::new());
        }
        let keys = KeyFolder::at(self.key_folder(), self.dev_params).caching_in(&self.data_dir);
        info!("keys are in {}", keys.dir.display());
        if self.dev_params {
            warn!("--dev-params is on: the network accepts no proof made with a development key");
        }
        ensure!(self.task_timeout != Some(Duration::ZERO), "--task-timeout must be more than zero");
        ensure!(
            !self.worker_start_timeout.is_zero(),
            "--worker-start-timeout must be more than zero"
        );
        ensure!(self.lease >= Duration::from_secs(1), "--lease must be a second or more");
        ensure!(
            self.trace_url.as_ref().is_none_or(|url| url.contains("{trace_id}")),
            "--trace-url needs {{trace_id}} where the id goes"
        );
        raise_file_limit()?;
        if self.timeline {
            timeline::echo();
        }
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(4)
            .max_blocking_threads(BLOCKING_THREADS)
            .enable_all()
            .build()?;
        let served = runtime.block_on(self.serve(keys, log_format, read_again));
        runtime.shutdown_background();
        served
    }

    fn launches(&self, devices: Vec<Device>, log_format: LogFormat) -> Vec<Launch> {
        let log_format = log_format.to_possible_value().expect("no format is hidden");
        #[cfg_attr(not(feature = "fault-injection"), expect(unused_variables))]
        let launch = |(index, device): (usize, Device)| Launch {
            arguments: vec!["worker".into(), format!("--log-format={}", log_format.get_name())],
            setup: Setup {
                device,
                dev_params: self.dev_params,
                params_dir: self.key_folder().into(),
                data_dir: self.data_dir.clone().into(),
                is_restart: false,
                #[cfg(feature = "fault-injection")]
                injected: crate::worker::Injected::new(
                    self.prover_faults.as_deref(),
                    index,
                    self.wrong_points.contains(&index),
                ),
            },
        };
        devices.into_iter().enumerate().map(launch).collect()
    }

    /// Starts the service and binds its listeners. Also returns the bytes of host memory that jobs share.
    async fn start(
        &self,
        keys: KeyFolder,
        log_format: LogFormat,
    ) -> Result<(Arc<Service>, Vec<Listener>, u64)> {
        let fleet = match self.database_url.as_deref().filter(|url| !url.trim().is_empty()) {
            Some(url) => Some(Postgres::connect(url, self.lease, &self.replica_name()).await?),
            None => None,
        };
        let (store, listeners) =
            (Store::open(&self.data_dir, fleet).await?, self.access.bind().await?);
        let Shares { devices, job_bytes, body_bytes } = self.hardware.share(self.dev_params)?;
        info!("jobs share {} of host memory", ByteSize(job_bytes));
        let on_cpu = matches!(devices[0], Device::Cpu { .. });
        let provers = Settings {
            task_timeout: self.task_timeout.unwrap_or(Duration::from_mins(if on_cpu {
                12 * 60
            } else {
                2
            })),
            preload: self.preload.clone(),
            key_idle_timeout: self.key_idle_timeout.unwrap_or(
                match on_cpu || self.hardware.takes_all() {
                    true => Duration::from_hours(1),
                    false => Duration::from_secs(8),
                },
            ),
            lock_dir: self
                .bellperson_lock_dir
                .clone()
                .or_else(|| (!on_cpu).then(std::env::temp_dir)),
        };
        // The service of `demo` or `bench` proves only what it is asked to.
        let canary_interval = self
            .canary_interval
            .unwrap_or(Duration::from_mins(if on_cpu || self.scratch { 0 } else { 3 }));
        let (max_queued, retention) = (self.max_queued as usize, self.retention);
        let limits = Limits {
            job_bytes,
            body_bytes,
            max_queued,
            max_uploads: self.max_uploads.into(),
            retention,
            provers,
            canary_interval,
        };
        let service =
            Service::start(self.launches(devices, log_format), keys, store, limits).await?;
        Ok((service, listeners, job_bytes))
    }

    async fn serve(
        &self,
        keys: KeyFolder,
        log_format: LogFormat,
        read_again: fn() -> Result<Access>,
    ) -> Result<()> {
        // The handlers come first, because as PID 1 a process ignores the signals that it does not handle.
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // The service of `demo` or `bench` leaves SIGHUP unhandled, so that it ends with its terminal.
        let hang_ups = (!self.scratch).then(|| signal(SignalKind::hangup())).transpose()?;
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => "SIGTERM",
                _ = interrupt.recv() => "SIGINT",
            }
        };
        let (service, listeners, job_bytes) = tokio::select! {
            started = self.start(keys, log_format) => started?,
            name = signalled() => {
                info!("stopping on {name}, before it has started");
                return Ok(());
            }
        };
        let uploads = Arc::new(Uploads::new(self.max_body_size.0, self.upload_timeout));
        let traces = TraceUrl(self.trace_url.as_deref().map(Into::into));
        println!("{LISTENING}{}", listeners[0].url);
        let (stop, connections) =
            (CancellationToken::new(), self.access.connection_limits(job_bytes));
        let (credentials, hand_over) = (self.access.credentials(&listeners)?, stop.child_token());
        let has_successor = listeners.iter().any(|listener| listener.outlives_process);
        let servers = listeners.into_iter().map(|listener| {
            let (service, uploads) = (service.clone(), uploads.clone());
            let tokens = credentials.tokens(listener.protocol);
            let router = match listener.protocol {
                Protocol::Http => {
                    let names = self.access.local_names(&listener);
                    http::router(service, tokens, names, uploads, traces.clone())
                }
                Protocol::Grpc => grpc::router(service, tokens, uploads),
            };
            let stop = if listener.outlives_process { &hand_over } else { &stop };
            listener.serve(router, connections, stop.clone())
        });
        let servers = tokio::spawn(try_join_all(servers));
        if let Some(hang_ups) = hang_ups {
            tokio::spawn(credentials.reload_on(hang_ups, read_again));
        }

        let name = tokio::select! {
            name = signalled() => name,
            // No worker can start, as when a container has lost its GPU, which only a new container
            // gets back.
            fault = service.provers.unable_to_start(self.worker_start_timeout) => {
                service.leave().await;
                let limit = self.worker_start_timeout;
                return Err(Exit::Unavailable.with(anyhow!("no worker has been able to start for {limit:?}: {fault}")));
            }
        };
        info!("stopping on {name}, once the running jobs have ended; until then it takes PoSts");
        let drain = async {
            service.drain().await;
            stop.cancel();
            // A request that was under way may still bring a PoSt.
            sleep_while_serving(&servers).await;
            service.drain().await;
        };
        let run_out = async {
            let last = HAND_OVER_TIME.min(self.drain_timeout / 2);
            sleep(self.drain_timeout - last).await;
            if has_successor {
                hand_over.cancel();
                info!("further calls wait in systemd's socket for the next start");
            }
            sleep(last).await;
        };
        tokio::select! {
            () = drain => {}
            () = run_out => warn!("the running jobs will start over"),
            name = signalled() => info!("stopping at once on a further {name}"),
        }
        service.leave().await;
        stop.cancel();
        match timeout(LAST_ANSWERS, servers).await {
            Ok(served) => Ok(served?.map(drop)?),
            Err(_) => Ok(()),
        }
    }
}

/// Returns when the servers have ended, or have had their time for the last answers.
async fn sleep_while_serving<T>(servers: &JoinHandle<T>) {
    let start = Instant::now();
    while !servers.is_finished() && start.elapsed() < LAST_ANSWERS {
        sleep(Duration::from_millis(5)).await;
    }
}
