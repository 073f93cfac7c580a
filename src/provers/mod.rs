//! The provers: which of them runs each task and holds each key, and what happens when one fails.

mod board;
mod health;
mod laps;
mod placement;
mod post;
mod preload;
mod supervisor;
mod task;

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use uuid::Uuid;

use self::{
    board::{Board, Expected},
    post::Post,
    preload::Preload,
    supervisor::Supervisor,
    task::{Purpose, Task},
};
pub use self::{
    health::{ProverState, ProverStatus},
    placement::share,
    post::Activity,
    task::{Done, Numbered, Work},
};
use crate::{
    failure::Failure,
    filecoin::{Circuit, Invalid, Kind, Statement},
    groth16::Need,
    keys::{KeyFolder, KeyId},
    queue::Rank,
    worker::Launch,
};

pub struct Settings {
    /// How long a worker may be silent about a task before it counts as hung.
    pub task_timeout: Duration,
    /// The circuits whose keys stay loaded, as a WinningPoSt's does. Any other's goes after
    /// `key_idle_timeout`.
    pub preload: Vec<Circuit>,
    pub key_idle_timeout: Duration,
}

pub struct Provers {
    pub keys: Arc<KeyFolder>,
    board: Mutex<Board>,
    preloads: Vec<Arc<Preload>>,
    key_idle_timeout: Duration,
}

/// While it lasts, a job's key is not evicted for a job of a lower rank.
pub struct Expectation<'a> {
    provers: &'a Provers,
    job: Uuid,
}

impl Drop for Expectation<'_> {
    fn drop(&mut self) {
        self.provers.change(|board| {
            let place = board.expected.iter().position(|expected| expected.job == self.job);
            board.expected.remove(place.expect("each has an entry"));
        });
    }
}

impl Provers {
    /// Returns once each prover has tried to start, and fails if none could. It needs a runtime.
    pub fn start(launches: Vec<Launch>, keys: KeyFolder, settings: Settings) -> Result<Arc<Self>> {
        let Settings { task_timeout, mut preload, key_idle_timeout } = settings;
        preload.sort_by_key(|circuit| circuit.kind != Kind::WinningPost);
        let post = |index: usize| Post::new(index, task_timeout, preload.is_empty());
        let provers = Arc::new(Self {
            keys: keys.into(),
            board: Board::new((0..launches.len()).map(post).collect()).into(),
            preloads: preload.into_iter().map(|circuit| Arc::new(circuit.into())).collect(),
            key_idle_timeout,
        });
        let (report, reports) = mpsc::channel();
        for (index, launch) in launches.into_iter().enumerate() {
            let first_start = Some(report.clone());
            let supervisor = Supervisor { provers: provers.clone(), index, launch, first_start };
            thread::Builder::new().name(format!("prover-{index}")).spawn(|| supervisor.run())?;
        }
        let starts: Vec<_> = reports.iter().take(provers.count()).collect();
        let any = starts.into_iter().reduce(|first, next| next.or(first)).context("no device")?;
        any.map_err(|fault| anyhow!(fault)).context("no prover can start")?;
        for index in 0..provers.count() {
            tokio::spawn(provers.clone().keep_warm(index));
        }
        Ok(provers)
    }

    fn change<T>(&self, change: impl FnOnce(&mut Board) -> T) -> T {
        let board = &mut *self.board.lock();
        let value = change(board);
        board.dispatch();
        value
    }

    pub fn count(&self) -> usize {
        self.board.lock().posts.len()
    }

    pub fn activities(&self) -> Vec<Activity> {
        self.board.lock().posts.iter().map(Post::activity).collect()
    }

    /// The first call for a circuit assigns a block of the statement.
    pub fn need(&self, statement: &dyn Statement) -> Result<Need, Invalid> {
        let known = self.board.lock().needs.get(&statement.circuit()).copied();
        let need = known.map_or_else(|| statement.need(), Ok)?;
        self.board.lock().needs.insert(statement.circuit(), need);
        Ok(need)
    }

    /// Refuses a circuit that no prover can hold.
    pub fn check(&self, circuit: Circuit, need: Need) -> Result<(), Failure> {
        self.board.lock().check(circuit, need)
    }

    /// Whether a job has shown that no prover can hold this circuit.
    pub fn are_too_small_for(&self, circuit: Circuit) -> bool {
        let board = self.board.lock();
        board.needs.get(&circuit).is_some_and(|&need| board.check(circuit, need).is_err())
    }

    pub fn expect(&self, job: Uuid, rank: &Rank, key: KeyId) -> Expectation<'_> {
        self.board.lock().expected.push(Expected { job, rank: rank.clone(), key });
        Expectation { provers: self, job }
    }

    /// Queues the tasks together, so that each prover knows what follows its first.
    pub fn push(
        &self,
        (key, need): (KeyId, Need),
        works: Vec<Work>,
    ) -> Vec<impl Future<Output = Result<Done, Failure>> + use<>> {
        let put = |board: &mut Board, work: Work| {
            let (reply, result) = oneshot::channel();
            board.put(Task::new(key, need, Purpose::Prove(work, reply)));
            async {
                result.await.unwrap_or_else(|_| Err(Failure::Prover("its task was lost".into())))
            }
        };
        self.change(|board| works.into_iter().map(|work| put(board, work)).collect())
    }

    /// Drops the tasks that no job waits for, and with them their witnesses.
    pub fn sweep(&self) {
        self.change(|_| ());
    }

    /// The provers that can hold a key: first those in service, and of those the ones that have it.
    pub fn able(&self, key: KeyId, need: Need) -> Vec<usize> {
        let board = self.board.lock();
        let mut able: Vec<usize> = (0..board.posts.len()).collect();
        able.retain(|&prover| board.can_hold(&board.posts[prover], key.circuit, need));
        able.sort_by_key(|&prover| {
            let post = &board.posts[prover];
            (!post.in_service(), post.footing(key).is_none(), post.strikes.count())
        });
        able
    }

    /// Notes that a prover had a part in a verified proof, and gave no wrong answer for it.
    pub fn credit(&self, prover: usize) {
        self.board.lock().posts[prover].strikes.credit();
    }

    /// Has one prover read a key again before its next use, in case its copy is what is wrong.
    pub fn distrust(&self, prover: usize, key: KeyId) {
        self.change(|board| {
            board.posts[prover].dismiss(|_, held, _| held == key);
            board.posts[prover].rewarm.notify_one();
        });
    }

    pub fn blame(&self, prover: usize, job: Uuid) {
        self.board.lock().posts[prover].blame(Some(job), "it gave a wrong point".into());
    }
}
