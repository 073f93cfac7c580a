//! A small proof on one device, from its key to upstream's verdict, in a process of its own: a CUDA
//! error is sticky, and a hung kernel cannot be stopped.

use std::{
    io::{Read, Seek},
    path::Path,
    process::{Command, Stdio},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use wait_timeout::ChildExt;

use crate::{
    backend::{Backend, Memory},
    filecoin::{Circuit, Kind, ProofType, Request, SectorSize, sample::Sample},
    keys::{KeyFolder, KeyStates, upstream_variables},
    standalone::engine,
    worker::{Device, OpenedFor, WithBackend},
};

pub const CIRCUIT: Circuit = Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 };

/// How long a self-test may take. The driver compiles the kernels for a card that is newer than the
/// build, which takes minutes.
const TIME_LIMIT: Duration = Duration::from_secs(600);

/// What the self-test found of a device that has passed it.
#[derive(Deserialize, Serialize)]
pub struct Passed {
    pub name: String,
    pub memory: Memory,
    /// How a GPU adds points, and why.
    pub methods: Option<String>,
    pub seconds: f64,
}

/// The test itself, in the process that [`run`] has started.
pub fn test_here(device: Device, data_dir: &Path) -> Result<Passed> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let mut passed = None;
    let trial =
        Trial { keys: KeyStates::new(KeyFolder::new(true)), methods: None, passed: &mut passed };
    device.open(OpenedFor::Examining { data_dir }, trial)?;
    Ok(passed.expect("a trial that succeeds fills it"))
}

struct Trial<'a> {
    keys: KeyStates,
    methods: Option<String>,
    passed: &'a mut Option<Passed>,
}

impl WithBackend for Trial<'_> {
    fn note_methods(&mut self, choice: String) {
        self.methods = Some(choice);
    }

    fn run<B: Backend>(self, backend: B) -> Result<()> {
        let (name, memory, start) = (backend.describe(), backend.memory(), Instant::now());
        let request = Sample::new(ProofType::current(CIRCUIT), rand::random()).request()?;
        engine(backend).prove(&self.keys, &*Request::parse(&request)?.statement)?;
        let seconds = start.elapsed().as_secs_f64();
        *self.passed = Some(Passed { name, memory, methods: self.methods, seconds });
        Ok(())
    }
}

/// Tests a device in a child process.
pub fn run(device: Device, data_dir: &Path) -> Result<Passed> {
    let scratch = tempfile::Builder::new().prefix("proofd-").tempdir()?;
    let mut errors = tempfile::tempfile()?;
    let mut child = Command::new("/proc/self/exe")
        .args(["self-test", "--", &serde_json::to_string(&device)?])
        .arg(data_dir)
        .envs(upstream_variables(Some(scratch.path()), true))
        .env_remove("PROOFD_CONFIG")
        .envs([("PROOFD_LOG", "off"), ("OTEL_SDK_DISABLED", "true")])
        .stdout(Stdio::piped())
        .stderr(errors.try_clone()?)
        .spawn()?;
    if child.wait_timeout(TIME_LIMIT)?.is_none() {
        child.kill()?;
        bail!("it gave no answer within {TIME_LIMIT:?}");
    }
    let (ended, mut said) = (child.wait_with_output()?, String::new());
    errors.rewind().and_then(|()| errors.read_to_string(&mut said))?;
    match said.trim().strip_prefix("error: ") {
        _ if ended.status.success() => {
            serde_json::from_slice(&ended.stdout).context("it is garbled")
        }
        Some(error) => bail!("{error}"),
        None => bail!("its process ended with {} {}", ended.status, said.trim()),
    }
}
