//! From an admitted job to its verified proof: the attempts at it, and who is to blame for one that
//! is rejected.

use std::{collections::BTreeSet, sync::Arc};

use anyhow::Result;
use bellperson::groth16::Proof;
use blstrs::Bls12;
use rayon::ThreadPool;
use tracing::{debug_span, warn};

use super::{
    attempt::Attempt,
    resources::{Resources, SHORTAGE_PAUSE, Threads, blocking, read_request, stage},
};
use crate::{
    failure::Failure,
    filecoin::{Kind, Request, Statement},
    groth16::Need,
    keys::KeyId,
    provers::Done,
    queue::Claim,
};

const VERIFIER_TRIES: u32 = 3;

/// Why a key gave no proof.
struct KeyFailure {
    failure: Failure,
    /// Whether the key caused the failure, rather than a prover or the request.
    key_is_at_fault: bool,
}

impl From<Failure> for KeyFailure {
    fn from(failure: Failure) -> Self {
        Self { key_is_at_fault: matches!(failure, Failure::Key(_)), failure }
    }
}

fn provers_of(answers: &[Done]) -> BTreeSet<usize> {
    answers.iter().map(|done| done.prover).collect()
}

/// An admitted job.
pub struct Proving<'a> {
    pub resources: &'a Resources,
    pub claim: &'a Claim,
    pub threads: &'a Threads,
}

