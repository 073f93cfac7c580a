//! The command line.

mod access;
mod bench;
mod bench_queue;
mod child;
mod client;
mod demo;
mod hardware;
mod listen;
mod params;
mod prove;
mod sample;
mod serve;
mod settings;
mod telemetry;
mod timeline;

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, Subcommand};

/// Makes Filecoin's Groth16 proofs on NVIDIA GPUs.
///
/// A setting is a flag, a PROOFD_* variable or a key in the settings file, in that order of
/// precedence. PROOFD_LOG filters the log: `debug` adds the time of each stage.
#[derive(Parser)]
#[command(version)]
struct Cli {
    /// A TOML file of settings, named as their flags are
    #[arg(long, global = true, env = "PROOFD_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,

    /// The form of the log on standard error
    #[arg(
        long,
        global = true,
        env = "PROOFD_LOG_FORMAT",
        value_enum,
        default_value = "text",
        value_name = "FORMAT"
    )]
    log_format: telemetry::LogFormat,

    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run the service
    Serve(serve::Args),
    /// Start the service, post a small job and print its verified proof
    Demo(demo::Args),
    /// Submit a request, show its progress and print the proof in base64
    Prove(prove::Args),
    /// Manage keys
    #[command(subcommand)]
    Params(params::Command),
    /// Print a valid request of any kind and size
    Sample(sample::Args),
    /// Measure throughput, latency and memory through the HTTP API
    Bench(bench::Args),
    /// Measure a fleet's queue in PostgreSQL, with simulated provers
    BenchQueue(bench_queue::Args),
    /// Draw a waterfall of jobs, and report what each GPU waited for
    Timeline(timeline::Args),
    /// Prove for the service that started this process
    #[command(hide = true)]
    Worker,
}

pub fn run() -> Result<()> {
    let cli: Cli = settings::parse()?;
    let _telemetry = telemetry::start(cli.log_format)?;
    #[expect(deprecated, reason = "the post-quantum provider takes minutes to build")]
    rustls::crypto::ring::default_provider().install_default().expect("it is the first");
    match cli.command {
        Command::Serve(args) => args.run(cli.log_format),
        Command::Demo(args) => args.run(),
        Command::Prove(args) => args.run(),
        Command::Params(command) => command.run(),
        Command::Sample(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::BenchQueue(args) => args.run(),
        Command::Timeline(args) => args.run(),
        // SAFETY: the service turns its workers' exporters off, so no thread has started.
        #[allow(unsafe_code)]
        Command::Worker => unsafe { crate::worker::serve() },
    }
}
