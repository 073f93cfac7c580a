//! A thread for each prover, which listens to its worker and replaces one that dies or hangs.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use bytesize::ByteSize;
use tracing::{error, info, warn};

use super::{Provers, board::Board, health::ProverState, placement::is_winning};
use crate::worker::{Launch, Message, Worker};

/// How often a prover that hears nothing looks at its calls and its keys.
const TICK: Duration = Duration::from_millis(250);
/// A driver frees even the largest card's memory well within this.
const STOP_LIMIT: Duration = Duration::from_secs(10);

pub struct Supervisor {
    pub provers: Arc<Provers>,
    pub index: usize,
    pub launch: Launch,
    /// Learns how the first start went.
    pub first_start: Option<mpsc::Sender<Result<(), String>>>,
}

impl Supervisor {
    pub fn run(mut self) -> ! {
        let mut has_started = false;
        loop {
            let mut worker = Worker::spawn(&self.launch).map_err(|error| format!("{error:#}"));
            let pause = match worker
                .as_mut()
                .map_err(|error| error.clone())
                .and_then(|worker| Ok((worker.started()?, worker)))
            {
                Ok((state, worker)) => {
                    if !std::mem::replace(&mut has_started, true) {
                        let (name, capacity) = (&state.name, state.capacity_bytes);
                        info!("proving on {name}, with {} for keys and work", ByteSize(capacity));
                        self.launch.setup.device = self.launch.setup.device.again(capacity);
                    }
                    self.provers.change(|board| {
                        board.posts[self.index].enter_service(worker.pid(), worker.caller(), state)
                    });
                    self.report(Ok(()));
                    self.serve(worker)
                }
                Err(fault) => {
                    warn!("prover {} cannot start a worker: {fault}", self.index);
                    self.provers.board.lock().posts[self.index].blame(None, fault.clone());
                    self.report(Err(fault));
                    None
                }
            };
            if let Ok(worker) = worker {
                self.reap(worker);
            }
            if let Some(pause) = pause.or_else(|| self.take_pause(&mut self.provers.board.lock())) {
                self.set_aside(&format!("keeps failing, and is set aside for {pause:?}"));
                thread::sleep(pause);
            }
        }
    }

    fn report(&mut self, outcome: Result<(), String>) {
        // This fails only if the service has given up starting.
        let _ = self.first_start.take().map(|report| report.send(outcome));
    }

    fn take_pause(&self, board: &mut Board) -> Option<Duration> {
        let mut others = (0..).zip(&board.posts).filter(|&(index, _)| index != self.index);
        let capacity = board.posts[self.index].status.capacity_bytes;
        let has_stand_in =
            others.any(|(_, post)| post.in_service() && 2 * post.status.capacity_bytes >= capacity);
        board.posts[self.index].strikes.take_pause(has_stand_in)
    }

    fn set_aside(&self, why: &str) {
        self.provers.change(|board| {
            error!("{} {why}", board.posts[self.index].status.name);
            board.posts[self.index].status.state = ProverState::SetAside;
            board.excuse(self.index);
        });
    }

    /// Returns once the worker has gone, so that the next finds the device's memory free.
    fn reap(&self, mut worker: Worker) {
        if !worker.stop(STOP_LIMIT) {
            let fault = format!("its worker, process {}, does not end when killed", worker.pid());
            self.provers.board.lock().posts[self.index].status.last_fault = Some(fault.clone());
            self.set_aside(&format!("is set aside, since {fault}"));
            while !worker.stop(STOP_LIMIT) {}
        }
    }

    /// Returns when the worker must go, with the pause that is already known to follow.
    fn serve(&self, worker: &mut Worker) -> Option<Duration> {
        loop {
            let heard = worker.listen(TICK);
            let ended = self.provers.change(|board| {
                match heard.and_then(|heard| self.attend(board, heard)) {
                    Ok(()) => {
                        let pause = self.take_pause(board)?;
                        board.withdraw(self.index, None);
                        Some(Some(pause))
                    }
                    Err(fault) => {
                        let job = board.withdraw(self.index, Some(&fault));
                        let post = &mut board.posts[self.index];
                        let name = &post.status.name;
                        warn!(job = job.map(|job| job.to_string()), "restarting {name}: {fault}");
                        post.blame(job, fault);
                        Some(None)
                    }
                }
            });
            if let Some(pause) = ended {
                return pause;
            }
        }
    }

    /// The error is the worker's fault.
    fn attend(&self, board: &mut Board, heard: Option<Message>) -> Result<(), String> {
        let Provers { keys, preloads, key_idle_timeout, .. } = &*self.provers;
        if let Some(Message { call, outcome, state }) = heard {
            board.posts[self.index].note(state);
            board.posts[self.index].hear(call);
            let loaded = outcome.map(|outcome| board.answer(self.index, call, outcome));
            if let Some(key) = loaded.transpose()?.flatten() {
                let keys = keys.clone();
                thread::spawn(move || keys.audit(key.circuit).map_err(|error| error!("{error:#}")));
            }
        }
        let post = &mut board.posts[self.index];
        let is_idle = |_, key, unused: Duration| {
            unused > *key_idle_timeout
                && !is_winning(key)
                && preloads.iter().all(|preload| preload.circuit != key.circuit)
                && board.expected.iter().all(|job| job.key != key)
        };
        if post.dismiss(is_idle) {
            post.rewarm.notify_one();
        }
        post.overdue()
            .map_or(Ok(()), |limit| Err(format!("the worker gave no answer within {limit:?}")))
    }
}
