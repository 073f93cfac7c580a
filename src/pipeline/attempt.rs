//! One attempt at a job: witnesses in batches, their tasks, and each partition's proof.

use std::{ops::Range, sync::Arc};

use futures_util::future::{BoxFuture, FutureExt, try_join};
use rand::rngs::OsRng;
use tracing::{Instrument, Span, debug_span, warn};

use super::{
    admission::CountedWitnesses,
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

type AwaitedTask = BoxFuture<'static, Result<Done, JobError>>;

/// The tasks of some partitions, in the provers' queue.
struct Batch<'a> {
    _counted: CountedWitnesses<'a>,
    _permit: Permit<'a>,
    _key_hold: KeyHold<'a>,
    sums: AwaitedTask,
    quotients: Vec<AwaitedTask>,
}

/// The partitions' proofs, concatenated, and the tasks' answers that they were assembled from, in a fixed
/// order.
type Made = (Vec<u8>, Vec<Done>);

impl Attempt<'_> {
    /// Proves every partition, keeping one batch queued behind the one that the provers are working on.
    pub async fn partition_proofs(&self) -> Result<Made, JobError> {
        let partitions = self.statement.partitions();
        let batches = partitions.div_ceil(self.need.batch);
        let range = |batch: usize| batch * partitions / batches..(batch + 1) * partitions / batches;
        self.ticket.update(|job| job.progress.partitions_done = 0);

        // The first batch checks every partition, so a bad request costs at most its early groups.
        let mut queued = self.queue(range(0), partitions).await?;
        let mut made = Made::default();
        for batch in 1..batches {
            // Run concurrently, since the next batch may be waiting for the permit that this one holds.
            let next = self.queue(range(batch), range(batch).end);
            (queued, ()) = try_join(next, self.assemble(queued, &mut made)).await?;
        }
        self.assemble(queued, &mut made).await?;
        Ok(made)
    }

    /// Makes the witnesses of the partitions in `keep`, and queues their tasks. Also checks the vanilla
    /// proofs of the later partitions, up to `checked_end`.
    async fn queue(&self, keep: Range<usize>, checked_end: usize) -> Result<Batch<'_>, JobError> {
        let (Resources { admission, provers, .. }, rank) = (self.resources, &self.ticket.rank);
        let (job, stored_bytes) = (self.ticket.id, self.need.stored_bytes);
        let permits =
            async { (admission.batches.take(rank).await, admission.synthesis.take(rank).await) };
        let (held, synthesis) = permits.instrument(debug_span!("turn", partitions = ?keep)).await;
        let counted = admission.witness_bytes.count(keep.len() as u64 * stored_bytes);
        // Hold the key only after getting the permits: a job of a lower rank may have them while it waits
        // to evict this key.
        let key_hold = provers.hold_key(job, rank, self.key);

        let (mut witnesses, mut quotients) = (Vec::new(), Vec::new());
        let mut rest = keep.clone();
        while let Some(early) = self.early_group(&rest, witnesses.len()) {
            let made = match self.witnesses(early.clone(), early.clone()).await {
                // Checking the remaining partitions finds this defect again, along with a PoSt's other
                // bad sectors.
                Err(JobError::Failure(_)) => break,
                made => made?,
            };
            quotients.extend(self.push(self.quotients(early.clone(), &made).collect()));
            witnesses.extend(made);
            rest.start = early.end;
        }
        let made = self.witnesses(rest.start..checked_end, rest.clone()).await?;
        drop(synthesis);

        witnesses.extend(made.iter().cloned());
        let mut works = vec![self.work(Step::Sums, keep, witnesses)];
        works.extend(self.quotients(rest, &made));
        let mut pending = self.push(works);
        let sums = pending.remove(0);
        quotients.extend(pending);
        Ok(Batch { _counted: counted, _permit: held, _key_hold: key_hold, sums, quotients })
    }

    /// The next group of partitions to queue ahead of the `rest` of a batch, if any. `sent` have gone
    /// already.
    ///
    /// Provers that lack work get one partition as soon as all the cores can make it, then two, then
    /// four. Each group is made while they prove the one before. The last comes with the batch's sums.
    fn early_group(&self, rest: &Range<usize>, sent: usize) -> Option<Range<usize>> {
        let group = rest.start..rest.start + sent + 1;
        let is_wanted = || sent > 0 || self.resources.provers.lack_work_for(self.key);
        (group.end < rest.end && is_wanted()).then_some(group)
    }

    fn work(
        &self,
        step: Step,
        partitions: Range<usize>,
        witnesses: Vec<Arc<SharedWitness>>,
    ) -> Work {
        Work {
            job: self.ticket.id,
            is_canary: self.ticket.tested.is_some(),
            rank: self.ticket.rank.clone(),
            span: Span::current(),
            step,
            partitions,
            witnesses,
            avoid: self.avoid.clone(),
        }
    }

    fn quotients(
        &self,
        partitions: Range<usize>,
        witnesses: &[Arc<SharedWitness>],
    ) -> impl Iterator<Item = Work> {
        partitions.zip(witnesses).map(|(k, z)| self.work(Step::Quotient, k..k + 1, vec![z.clone()]))
    }

    fn push(&self, works: Vec<Work>) -> Vec<AwaitedTask> {
        let pending = self.resources.provers.push((self.key, self.need), works);
        pending.into_iter().map(FutureExt::boxed).collect()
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
                // The shortage is not the job's fault: connections may have taken every file descriptor,
                // for example.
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
