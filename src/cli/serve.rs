//! `proofd serve`

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use clap::builder::BoolishValueParser;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
};
use tracing::{info, warn};

use super::{
    hardware::{Hardware, WithBackends},
    params::ParamsDir,
};
use crate::{
    backend::Backend,
    filecoin::KeyFolder,
    http,
    pipeline::{Limits, Service, Spool},
};

/// The one line on standard output, followed by the URL.
pub const LISTENING: &str = "listening on ";

#[derive(clap::Args)]
pub struct Args {
    /// The address to listen on; port 0 picks a free one
    #[arg(long, env = "PROOFD_LISTEN", default_value = "127.0.0.1:9830", value_name = "ADDR")]
    listen: String,

    /// Where requests wait, and recorded matrices are kept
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

    #[command(flatten)]
    hardware: Hardware,
}

struct Server<'a> {
    args: &'a Args,
    keys: KeyFolder,
    spool: Spool,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let keys =
            self.params_dir.select(self.dev_params).caching_in(self.data_dir.join("matrices"));
        info!("keys are in {}", keys.dir().display());
        if self.dev_params {
            warn!("--dev-params is on: the network accepts no proof made with a development key");
        }
        self.hardware.open(Server { args: &self, keys, spool: Spool::open(&self.data_dir)? })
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
        let limits = Limits { job_bytes, max_queued: self.args.max_queued as usize };
        let router = http::router(Service::start(backends, self.keys, self.spool, limits)?);

        let runtime =
            tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build()?;
        let served = runtime.block_on(async {
            let listen = &self.args.listen;
            let listener = TcpListener::bind(listen)
                .await
                .with_context(|| format!("cannot listen on {listen}"))?;
            let address: SocketAddr = listener.local_addr()?;
            if !address.ip().is_loopback() {
                warn!("{address} is open to the network, and the API has no authentication");
            }
            let (mut terminate, mut interrupt) =
                (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
            println!("{LISTENING}http://{address}");
            tokio::select! {
                served = axum::serve(listener, router) => served?,
                _ = terminate.recv() => info!("stopping on SIGTERM"),
                _ = interrupt.recv() => info!("stopping on SIGINT"),
            }
            Ok(())
        });
        runtime.shutdown_background();
        served
    }
}
