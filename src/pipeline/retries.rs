//! From an admitted job to its verified proof: the attempts at it, and who is to blame for one that
//! is rejected.

use std::{collections::BTreeSet, sync::Arc};

use tracing::{debug_span, warn};

use super::{
    attempt::Attempt,
    resources::{Resources, SHORTAGE_PAUSE, Threads, Ticket, stage},
};
use crate::{
    failure::{Failure, JobError},
    filecoin::{Request, Statement},
    groth16::Need,
    health::{Dependency, Fault},
    keys::{Audit, KeyId, REJECTED},
    provers::Done,
    queue::Claim,
};

const VERIFIER_TRIES: u32 = 3;

/// Why one of a circuit's keys gave no proof.
enum NoProof {
    Failed(Failure),
    /// A prover met this fault, which it might not meet with the circuit's other key.
    Proving(Fault),
    /// The verifier cannot run, whichever key has made the proof.
    Verifying(Fault),
    /// Every attempt was rejected.
    Rejected {
        provers: BTreeSet<usize>,
        /// Whether the last two attempts gave the same answers, as they do with a damaged key.
        repeats: bool,
    },
}

impl From<JobError> for NoProof {
    fn from(error: JobError) -> Self {
        match error {
            JobError::Failure(failure) => Self::Failed(failure),
            JobError::Fault(fault) => Self::Proving(fault),
        }
    }
}

fn provers_of(answers: &[Done]) -> BTreeSet<usize> {
    answers.iter().map(|done| done.prover).collect()
}

/// The proving of an admitted job, or of a canary.
pub struct Proving<'a> {
    pub resources: &'a Resources,
    pub ticket: &'a Ticket<'a>,
    pub threads: &'a Threads,
}

