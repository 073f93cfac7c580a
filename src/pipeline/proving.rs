//! From an admitted job to its verified proof: witnesses, the provers, verification.

use std::{ops::Range, sync::Arc, time::Instant};

use blstrs::G1Projective;
use futures_util::future::{BoxFuture, FutureExt, try_join};
use rand::rngs::OsRng;
use tracing::{Instrument, Span, debug_span, warn};

use super::{
    blocking,
    gate::Permit,
    read_request,
    run::Run,
    tasks::{Done, Step, Work, batch_limit},
};
use crate::{
    filecoin::{KeyId, Priority, Statement},
    groth16::{Blinding, Header, Sums},
    store::{Failure, Timings, ms},
};

/// A proof that fails verification is made once more, with its key read afresh.
const ATTEMPTS: usize = 2;

type Pending<T> = BoxFuture<'static, Result<Done<T>, Failure>>;

/// The tasks of some partitions, in the provers' queue.
struct Batch<'a> {
    _turn: Permit<'a>,
    sums: Pending<(Header, Vec<Sums>)>,
    quotients: Vec<Pending<G1Projective>>,
}

impl Run {
    async fn stage<T>(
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
        let path = self.service.store.spool.path(self.job.borrow().id);
        let parse = blocking(move || parsed.map_or_else(|| Ok(read_request(&path)?.statement), Ok));
        let statement: Arc<dyn Statement> =
            self.stage(debug_span!("parse"), |t| &mut t.parse_ms, parse).await?.into();

        let (circuit, keys) = (statement.circuit(), &self.service.keys);
        let mut derived_failure = None;
        if keys.has_derived(circuit) {
            match self.attempt(&statement, KeyId { circuit, derived: true }).await {
                Err(failure @ (Failure::Key(_) | Failure::Prover(_) | Failure::Rejected)) => {
                    derived_failure = Some(failure)
                }
                outcome => return outcome,
            }
        }
        for _ in 0..ATTEMPTS {
            let outcome = self.attempt(&statement, KeyId { circuit, derived: false }).await;
            if let (Ok(_), Some(failure)) = (&outcome, &derived_failure) {
                warn!("the derived {circuit} key is set aside until the next start: {failure}");
                keys.set_derived_aside(circuit);
            }
            if !matches!(outcome, Err(Failure::Rejected)) {
                return outcome;
            }
        }
        Err(Failure::Rejected)
    }

    async fn attempt(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
    ) -> Result<Vec<u8>, Failure> {
        let proofs = self.partition_proofs(statement, key).await;
        self.service.tasks.withdraw(self.rank);
        let (proofs, statement, tasks) = (proofs?, statement.clone(), self.service.tasks.clone());
        let verify = blocking(move || {
            let proof = statement.finish(proofs).map_err(Failure::prover)?;
            match statement.verify(&proof) {
                Ok(true) => return Ok(proof),
                Ok(false) => warn!("the verifier rejected a proof made with the {key} key"),
                // As for a point that is not in its group.
                Err(error) => {
                    warn!("the verifier refused a proof made with the {key} key: {error:#}")
                }
            }
            tasks.distrust(key);
            Err(Failure::Rejected)
        });
        self.stage(debug_span!("verify"), |t| &mut t.verify_ms, verify).await
    }

    /// Keeps one batch queued behind the one that the provers are on.
    async fn partition_proofs(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
    ) -> Result<Vec<u8>, Failure> {
        let partitions = statement.partitions();
        let batches = partitions.div_ceil(batch_limit(self.job.borrow().witness_bytes));
        let range = |batch: usize| batch * partitions / batches..(batch + 1) * partitions / batches;
        self.job.send_modify(|job| job.progress.partitions_done = 0);

        // Every partition is checked before any reaches a prover.
        let mut queued = self.queue(statement, key, 0..partitions, range(0)).await?;
        let mut proofs = Vec::new();
        for batch in 1..batches {
            // Together, since the next batch may wait for the turn that this one holds.
            let next = self.queue(statement, key, range(batch), range(batch));
            (queued, ()) = try_join(next, self.assemble(queued, &mut proofs)).await?;
        }
        self.assemble(queued, &mut proofs).await?;
        Ok(proofs)
    }

    async fn queue(
        &self,
        statement: &Arc<dyn Statement>,
        key: KeyId,
        check: Range<usize>,
        keep: Range<usize>,
    ) -> Result<Batch<'_>, Failure> {
        let rank = self.rank.of_part(keep.start);
        let turn = self.service.batches.admit(rank, 0).await?;
        let making = self.service.makers.admit(rank, 0).await?;
        let (service, source) = (self.service.clone(), statement.clone());
        let pool = usize::from(self.rank.priority() == Priority::Critical);
        let span = debug_span!("witness", partitions = ?keep);
        let make = blocking(move || {
            Ok(service.witness_pools[pool].install(|| source.witnesses(check, keep))?)
        });
        let witnesses = self.stage(span, |t| &mut t.witness_ms, make).await?;
        drop(making);
        let witnesses: Vec<_> = witnesses.into_iter().map(Arc::new).collect();

        let (tasks, work) =
            (&self.service.tasks, |witnesses| Work { key, witnesses, span: Span::current() });
        let sums = tasks.push(self.rank, work(witnesses.clone()), Step::Sums).boxed();
        let quotients = witnesses
            .into_iter()
            .map(|z| tasks.push(self.rank, work(vec![z]), Step::Quotient).boxed());
        Ok(Batch { _turn: turn, sums, quotients: quotients.collect() })
    }

    async fn assemble(&self, batch: Batch<'_>, proofs: &mut Vec<u8>) -> Result<(), Failure> {
        let (header, sums) = self.record(batch.sums.await?);
        for (sums, quotient) in sums.into_iter().zip(batch.quotients) {
            let quotient = self.record(quotient.await?);
            let proof = debug_span!("assemble")
                .in_scope(|| header.assemble(&sums, quotient, Blinding::random(OsRng)));
            proof.write(&mut *proofs).map_err(Failure::prover)?;
            self.job.send_modify(|job| job.progress.partitions_done += 1);
        }
        Ok(())
    }

    fn record<T>(&self, done: Done<T>) -> T {
        self.job.send_modify(|job| {
            job.timings.key_ms += ms(done.loading);
            job.timings.prove_ms += ms(done.proving);
        });
        done.value
    }
}
