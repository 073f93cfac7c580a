//! `proofd serve`

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use jiff::SignedDuration;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::{
    hardware::{Hardware, WithBackends},
    params::ParamsDir,
};
use crate::{
    backend::Backend,
    filecoin::KeyFolder,
    http::{self, Tokens, Uploads},
    pipeline::{Limits, Service},
    store::{Job, Store},
};

/// The one line on standard output, followed by the URL.
pub const LISTENING: &str = "listening on ";

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, env = "PROOFD_LISTEN", default_value = "127.0.0.1:9830", value_name = "ADDR")]
    listen: String,

    /// Where jobs, their results and recorded matrices are kept
    #[arg(long, env = "PROOFD_DATA_DIR", default_value = "proofd-data", value_name = "DIR")]
    data_dir: PathBuf,

    #[command(flatten)]
    params_dir: ParamsDir,

    /// Accept keys that are not the network's, and generate missing ones. Their proofs are forgeable
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    dev_params: bool,

    /// The most jobs that may wait; the last tenth is kept for PoSt
    #[arg(long, env = "PROOFD_MAX_QUEUED", default_value_t = 1000, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    max_queued: u32,

    /// How long a job can be read after it ends
    #[arg(long, env = "PROOFD_RETENTION", default_value = "24h", value_name = "TIME", value_parser = duration)]
    retention: Duration,

    /// How long running jobs get to end after SIGTERM; the rest start over at the next start
    #[arg(long, env = "PROOFD_DRAIN_TIMEOUT", default_value = "25s", value_name = "TIME", value_parser = duration)]
    drain_timeout: Duration,

    /// The bearer tokens that clients may use
    #[arg(
        long,
        env = "PROOFD_TOKEN",
        value_delimiter = ',',
        value_name = "TOKEN,...",
        hide_env_values = true,
        hide_default_value = true
    )]
    token: Vec<String>,

    /// Listen beyond loopback with no token
    #[arg(long, env = "PROOFD_ALLOW_UNAUTHENTICATED", value_parser = BoolishValueParser::new())]
    allow_unauthenticated: bool,

    /// The largest body, after decompression. A 64 GiB non-interactive PoRep is about 0.9 GB
    #[arg(long, env = "PROOFD_MAX_BODY_SIZE", default_value = "2GiB", value_name = "SIZE")]
    max_body_size: ByteSize,

    /// How long a body may take to arrive
    #[arg(long, env = "PROOFD_UPLOAD_TIMEOUT", default_value = "10m", value_name = "TIME", value_parser = duration)]
    upload_timeout: Duration,

    /// The most large bodies that arrive at once; others wait their turn
    #[arg(long, env = "PROOFD_MAX_UPLOADS", default_value_t = 16, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    max_uploads: u16,

    #[command(flatten)]
    hardware: Hardware,
}

fn duration(text: &str) -> Result<Duration> {
    let parsed = text.trim().parse::<SignedDuration>().and_then(Duration::try_from);
    parsed.context("it is not a time in hours, minutes or seconds, such as 48h or 90s")
}

struct Server<'a> {
    args: &'a Args,
    keys: KeyFolder,
    listener: std::net::TcpListener,
    store: (Store, Vec<Job>),
}

impl Args {
    pub fn run(self) -> Result<()> {
        let keys =
            self.params_dir.select(self.dev_params).caching_in(self.data_dir.join("matrices"));
        info!("keys are in {}", keys.dir().display());
        if self.dev_params {
            warn!("--dev-params is on: the network accepts no proof made with a development key");
        }
        let (store, listener) = (Store::open(&self.data_dir)?, self.bind()?);
        self.hardware.open(Server { args: &self, keys, listener, store })
    }

    fn bind(&self) -> Result<std::net::TcpListener> {
        let listen = &self.listen;
        let sendable =
            |token: &str| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            self.token.iter().all(|token| sendable(token.trim())),
            "a token is empty, or holds a space or a character outside ASCII"
        );
        let listener = std::net::TcpListener::bind(listen)
            .with_context(|| format!("cannot listen on {listen}"))?;
        if self.token.is_empty() && !listener.local_addr()?.ip().to_canonical().is_loopback() {
            ensure!(
                self.allow_unauthenticated,
                "{listen} is open to the network: set PROOFD_TOKEN, or give --allow-unauthenticated"
            );
            warn!("{listen} is open to the network, and anyone may use it");
        }
        listener.set_nonblocking(true)?;
        Ok(listener)
    }
}

impl WithBackends for Server<'_> {
    fn run<B: Backend>(self, backends: Vec<B>, job_bytes: u64) -> Result<()> {
        for backend in &backends {
            info!(
                "proving on {}, with {} for keys and work",
                backend.describe(),
                ByteSize(backend.capacity())
            );
        }
        info!("jobs share {} of host memory", ByteSize(job_bytes));
        let Self { args, keys, listener, store } = self;
        let limits =
            Limits { job_bytes, max_queued: args.max_queued as usize, retention: args.retention };
        let uploads = Uploads {
            max_bytes: args.max_body_size.0,
            max_time: args.upload_timeout,
            turns: Semaphore::new(args.max_uploads.into()),
        };

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
        let served = runtime.block_on(async {
            let service = Service::start(backends, keys, store, limits)?;
            let router = http::router(service.clone(), Tokens::new(&args.token), uploads);
            let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            let mut signalled = async || tokio::select! {
                _ = terminate.recv() => "SIGTERM",
                _ = interrupt.recv() => "SIGINT",
            };
            println!("{LISTENING}http://{}", listener.local_addr()?);
            let stop = CancellationToken::new();
            let server = axum::serve(TcpListener::from_std(listener)?, router);
            let server = tokio::spawn(server.with_graceful_shutdown(stop.clone().cancelled_owned()).into_future());

            let name = signalled().await;
            info!("stopping on {name}, once the running jobs have ended");
            tokio::select! {
                () = service.drain() => {}
                () = sleep(args.drain_timeout) => warn!("the running jobs are left for the next start"),
                name = signalled() => info!("stopping at once on a further {name}"),
            }
            // Time for the answers about jobs that have just ended.
            stop.cancel();
            let _ = timeout(Duration::from_secs(1), server).await;
            Ok(())
        });
        runtime.shutdown_background();
        served
    }
}