impl Proving<'_> {
    /// Returns a job's statement: `parsed` if it is given, or else the stored request, read and parsed.
    pub async fn statement(
        &self,
        claim: &Claim,
        parsed: Option<Box<dyn Statement>>,
    ) -> Result<Arc<dyn Statement>, JobError> {
        let parse = async {
            if let Some(statement) = parsed {
                return Ok(statement);
            }
            let request = claim.request().await?;
            let (pool, class) = (self.resources.parsing_pool.clone(), claim.rank.class());
            let parse = move || pool.run(class, || Request::parse(&request));
            Ok::<_, JobError>(self.threads.run(parse).await??.statement)
        };
        Ok(stage(self.ticket, debug_span!("parse"), |t| &mut t.parse_ms, parse).await?.into())
    }

    pub async fn verified_proof(&self, statement: Arc<dyn Statement>) -> Result<Vec<u8>, JobError> {
        let (provers, source) = (self.resources.provers.clone(), statement.clone());
        let need = self.threads.run(move || provers.need(&*source)).await??;
        if statement.aggregates() {
            self.resources.provers.keys.hold_srs().await?;
        }
        self.with_either_key(&statement, need).await
    }

    /// Proves with the derived key and then, if that fails, the public key, as far as the circuit has them.
    async fn with_either_key(
        &self,
        statement: &Arc<dyn Statement>,
        need: Need,
    ) -> Result<Vec<u8>, JobError> {
        let (circuit, provers) = (statement.circuit(), &self.resources.provers);
        let (states, mut last) = (&provers.keys.states, None);
        let choices = provers.choices(circuit)?;
        for &key in &choices {
            match self.with_key(statement, key, need).await {
                Ok(proof) => {
                    let derived_fault = match last {
                        Some(NoProof::Proving(fault)) if fault.dependency == Dependency::Key => {
                            Some(fault)
                        }
                        Some(NoProof::Rejected { repeats: true, .. }) => {
                            Some(Dependency::Key.fault(REJECTED))
                        }
                        _ => None,
                    };
                    states.note_proof(circuit, derived_fault.as_ref());
                    self.ticket.update(|job| job.verifying_key = states.verifying_digest(circuit));
                    return Ok(proof);
                }
                Err(why @ (NoProof::Proving(_) | NoProof::Rejected { .. })) => last = Some(why),
                Err(why) => {
                    last = Some(why);
                    break;
                }
            }
        }
        let fault = match last.expect("a circuit has a key to choose") {
            NoProof::Failed(failure) => return Err(failure.into()),
            NoProof::Proving(fault) => states.with_remedy(circuit, fault),
            NoProof::Verifying(fault) => fault,
            // A derived key has no digest to check it against. A canary runs on one prover, so its
            // failure must not stop the others from using the key.
            NoProof::Rejected { repeats: true, .. }
                if states.is_derived_alone(circuit) && self.ticket.tested.is_none() =>
            {
                Dependency::Key.fault(states.rejection(circuit))
            }
            NoProof::Rejected { provers: authors, .. } => match states.audit(circuit) {
                Audit::Damaged(damage) => Dependency::Key.fault(damage),
                Audit::Running => Dependency::Prover.fault(REJECTED),
                // The job is one strike however often it is rejected, so it sets no sound prover aside.
                Audit::NothingFound => {
                    authors
                        .into_iter()
                        .for_each(|prover| provers.blame(prover, self.ticket.id, REJECTED));
                    Dependency::Prover.fault(states.rejection(circuit))
                }
            },
        };
        if fault.dependency == Dependency::Key {
            // A file that has gone is no fault of the copies that other provers have loaded, nor of
            // the circuit's other key.
            provers.keys.survey().await;
            if provers.keys.can_load(circuit) && states.choices(circuit) == choices {
                states.note_fault(circuit, &fault);
            }
        }
        Err(fault.into())
    }

    /// Proves and verifies with one key. A rejected proof is made again on one prover alone, then on a
    /// second, then on the first again. A prover reloads the key only once a wrong answer is known to be
    /// its own. A task's answer is the same on every sound prover, so the accepted proof shows whose
    /// answers were wrong, and a wrong answer that repeats comes from the key.
    async fn with_key(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
        need: Need,
    ) -> Result<Vec<u8>, NoProof> {
        let provers = &self.resources.provers;
        let (mut rejected, mut retries) = (Vec::<Vec<Done>>::new(), Vec::new());
        loop {
            let version = provers.keys.states.derived_version(key.circuit);
            let only = retries.pop().or(self.ticket.tested);
            let avoid = (0..provers.count()).filter(|&other| only.is_some_and(|one| one != other));
            let attempt = Attempt {
                resources: self.resources,
                ticket: self.ticket,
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
                stage(self.ticket, debug_span!("verify"), |t| &mut t.verify_ms, verify).await;
            // Two versions of a derived key give different answers, for which no prover is to blame.
            let is_replaced =
                key.derived && provers.keys.states.derived_version(key.circuit) != version;
            if is_replaced {
                rejected.clear();
                retries.clear();
            }
            match verdict.map_err(NoProof::Verifying)? {
                Some(proof) => {
                    self.judge(key, &rejected, &answers);
                    return Ok(proof);
                }
                None if is_replaced => continue,
                None => {}
            }

            let authors = provers_of(&answers);
            if authors.len() == 1 {
                provers.reload_key(answers[0].prover, key);
            }
            match rejected.last() {
                None => {
                    let mut capable = provers.capable(key, need);
                    capable
                        .retain(|&prover| self.ticket.tested.is_none_or(|tested| tested == prover));
                    capable.sort_by_key(|prover| authors.len() == 1 && authors.contains(prover));
                    retries = if let [first, second, ..] = capable[..] {
                        vec![first, second, first]
                    } else {
                        capable
                    };
                }
                Some(last) if retries.is_empty() => {
                    let repeats = last.iter().zip(&answers).all(|(a, b)| a.answer == b.answer);
                    let provers = provers_of(last).union(&authors).copied().collect();
                    return Err(NoProof::Rejected { provers, repeats });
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
                provers.blame(wrong.prover, self.ticket.id, "it gave a wrong point");
                sound.remove(&wrong.prover);
                if provers_of(answers).len() > 1 {
                    provers.reload_key(wrong.prover, key);
                }
            }
        }
        // A canary uses too little of a GPU to show that the GPU is sound.
        if self.ticket.tested.is_none() {
            sound.into_iter().for_each(|prover| provers.credit(prover));
        }
    }

    /// Returns the proof if upstream's verifier accepts it, and `None` if it is rejected. An error means
    /// that the verifier cannot run, which says nothing of the proof.
    async fn verify(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
        proofs: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Fault> {
        let rank = &self.ticket.rank;
        let pool = rank.class().verifies_on_witness_threads().then(|| self.resources.pool(rank));
        // Upstream's errors hide their causes, so any of them may be a temporary shortage.
        let mut tries_left = VERIFIER_TRIES;
        loop {
            tries_left -= 1;
            match self
                .resources
                .provers
                .keys
                .verify(statement.clone(), proofs.clone(), pool.clone())
                .await
            {
                Err(fault) if tries_left > 0 => warn!("{fault}"),
                Ok(None) => {
                    warn!("the verifier rejected a proof made with the {key} key");
                    return Ok(None);
                }
                verdict => return verdict,
            }
            tokio::time::sleep(SHORTAGE_PAUSE).await;
        }
    }
}
