//! One attempt at a job: witnesses in batches, their tasks, and each partition's proof.

use std::{ops::Range, sync::Arc};

use futures_util::future::{BoxFuture, FutureExt, try_join};
use rand::rngs::OsRng;
use tracing::{Instrument, Span, debug_span, warn};

use super::{
    gate::Permit,
    resources::{Resources, SHORTAGE_PAUSE, Threads, Ticket, stage},
};
use crate::{
    failure::JobError,
    filecoin::Statement,
    groth16::{Blinding, Need},
    keys::KeyId,
    provers::{Done, KeyHold, SharedWitness, Work},
    queue::ms,
    worker::{Answer, Step},
};

pub struct Attempt<'a> {
    pub resources: &'a Resources,
    pub ticket: &'a Ticket<'a>,
    pub threads: &'a Threads,
    pub statement: &'a Arc<dyn Statement>,
    pub key: KeyId,
    pub need: Need,
    pub avoid: Vec<usize>,
}

type Pending = BoxFuture<'static, Result<Done, JobError>>;

/// The tasks of some partitions, in the provers' queue.
struct Batch<'a> {
    _permit: Permit<'a>,
    _key_hold: KeyHold<'a>,
    sums: Pending,
    quotients: Vec<Pending>,
}

/// The partitions' proofs end to end, and the answers that they were made of, in a fixed order.
type Made = (Vec<u8>, Vec<Done>);

impl Attempt<'_> {
    /// Keeps one batch queued behind the one that the provers are on.
    pub async fn partition_proofs(&self) -> Result<Made, JobError> {
        let partitions = self.statement.partitions();
        let batches = partitions.div_ceil(self.need.batch);
        let range = |batch: usize| batch * partitions / batches..(batch + 1) * partitions / batches;
        self.ticket.update(|job| job.progress.partitions_done = 0);

        // Every partition is checked before any reaches a prover.
        let mut queued = self.queue(0..partitions, range(0)).await?;
        let mut made = Made::default();
        for batch in 1..batches {
            // Together, since the next batch may wait for the turn that this one holds.
            let next = self.queue(range(batch), range(batch));
            (queued, ()) = try_join(next, self.assemble(queued, &mut made)).await?;
        }
        self.assemble(queued, &mut made).await?;
        Ok(made)
    }

    async fn queue(&self, check: Range<usize>, keep: Range<usize>) -> Result<Batch<'_>, JobError> {
        let (Resources { admission, provers, .. }, rank) = (self.resources, &self.ticket.rank);
        let (job, stored_bytes) = (self.ticket.id, self.need.stored_bytes);
        let turns = async {
            let turn = admission.batches.admit(rank, keep.len() as u64 * stored_bytes).await?;
            Ok::<_, JobError>((turn, admission.synthesis.admit(rank, 0).await?))
        };
        let (turn, synthesis) = turns.instrument(debug_span!("turn", partitions = ?keep)).await?;
        // Not before its turn, which a job of a lower rank may hold while it waits to evict this key.
        let key_hold = provers.hold_key(job, rank, self.key);
        let witnesses = self.witnesses(check, keep.clone()).await?;
        drop(synthesis);

        let work = |step: Step, partitions: Range<usize>, witnesses: Vec<Arc<SharedWitness>>| {
            let (rank, span, avoid) = (rank.clone(), Span::current(), self.avoid.clone());
            Work {
                job,
                is_canary: self.ticket.tested.is_some(),
                rank,
                span,
                step,
                partitions,
                witnesses,
                avoid,
            }
        };
        let mut works = vec![work(Step::Sums, keep.clone(), witnesses.clone())];
        works.extend(keep.zip(witnesses).map(|(k, z)| work(Step::Quotient, k..k + 1, vec![z])));
        let pending = provers.push((self.key, self.need), works).into_iter();
        let mut quotients: Vec<Pending> = pending.map(FutureExt::boxed).collect();
        Ok(Batch { _permit: turn, _key_hold: key_hold, sums: quotients.remove(0), quotients })
    }

    async fn witnesses(
        &self,
        check: Range<usize>,
        keep: Range<usize>,
    ) -> Result<Vec<Arc<SharedWitness>>, JobError> {
        loop {
            let (pool, source) = (self.resources.pool(&self.ticket.rank), self.statement.clone());
            let (span, check, keep) =
                (debug_span!("witness", partitions = ?keep), check.clone(), keep.clone());
            let make = self.threads.run(move || pool.install(|| source.witnesses(check, keep)));
            match stage(self.ticket, span, |t| &mut t.witness_ms, make).await?? {
                Ok(made) => return Ok(made.into_iter().map(|z| Arc::new(z.into())).collect()),
                // As when connections have taken every file descriptor, which is no fault of the job.
                Err(error) => warn!("its witnesses wait for room: {error}"),
            }
            tokio::time::sleep(SHORTAGE_PAUSE).await;
        }
    }

    async fn assemble(
        &self,
        batch: Batch<'_>,
        (proofs, answers): &mut Made,
    ) -> Result<(), JobError> {
        let shared = self.timed(batch.sums.await?);
        let Answer::Sums(header, sums) = &shared.answer else { unreachable!("the step was sums") };
        for (sums, quotient) in sums.iter().zip(batch.quotients) {
            let done = self.timed(quotient.await?);
            let Answer::Quotient(quotient) = done.answer else {
                unreachable!("the step was a quotient")
            };
            let proof = debug_span!("assemble")
                .in_scope(|| header.assemble(sums, quotient, Blinding::random(OsRng)));
            proof.write(&mut *proofs).expect("a vector takes any bytes");
            answers.push(done);
            self.ticket.update(|job| job.progress.partitions_done += 1);
        }
        answers.push(shared);
        Ok(())
    }

    fn timed(&self, done: Done) -> Done {
        self.ticket.update(|job| {
            job.timings.key_ms += ms(done.loading);
            job.timings.prove_ms += ms(done.proving);
        });
        done
    }
}
