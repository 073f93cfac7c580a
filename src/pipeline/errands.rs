//! Loading and evicting keys on request. Each prover does so before its next task.

use futures_util::future::join_all;
use tokio::sync::oneshot;

use super::{ProverState, Service, blocking, prover::Prover, supervisor::Post};
use crate::{filecoin::Circuit, store::Failure, worker::Trouble};

#[derive(Clone, Copy)]
pub enum Errand {
    Load(Circuit),
    Evict(Circuit),
}

pub type Waiting = (Errand, oneshot::Sender<Result<(), Failure>>);

impl Service {
    /// Returns when every prover that is not set aside has run it.
    pub async fn run_errand(&self, errand: Errand) -> Result<(), Failure> {
        if let Errand::Load(circuit) = errand {
            let keys = self.shared.keys.clone();
            blocking(move || keys.inspect(circuit).map(drop).map_err(Failure::key)).await?;
        }
        let serves = |post: &&Post| post.health.lock().status.state != ProverState::SetAside;
        let replies = self.posts.iter().map(|post| &**post).filter(serves).map(|post| {
            let (reply, result) = oneshot::channel();
            post.errands.lock().push_back((errand, reply));
            result
        });
        join_all(replies)
            .await
            .into_iter()
            .try_for_each(|result| result.map_err(Failure::prover)?)
    }
}

impl Post {
    /// The next one, if there is one. The error is its worker's fault.
    pub(super) fn run_errand(&self, prover: &mut Prover) -> Result<(), String> {
        let Some((errand, reply)) = self.errands.lock().pop_front() else { return Ok(()) };
        let (result, fault) = match prover.run_errand(errand) {
            Ok(()) => (Ok(()), Ok(())),
            Err(Trouble::Failed(failure)) => (Err(failure), Ok(())),
            Err(Trouble::Fault(fault)) => (Err(Failure::Prover(fault.clone())), Err(fault)),
        };
        let _ = reply.send(result);
        fault
    }
}
