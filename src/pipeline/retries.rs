//! From an admitted job to its verified proof: the attempts at it, and who is to blame for one that
//! is rejected.

use std::{collections::BTreeSet, sync::Arc};

use tracing::{debug_span, warn};

use super::{
    attempt::Attempt,
    resources::{Resources, blocking, read_request, stage},
};
use crate::{
    failure::Failure,
    filecoin::{Kind, Statement},
    groth16::Need,
    keys::KeyId,
    provers::Done,
    queue::Claim,
};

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
}

impl Proving<'_> {
    /// Tries the derived key, if there is one, and then the public key. `parsed` spares reading the
    /// stored request.
    pub async fn verified_proof(
        &self,
        parsed: Option<Box<dyn Statement>>,
    ) -> Result<Vec<u8>, Failure> {
        let parse = async {
            if let Some(statement) = parsed {
                return Ok(statement);
            }
            let path = self.claim.request().await?;
            blocking(move || Ok(read_request(&path)?.statement)).await
        };
        let statement: Arc<dyn Statement> =
            stage(self.claim, debug_span!("parse"), |t| &mut t.parse_ms, parse).await?.into();

        let (provers, source) = (self.resources.provers.clone(), statement.clone());
        let need = blocking(move || Ok(provers.need(&*source)?)).await?;

        let (circuit, keys) = (statement.circuit(), self.resources.provers.keys.clone());
        let mut derived_failure = None;
        if keys.has_derived(circuit) {
            match self.with_key(&statement, KeyId { circuit, derived: true }, need).await {
                Err(KeyFailure { failure, key_is_at_fault: true }) => {
                    derived_failure = Some(failure)
                }
                Err(KeyFailure { failure: Failure::Prover(_) | Failure::Rejected, .. }) => {}
                outcome => return outcome.map_err(|failed| failed.failure),
            }
        }
        let outcome = self.with_key(&statement, KeyId { circuit, derived: false }, need).await;
        let outcome = outcome.map_err(|failed| failed.failure);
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
                statement,
                key,
                need,
                avoid: avoid.collect(),
            };
            let made = attempt.partition_proofs().await;
            provers.sweep();
            let (proofs, answers) = made?;
            if let Some(proof) = self.verify(statement.clone(), key, proofs).await? {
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

    /// The proof, if upstream's verifier accepts it.
    async fn verify(
        &self,
        statement: Arc<dyn Statement>,
        key: KeyId,
        proofs: Vec<u8>,
    ) -> Result<Option<Vec<u8>>, Failure> {
        let pool = self.resources.pool(&self.claim.rank);
        let verify = blocking(move || {
            let proof = statement.finish(proofs).map_err(Failure::prover)?;
            // Upstream's verifier uses the pool that it is called in, and the global one may be busy
            // with a WindowPoSt's.
            let verdict = match key.circuit.kind {
                Kind::WinningPost => pool.install(|| statement.verify(&proof)),
                _ => statement.verify(&proof),
            };
            match verdict {
                Ok(true) => return Ok(Some(proof)),
                Ok(false) => warn!("the verifier rejected a proof made with the {key} key"),
                // As for a point that is not in its group.
                Err(error) => {
                    warn!("the verifier refused a proof made with the {key} key: {error:#}")
                }
            }
            Ok(None)
        });
        stage(self.claim, debug_span!("verify"), |t| &mut t.verify_ms, verify).await
    }
}