impl Proving<'_> {
    /// `parsed` spares reading the stored request.
    pub async fn verified_proof(
        &self,
        parsed: Option<Box<dyn Statement>>,
    ) -> Result<Vec<u8>, Failure> {
        let parse = async {
            if let Some(statement) = parsed {
                return Ok(statement);
            }
            let (path, checksum) = (self.claim.request().await?, self.claim.job().body_checksum);
            let read = move || read_request(&path, checksum);
            let body = self.threads.run_patiently(read, Failure::storage).await?;
            self.threads.run(move || Ok(Request::parse(&body)?.statement)).await
        };
        let statement: Arc<dyn Statement> =
            stage(self.claim, debug_span!("parse"), |t| &mut t.parse_ms, parse).await?.into();

        let (provers, source) = (self.resources.provers.clone(), statement.clone());
        let need = blocking(move || Ok(provers.need(&*source)?)).await?;

        let outcome = self.with_either_key(&statement, need).await;
        match &outcome {
            Ok(_) => self.resources.key_health.note(statement.circuit(), None),
            Err(Failure::Key(fault)) => {
                self.resources.key_health.note(statement.circuit(), Some(fault))
            }
            Err(_) => {}
        }
        outcome
    }

    /// Tries the derived key, if there is one, and then the public key.
    async fn with_either_key(
        &self,
        statement: &Arc<dyn Statement>,
        need: Need,
    ) -> Result<Vec<u8>, Failure> {
        let (circuit, keys) = (statement.circuit(), self.resources.provers.keys.clone());
        let mut derived_failure = None;
        if keys.has_derived(circuit) {
            match self.with_key(statement, KeyId { circuit, derived: true }, need).await {
                Err(KeyFailure { failure, key_is_at_fault: true }) => {
                    derived_failure = Some(failure)
                }
                Err(KeyFailure { failure: Failure::Prover(_) | Failure::Rejected, .. }) => {}
                outcome => return outcome.map_err(|failed| failed.failure),
            }
        }
        let outcome = self.with_key(statement, KeyId { circuit, derived: false }, need).await;
        let mut outcome = outcome.map_err(|failed| failed.failure);
        match (&outcome, derived_failure) {
            (Ok(_), Some(failure)) => {
                warn!("the derived {circuit} key is set aside until its file changes: {failure}");
                keys.set_derived_aside(circuit);
            }
            (Err(Failure::Rejected), _) => {
                let audit = blocking(move || keys.audit(circuit).map_err(Failure::key));
                outcome = audit.await.and(outcome);
            }
            _ => {}
        }
        outcome
    }

    /// A rejected proof is made again on one prover alone, then on a second, then on the first
    /// again. Only a prover that has gone wrong by itself reads the key afresh. A task's answer is
    /// the same on every sound prover, so the proof that is accepted shows whose answers were wrong,
    /// and a wrong answer that repeats comes from the key.
    async fn with_key(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
        need: Need,
    ) -> Result<Vec<u8>, KeyFailure> {
        let provers = &self.resources.provers;
        let (mut rejected, mut retries) = (Vec::<Vec<Done>>::new(), Vec::new());
        loop {
            let only = retries.pop();
            let avoid = (0..provers.count()).filter(|&other| only.is_some_and(|one| one != other));
            let attempt = Attempt {
                resources: self.resources,
                claim: self.claim,
                threads: self.threads,
                statement,
                key,
                need,
                avoid: avoid.collect(),
            };
            let made = attempt.partition_proofs().await;
            provers.sweep();
            let (proofs, answers) = made?;
            let verify = self.verify(statement, key, proofs);
            let verdict =
                stage(self.claim, debug_span!("verify"), |t| &mut t.verify_ms, verify).await;
            if let Some(proof) =
                verdict.map_err(|failure| KeyFailure { failure, key_is_at_fault: false })?
            {
                self.judge(key, &rejected, &answers);
                return Ok(proof);
            }

            let authors = provers_of(&answers);
            if authors.len() == 1 {
                provers.reload_key(answers[0].prover, key);
            }
            match rejected.last() {
                None => {
                    let mut capable = provers.capable(key, need);
                    capable.sort_by_key(|prover| authors.len() == 1 && authors.contains(prover));
                    retries = if let [first, second, ..] = capable[..] {
                        vec![first, second, first]
                    } else {
                        capable
                    };
                }
                Some(last) if retries.is_empty() => {
                    let repeats = last.iter().zip(&answers).all(|(a, b)| a.answer == b.answer);
                    return Err(KeyFailure {
                        failure: Failure::Rejected,
                        key_is_at_fault: repeats,
                    });
                }
                Some(_) => {}
            }
            rejected.push(answers);
        }
    }

    /// Blames the provers whose answers differ from the `accepted` ones, and credits the others.
    fn judge(&self, key: KeyId, rejected: &[Vec<Done>], accepted: &[Done]) {
        let (provers, mut sound) = (&self.resources.provers, provers_of(accepted));
        for answers in rejected {
            let pairs = answers.iter().zip(accepted);
            for (wrong, _) in pairs.filter(|(earlier, right)| earlier.answer != right.answer) {
                provers.blame(wrong.prover, self.claim.job().id);
                sound.remove(&wrong.prover);
                if provers_of(answers).len() > 1 {
                    provers.reload_key(wrong.prover, key);
                }
            }
        }
        sound.into_iter().for_each(|prover| provers.credit(prover));
    }

    /// The proof, if upstream's verifier accepts it. An error is that the verifier cannot run, which
    /// says nothing of the proof.
    async fn verify(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
        proofs: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let Resources { provers, verified, .. } = self.resources;
        let (keys, source) = (provers.keys.clone(), statement.clone());
        let provide_keys = move || keys.check_for(&*source);
        let sort = (statement.circuit(), statement.aggregates());
        if !verified.lock().contains(&sort) {
            // The key may be newer than the job, or another process may have accepted that. The
            // verifier may have its key all the same, so a failure here need not cost the proof.
            let _ = self.threads.run_patiently(provide_keys.clone(), Failure::key).await;
        }
        // Upstream's errors hide their causes, so each may be a shortage that passes.
        let mut tries_left = VERIFIER_TRIES;
        loop {
            let (pool, source) = (self.resources.pool(&self.claim.rank), statement.clone());
            let proofs = proofs.clone();
            let verdict = self.threads.run(move || Ok(verdict(&*source, proofs, &pool))).await?;
            tries_left -= 1;
            if matches!(verdict, Ok(Some(_))) {
                verified.lock().insert(sort);
            } else {
                self.threads.run_patiently(provide_keys.clone(), Failure::key).await?;
            }
            match verdict {
                Ok(Some(proof)) => return Ok(Some(proof)),
                Ok(None) => {
                    warn!("the verifier rejected a proof made with the {key} key");
                    return Ok(None);
                }
                Err(error) if tries_left == 0 => {
                    return Err(Failure::key(error.context("upstream's verifier cannot run")));
                }
                Err(error) => warn!("upstream's verifier cannot run: {error:#}"),
            }
            tokio::time::sleep(SHORTAGE_PAUSE).await;
        }
    }
}

/// The statement's proof from its partitions' proofs, unless it is wrong. It blocks.
fn verdict(
    statement: &dyn Statement,
    proofs: Vec<u8>,
    pool: &ThreadPool,
) -> Result<Option<Vec<u8>>> {
    let verify = || -> Result<_> {
        let proof = statement.finish(proofs.clone())?;
        // Upstream's verifier uses the pool that it is called in, and the global one may be busy
        // with a WindowPoSt's.
        let accepted = match statement.circuit().kind {
            Kind::WinningPost => pool.install(|| statement.verify(&proof)),
            _ => statement.verify(&proof),
        };
        Ok(accepted?.then_some(proof))
    };
    // Upstream also gives an error for a point that is not in its group.
    verify().or_else(|error| match Proof::<Bls12>::read_many(&proofs, statement.partitions()) {
        Ok(_) => Err(error),
        Err(_) => Ok(None),
    })
}
