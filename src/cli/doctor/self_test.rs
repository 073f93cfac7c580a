//! A small proof on one device, from its key to upstream's verdict, in a process of its own: a CUDA
//! error is sticky, and a hung kernel cannot be stopped.

use std::{
    io::{Read, Seek},
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rand::rngs::OsRng;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use super::needs::Needs;
use crate::{
    backend::{Backend, Demand},
    cli::{output, params::ParamsDir},
    filecoin::{Circuit, KeyFolder, Kind, ProofType, Request, SectorSize, sample::Sample},
    groth16::{Blinding, Stopwatch},
    worker::{Device, WithBackend},
};

pub const CIRCUIT: Circuit = Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 };

/// The driver compiles the kernels for a card that is newer than the build, which takes minutes.
const TIME_LIMIT: Duration = Duration::from_secs(600);

#[derive(Deserialize, Serialize)]
struct Order {
    device: Device,
    scratch: PathBuf,
    needs: Vec<Needs>,
}

/// What a circuit takes of a device besides its key's points.
#[derive(Deserialize, Serialize)]
pub struct Working {
    pub resident_bytes: u64,
    pub streamed_bytes: u64,
}

/// A device that has passed.
#[derive(Deserialize, Serialize)]
pub struct Passed {
    pub name: String,
    pub capacity_bytes: u64,
    pub seconds: f64,
    /// For each of the needs that it was asked about.
    pub working: Vec<Working>,
}

#[derive(clap::Args)]
pub struct SelfTest {
    order: String,
}

impl SelfTest {
    pub fn run(self) -> Result<()> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        let Order { device, scratch, needs } = serde_json::from_str(&self.order)?;
        device.open(false, (ParamsDir { params_dir: Some(scratch) }.select(true), needs))
    }
}

fn prove<B: Backend>(keys: &KeyFolder, backend: &mut B) -> Result<()> {
    let request = Sample::new(ProofType::current(CIRCUIT), rand::random()).request()?;
    let statement = Request::parse(&request)?.statement;
    let (plan, witness_bytes) = (keys.open(CIRCUIT, backend)?, statement.witness_bytes()?);
    backend.reserve(Demand { size: plan.size(), witness_bytes, streams: false })?;
    let key = plan.load(backend, plan.point_bytes())?;
    let witness = backend.load_witness(&statement.witnesses(0..1, 0..1)??[0])?;
    let watch = &mut Stopwatch::start(&*backend)?;
    let (sums, quotient) = (key.sums(watch, &[&witness])?, key.quotient(watch, &witness)?);
    let mut proof = Vec::new();
    key.header.assemble(&sums[0], quotient, Blinding::random(OsRng)).write(&mut proof)?;
    ensure!(statement.verify(&proof)?, "upstream's verifier rejected its proof");
    Ok(())
}

impl WithBackend for (KeyFolder, Vec<Needs>) {
    fn run<B: Backend>(self, mut backend: B) -> Result<()> {
        let ((keys, needs), start) = (self, Instant::now());
        prove(&keys, &mut backend)?;
        let working = |needs: Needs| {
            let [resident_bytes, streamed_bytes] = [false, true]
                .map(|streams| backend.working_bytes(needs.demand(streams)) + needs.fixed_bytes());
            Working { resident_bytes, streamed_bytes }
        };
        output::json(&Passed {
            name: backend.describe(),
            capacity_bytes: backend.capacity(),
            seconds: start.elapsed().as_secs_f64(),
            working: needs.into_iter().map(working).collect(),
        })
    }
}

/// Tests a device in a child process.
pub fn run(device: Device, needs: &[Needs]) -> Result<Passed> {
    let scratch = tempfile::Builder::new().prefix("proofd-").tempdir()?;
    let order = Order { device, scratch: scratch.path().into(), needs: needs.into() };
    let mut errors = tempfile::tempfile()?;
    let mut child = Command::new("/proc/self/exe")
        .args(["self-test", &serde_json::to_string(&order)?])
        .env_remove("PROOFD_CONFIG")
        .envs([("PROOFD_LOG", "off"), ("OTEL_SDK_DISABLED", "true")])
        .stdout(Stdio::piped())
        .stderr(errors.try_clone()?)
        .spawn()?;
    let start = Instant::now();
    while child.try_wait()?.is_none() {
        if start.elapsed() > TIME_LIMIT {
            child.kill()?;
            bail!("it gave no answer within {TIME_LIMIT:?}");
        }
        thread::sleep(Duration::from_millis(20));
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
