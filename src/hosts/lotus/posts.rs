//! Takes a call for a PoSt to its answer: a proof, the sectors to skip, or an error.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Error, Result};
use rayon::prelude::*;
use serde_json::Value;
use tokio::task::spawn_blocking;
use tokio_util::sync::CancellationToken;
use tracing::{info, info_span, warn};
use uuid::Uuid;

use super::{
    Scheduler, Worker,
    metrics::Ending,
    post_call::{PostCall, method_of},
    reading::Reading,
};
use crate::{
    client::{self, Failure},
    filecoin::{Depth, Kind},
    hosts::{readers::Outcomes, request::for_post},
};

/// The pause before the sectors that seem faulty are read a second time.
const SECOND_READ_PAUSE: Duration = Duration::from_secs(1);

enum Answer {
    Proof(Vec<u8>),
    /// A WindowPoSt's faulty sectors.
    Skips(Vec<u64>),
}

/// Whether the error comes from the service, other than by an operator's cancelling the job.
fn is_of_service(error: &Error) -> bool {
    !matches!(error.downcast_ref(), None | Some(client::Error::Failure(Failure::Cancelled(_))))
}

/// The sectors that are read a second time, with every check, before any is called faulty.
///
/// A sector may have moved since the index was asked, a server that cannot reach the index says that
/// its sectors are missing, and a break in the worker's own network looks like a hang. A proof with a
/// bad path needs another copy, or must be skipped with the rest.
fn doubted(call: &PostCall, outcomes: &Outcomes) -> Vec<u64> {
    let is_doubted = |&(sector, outcome): &(&u64, &Result<Vec<u8>>)| match outcome {
        Ok(proof) => call.sectors[sector].expected.check(proof, Depth::Paths).is_err(),
        Err(_) => true,
    };
    outcomes.par_iter().filter(is_doubted).map(|(&sector, _)| sector).collect()
}

impl Worker {
    /// Reads a PoSt's sectors, gets it proved, and returns the answer for the miner. Dropping the
    /// future, as when the miner hangs up, ends the reads.
    pub(super) async fn answer_post(
        self: &Arc<Self>,
        scheduler: Scheduler,
        call: PostCall,
    ) -> Result<Value> {
        let (kind, start, abandoned) = (call.kind(), Instant::now(), CancellationToken::new());
        let (miner, partition) = (call.miner_id, call.partition);
        let span = info_span!("call", method = method_of(kind), miner, partition);
        let _until_answered = abandoned.clone().drop_guard();
        let place = match kind {
            Kind::WindowPost => Some(self.partition_places.clone().acquire_owned().await?),
            _ => None,
        };
        let (worker, reading) = (self.clone(), Reading::new(self.clone(), call, abandoned));
        let work = move || {
            let (_span, _place) = (span.entered(), place);
            let answer = worker.settle_post(&reading);
            let (ending, answer) = match answer {
                Ok(Answer::Proof(proof)) => {
                    info!("answered with the proof");
                    (Ending::Proved, Ok(reading.call.answer_with_proof(&proof)))
                }
                Ok(Answer::Skips(sectors)) => {
                    warn!("answered with {} skipped sectors", sectors.len());
                    worker.metrics.count_skips(sectors.len());
                    (Ending::Skipped, Ok(reading.call.answer_with_skips(sectors.into_iter())))
                }
                Err(error) => {
                    warn!(cause = format!("{error:#}"), "answered with an error");
                    if is_of_service(&error) {
                        worker.rest_if_ready(
                            scheduler,
                            reading.call.proof_type.circuit.size,
                            &error,
                        );
                    }
                    (Ending::Failed, Err(error))
                }
            };
            worker.metrics.count_call(kind, ending, start.elapsed());
            answer
        };
        spawn_blocking(work).await?
    }

    /// Gets a PoSt's proof, or finds its faulty sectors. Hashing a partition's Merkle paths takes seconds of
    /// CPU time, and the service does it anyway. So it is done here only once some sector is in doubt.
    fn settle_post(&self, reading: &Arc<Reading>) -> Result<Answer> {
        let call = &reading.call;
        let mut outcomes =
            reading.read(&Vec::from_iter(call.sectors.keys().copied()), Depth::Claims)?;
        if outcomes.values().all(Result::is_ok) {
            match self.prove_post(call, &outcomes) {
                Err(client::Error::Failure(Failure::Request(problem)))
                    if problem.code == "bad_sectors" => {}
                proved => return Ok(Answer::Proof(proved?)),
            }
        } else {
            thread::sleep(SECOND_READ_PAUSE);
        }
        outcomes.append(&mut reading.read(&doubted(call, &outcomes), Depth::Paths)?);
        if outcomes.values().all(Result::is_ok) {
            return Ok(Answer::Proof(self.prove_post(call, &outcomes)?));
        }
        let mut skips = Vec::new();
        for (sector, cause) in outcomes.into_iter().filter_map(|(at, read)| Some((at, read.err()?)))
        {
            if call.kind() == Kind::WinningPost {
                return Err(Error::context(cause, format!("sector {sector} is faulty")));
            }
            warn!(sector, cause = format!("{cause:#}"), "a sector is faulty");
            skips.push(sector);
        }
        Ok(Answer::Skips(skips))
    }

    fn prove_post(&self, call: &PostCall, outcomes: &Outcomes) -> Result<Vec<u8>, client::Error> {
        let PostCall { proof_type, miner_id, randomness, partition, .. } = *call;
        let request = for_post(proof_type, miner_id, randomness, partition, outcomes);
        let retry_timeout = self.settings.retry_timeout(call.kind());
        self.client.prove(&request.to_json(), Uuid::new_v4(), retry_timeout)
    }
}
