//! From an admitted job to its verified proof: the attempts at it, and who is to blame for one that
//! is rejected.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Instant,
};

use tracing::{Instrument, Span, debug_span, warn};

use super::{blocking, proving::Attempt, read_request, run::Run, tasks::Done};
use crate::{
    filecoin::{KeyId, Statement},
    store::{Failure, Timings, ms},
};

impl Run {
    pub async fn stage<T>(
        &self,
        span: Span,
        timing: fn(&mut Timings) -> &mut u64,
        work: impl Future<Output = T>,
    ) -> T {
        let start = Instant::now();
        let value = work.instrument(span).await;
        self.job.send_modify(|job| *timing(&mut job.timings) += ms(start.elapsed()));
        value
    }

    pub async fn verified_proof(
        &self,
        parsed: Option<Box<dyn Statement>>,
    ) -> Result<Vec<u8>, Failure> {
        let parse = async {
            if let Some(statement) = parsed {
                return Ok(statement);
            }
            let job = self.job.borrow().clone();
            let path = self.service.store.request(&job).await?;
            blocking(move || Ok(read_request(&path)?.statement)).await
        };
        let statement: Arc<dyn Statement> =
            self.stage(debug_span!("parse"), |t| &mut t.parse_ms, parse).await?.into();

        let (circuit, keys) = (statement.circuit(), self.service.shared.keys.clone());
        let mut derived_failure = None;
        if keys.has_derived(circuit) {
            match self.with_key(&statement, KeyId { circuit, derived: true }).await {
                Err(failure @ (Failure::Key(_) | Failure::Prover(_) | Failure::Rejected)) => {
                    derived_failure = Some(failure)
                }
                outcome => return outcome,
            }
        }
        let outcome = self.with_key(&statement, KeyId { circuit, derived: false }).await;
        match (&outcome, derived_failure) {
            (Ok(_), Some(failure)) => {
                warn!("the derived {circuit} key is set aside until the next start: {failure}");
                keys.set_derived_aside(circuit);
            }
            (Err(Failure::Rejected), _) => {
                blocking(move || keys.audit(circuit).map_err(Failure::key)).await?
            }
            _ => {}
        }
        outcome
    }

    /// A rejected proof is made again on one prover alone, with the key read afresh, and then on a
    /// second one. A task's answer is the same on every sound prover, so the proof that is accepted
    /// shows whose answers were wrong.
    async fn with_key(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
    ) -> Result<Vec<u8>, Failure> {
        let (posts, job) = (&self.service.posts, self.job.borrow().id);
        let mut rejected: Vec<Vec<Done>> = Vec::new();
        let mut first_retry = 0;
        for retry in 0..=posts.len().min(2) {
            if retry == 1 {
                first_retry = self.service.retries.fetch_add(1, Relaxed);
            }
            let others =
                |&prover: &usize| retry > 0 && prover != (first_retry + retry) % posts.len();
            let attempt = Attempt {
                run: self,
                statement,
                key,
                avoid: (0..posts.len()).filter(others).collect(),
            };
            let made = attempt.partition_proofs().await;
            self.service.shared.tasks.sweep();
            let (proofs, answers) = made?;
            let Some(proof) = self.verify(statement.clone(), key, proofs).await? else {
                self.service.shared.tasks.distrust(key);
                rejected.push(answers);
                continue;
            };
            answers.iter().for_each(|done| posts[done.prover].health.lock().credit());
            let pairs = rejected.iter().flat_map(|earlier| earlier.iter().zip(&answers));
            for (wrong, _) in pairs.filter(|(earlier, right)| earlier.answer != right.answer) {
                posts[wrong.prover].health.lock().blame(Some(job), "it gave a wrong point".into());
            }
            return Ok(proof);
        }
        Err(Failure::Rejected)
    }

    /// The proof, if upstream's verifier accepts it.
    async fn verify(
        &self,
        statement: Arc<dyn Statement>,
        key: KeyId,
        proofs: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let verify = blocking(move || {
            let proof = statement.finish(proofs).map_err(Failure::prover)?;
            match statement.verify(&proof) {
                Ok(true) => return Ok(Some(proof)),
                Ok(false) => warn!("the verifier rejected a proof made with the {key} key"),
                // As for a point that is not in its group.
                Err(error) => {
                    warn!("the verifier refused a proof made with the {key} key: {error:#}")
                }
            }
            Ok(None)
        });
        self.stage(debug_span!("verify"), |t| &mut t.verify_ms, verify).await
    }
}
