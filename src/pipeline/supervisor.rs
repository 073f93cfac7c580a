//! A thread for each prover, which feeds its worker and replaces one that dies or hangs.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use bytesize::ByteSize;
use parking_lot::Mutex;
use tracing::{error, info, warn};

use super::{
    errands::Waiting,
    health::{Health, ProverState},
    preload::Preload,
    prover::Prover,
    tasks::{Task, Tasks},
};
use crate::{
    filecoin::KeyFolder,
    store::Failure,
    worker::{Launch, Trouble, Worker},
};

/// How many workers one task may cost before its job fails.
const MOST_FAULTS: u32 = 3;
/// How often a prover with no task looks at its worker and its keys.
const TICK: Duration = Duration::from_millis(250);

/// What all provers have in common.
pub struct Shared {
    pub tasks: Tasks,
    pub keys: Arc<KeyFolder>,
    pub preloads: Vec<Preload>,
    pub task_timeout: Duration,
    pub key_idle_timeout: Duration,
}

/// A prover's place, which outlives its workers.
pub struct Post {
    pub index: usize,
    pub shared: Arc<Shared>,
    pub health: Mutex<Health>,
    pub errands: Mutex<VecDeque<Waiting>>,
}

/// Returns once every prover has its first worker.
pub fn start(launches: Vec<Launch>, shared: &Arc<Shared>) -> Result<Vec<Arc<Post>>> {
    let (report, reports) = mpsc::channel();
    let spawn = |(index, launch): (usize, Launch)| -> Result<Arc<Post>> {
        let post = Arc::new(Post {
            index,
            shared: shared.clone(),
            health: Mutex::default(),
            errands: Mutex::default(),
        });
        let (own, report) = (post.clone(), report.clone());
        thread::Builder::new().name(format!("prover-{index}")).spawn(
            move || match Worker::start(&launch) {
                Err(error) => drop(report.send(Err(error))),
                Ok(worker) => {
                    let prover = Prover::new(&own, worker);
                    if own.shared.preloads.is_empty() {
                        own.set_state(ProverState::Ready);
                    }
                    let _ = report.send(Ok(()));
                    own.supervise(launch, prover)
                }
            },
        )?;
        Ok(post)
    };
    let posts: Vec<_> = launches.into_iter().enumerate().map(spawn).collect::<Result<_>>()?;
    reports.iter().take(posts.len()).collect::<Result<()>>().context("a prover cannot start")?;
    Ok(posts)
}

impl Post {
    fn set_state(&self, state: ProverState) -> ProverState {
        let in_service = matches!(state, ProverState::Preloading | ProverState::Ready);
        self.shared.tasks.set_in_service(self.index, in_service);
        mem::replace(&mut self.health.lock().status.state, state)
    }

    fn supervise<'a>(&'a self, mut launch: Launch, mut prover: Prover<'a>) -> ! {
        let (name, capacity) =
            (prover.worker.state.name.clone(), prover.worker.state.capacity_bytes);
        info!("proving on {name}, with {} for keys and work", ByteSize(capacity));
        launch.setup.device = launch.setup.device.again(capacity);
        loop {
            let mut pause = self.serve(&mut prover);
            let before = self.set_state(ProverState::Restarting);
            drop(prover);
            self.health.lock().lose_worker();
            let worker = loop {
                if let Some(pause) = pause.or_else(|| self.health.lock().take_pause()) {
                    error!("{name} keeps failing, and is set aside for {pause:?}");
                    self.set_state(ProverState::SetAside);
                    thread::sleep(pause);
                }
                match Worker::start(&launch) {
                    Ok(worker) => break worker,
                    Err(error) => {
                        warn!("{name} cannot start a worker: {error:#}");
                        self.health.lock().blame(None, format!("{error:#}"));
                        pause = None;
                    }
                }
            };
            prover = Prover::new(self, worker);
            self.set_state(before);
        }
    }

    /// Returns when the worker must go, with the pause that is already known to follow.
    fn serve(&self, prover: &mut Prover) -> Option<Duration> {
        let tasks = &self.shared.tasks;
        let (job, fault) = loop {
            if let Some(pause) = self.health.lock().take_pause() {
                return Some(pause);
            }
            if let Err(fault) = self.run_errand(prover) {
                break (None, fault);
            }
            // At the start, preloading comes before any task. After a restart, tasks come first.
            let patience = match (prover.preload_due(), self.health.lock().status.state) {
                (Some(_), ProverState::Preloading) => None,
                (Some(_), _) => Some(Duration::ZERO),
                (None, _) => Some(TICK),
            };
            let task = patience.and_then(|patience| tasks.pop(self.index, patience));
            if let Some(fault) = prover.worker.ended() {
                task.into_iter().for_each(|task| tasks.put(task));
                break (None, fault);
            }
            let Some(task) = task else {
                match prover.tidy() {
                    Ok(()) => continue,
                    Err(fault) => break (None, fault),
                }
            };
            self.health.lock().task = Some((task.work.job, task.work.key));
            let outcome = prover.run(&task);
            self.health.lock().task = None;
            match outcome {
                Ok(done) => task.end(Ok(done)),
                Err(Trouble::Failed(failure)) => task.end(Err(failure)),
                Err(Trouble::Fault(fault)) => {
                    let job = task.work.job;
                    self.retry(task, &fault);
                    break (Some(job), fault);
                }
            }
        };
        warn!(
            job = job.map(|job| job.to_string()),
            "restarting {}: {fault}", prover.worker.state.name
        );
        self.health.lock().blame(job, fault);
        None
    }

    fn retry(&self, mut task: Task, fault: &str) {
        task.faults += 1;
        task.work.avoid.push(self.index);
        match task.faults < MOST_FAULTS {
            true => self.shared.tasks.put(task),
            false => task.end(Err(Failure::Prover(format!(
                "{MOST_FAULTS} workers were lost to this job; the last time, {fault}"
            )))),
        }
    }
}
