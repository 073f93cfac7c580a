//! The command line.

mod access;
mod bench;
mod bench_queue;
mod client;
mod demo;
mod doctor;
mod examples;
mod input;
mod jobs;
mod lotus_worker;
mod output;
mod params;
mod pause;
mod processor;
mod prove;
mod report;
mod sample;
mod serve;
mod settings;
mod setup;
mod status;
mod timeline;
mod tokens;

use std::{env, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::{keys::upstream_variables, log, telemetry};

const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), " (", env!("BUILT_FROM"), ")");

/// Makes Filecoin's Groth16 proofs on NVIDIA GPUs.
///
/// A setting is a flag, a PROOFD_* variable or a key in the settings file, in that order of
/// precedence. PROOFD_LOG filters the log: `debug` adds the time of each stage.
#[derive(Parser)]
#[command(version = VERSION, after_help = examples::PROOFD)]
struct Cli {
    /// A TOML file of settings, named as their flags are
    #[arg(long, global = true, env = "PROOFD_CONFIG", display_order = 900, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The form of the log on standard error
    #[arg(
        long,
        global = true,
        env = "PROOFD_LOG_FORMAT",
        display_order = 901,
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
    /// Get the keys, prove a sample of each kind, write the settings, and say how to connect your software
    #[command(after_help = examples::SETUP)]
    Setup(setup::Args),
    /// Run the service
    #[command(after_help = examples::SERVE)]
    Serve(Box<serve::Args>),
    /// Start the service, post a small job and print its verified proof
    Demo(demo::Args),
    /// Submit a request or a C1 output, show its progress and print the proof in base64
    #[command(after_help = examples::PROVE)]
    Prove(prove::Args),
    /// Show a running service's queue, provers, keys and faults
    Status(status::Args),
    /// List a running service's jobs, from the newest
    #[command(after_help = examples::JOBS)]
    Jobs(jobs::List),
    /// Cancel jobs, by their ids or by a filter
    #[command(after_help = examples::CANCEL)]
    Cancel(jobs::Cancel),
    /// Pause sealing, or take a GPU out, in a running service
    #[command(subcommand, after_help = examples::PAUSE)]
    Pause(pause::Target),
    /// Resume sealing, or put a GPU back
    #[command(subcommand)]
    Resume(pause::Target),
    /// Join a lotus-miner as a worker for sealing and PoSts, and prove through a service
    #[command(after_help = examples::LOTUS_WORKER)]
    LotusWorker(Box<lotus_worker::Args>),
    /// Be an external processor of Venus's damocles, and prove through a service
    #[command(after_help = examples::PROCESSOR)]
    Processor(processor::Args),
    /// Fetch, list, verify and make keys
    #[command(subcommand)]
    Params(params::Command),
    /// Check the GPUs, memory, keys and disk, and say what to fix
    #[command(after_help = examples::DOCTOR)]
    Doctor(doctor::Args),
    /// Print a valid request of any kind and size
    #[command(after_help = examples::SAMPLE)]
    Sample(sample::Args),
    /// Measure throughput, latency and memory through the HTTP API
    #[command(after_help = examples::BENCH)]
    Bench(bench::Args),
    /// Measure a fleet's queue in PostgreSQL, with simulated provers
    BenchQueue(bench_queue::Args),
    /// Draw a waterfall of jobs, and report what each GPU waited for
    #[command(after_help = examples::TIMELINE)]
    Timeline(timeline::Args),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Test one device for the `doctor` that started this process
    #[command(hide = true)]
    SelfTest(doctor::SelfTest),
    /// Prove for the service that started this process
    #[command(hide = true)]
    Worker,
}

impl Command {
    /// Whether another `proofd` has started this process.
    fn is_child(&self) -> bool {
        match self {
            Self::Serve(args) => args.scratch,
            other => matches!(other, Self::Worker | Self::SelfTest(_)),
        }
    }

    /// The folder that upstream's crates are to read, and whether they must leave its keys unchecked.
    fn upstream_folder(&mut self) -> (Option<PathBuf>, bool) {
        match self {
            // The service checks its keys against the manifest itself.
            Self::Serve(args) => (Some(args.verifier_folder()), true),
            Self::Setup(args) => (Some(args.key_folder()), false),
            Self::Doctor(args) => (args.params_dir.params_dir.clone(), false),
            Self::Params(command) => (command.params_dir().params_dir.clone(), false),
            _ => (None, false),
        }
    }
}

/// Reads a running service's access settings again, from its settings file as it is now.
fn access_now() -> Result<access::Access> {
    match settings::parse_again::<Cli>()?.command {
        Command::Serve(args) => Ok(args.access),
        _ => unreachable!("the command line has not changed"),
    }
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // clap_complete would offer the hidden commands too.
    let all = Cli::command();
    let mut shown = clap::Command::new("proofd")
        .version(VERSION)
        .args(all.get_arguments().cloned())
        .subcommands(all.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut shown, "proofd", &mut script);
    output::bytes(&script)
}

/// Runs the program.
///
/// # Safety
/// It sets environment variables, so no other thread may be running.
#[allow(unsafe_code)]
pub unsafe fn main() -> ExitCode {
    let outcome = settings::parse().and_then(|mut cli: Cli| {
        let (dir, dev) = cli.command.upstream_folder();
        for (name, value) in upstream_variables(dir.as_deref(), dev) {
            // SAFETY: the caller has started no thread, and parsing the settings starts none.
            unsafe { env::set_var(name, value) };
        }
        run(cli)
    });
    outcome.map_or_else(report::report, |()| ExitCode::SUCCESS)
}

fn run(cli: Cli) -> Result<()> {
    #[expect(deprecated, reason = "the post-quantum provider takes minutes to build")]
    rustls::crypto::ring::default_provider().install_default().expect("it is the first");
    let _log =
        matches!(cli.command, Command::Serve(_) | Command::LotusWorker(_) | Command::Processor(_))
            .then(log::never_block);
    let _telemetry = telemetry::start(cli.log_format)?;
    // A child inherits its variables, and its parent has already warned of any unknown ones.
    if !cli.command.is_child() {
        settings::check_variables(&Cli::command());
    }
    match cli.command {
        Command::Setup(args) => args.run(cli.config, settings::typed::<Cli>),
        Command::Status(args) => args.run(),
        Command::Jobs(args) => args.run(),
        Command::Cancel(args) => args.run(),
        Command::Serve(args) => args.run(cli.log_format, access_now),
        Command::Demo(args) => args.run(),
        Command::Prove(args) => args.run(),
        Command::Pause(target) => target.set_paused(true),
        Command::Resume(target) => target.set_paused(false),
        Command::LotusWorker(args) => args.run(),
        Command::Processor(args) => args.run(),
        Command::Params(command) => command.run(),
        Command::Sample(args) => args.run(),
        Command::Bench(args) => args.run(),
        Command::BenchQueue(args) => args.run(),
        Command::Timeline(args) => args.run(),
        Command::Doctor(args) => args.run(),
        Command::Completions { shell } => completions(shell),
        Command::SelfTest(args) => args.run(),
        Command::Worker => crate::worker::serve(),
    }
}
