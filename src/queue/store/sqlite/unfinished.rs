//! The leases and progress of SQLite's unfinished jobs. One process owns the database, so they stay in
//! its memory, and a claim needs no room on the disk.

use std::collections::{BTreeMap, HashMap};

use clap::ValueEnum;
use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    filecoin::Kind,
    queue::{
        job::{Job, JobStatus, State},
        rank::{Class, Order, Rank},
        store::types::{Claimed, Count, Lease, Line},
    },
};

struct Record {
    job: watch::Sender<Job>,
    rank: Rank,
    claims: i32,
    starts: u32,
}

#[derive(Default)]
pub struct Unfinished {
    records: HashMap<Uuid, Record>,
    unclaimed: BTreeMap<Order, Uuid>,
}

impl Unfinished {
    pub fn add(&mut self, job: Job, arrival: i64, starts: u32) {
        let (id, rank) = (job.id, Rank::of(&job, arrival));
        self.unclaimed.insert(rank.order(), id);
        self.records.insert(id, Record { job: watch::Sender::new(job), rank, claims: 0, starts });
    }

    /// The first job of class `least` or a more urgent one.
    pub fn claim(&mut self, least: Class) -> Option<Claimed> {
        let wanted = |(_, id): &(&Order, &Uuid)| self.records[id].rank.class() >= least;
        let (&order, &id) = self.unclaimed.iter().find(wanted)?;
        self.unclaimed.remove(&order);
        let record = self.records.get_mut(&id).expect("an unclaimed job has a record");
        record.claims += 1;
        let lease = Lease { id, fence: record.claims, starts: record.starts + 1 };
        Some(Claimed {
            job: record.job.clone(),
            lease,
            arrival: record.rank.arrival(),
            host_bytes: 0,
        })
    }

    pub fn holds(&self, lease: Lease) -> bool {
        self.records.get(&lease.id).is_some_and(|record| {
            record.claims == lease.fence && !self.unclaimed.contains_key(&record.rank.order())
        })
    }

    /// Returns false if the lease is lost.
    pub fn hand_back(&mut self, lease: Lease, starts: u32) -> bool {
        let holds = self.holds(lease);
        let Some(record) = self.records.get_mut(&lease.id).filter(|_| holds) else { return false };
        record.starts = starts;
        record
            .job
            .send_modify(|job| (job.state, job.progress.partitions_done) = (State::Queued, 0));
        self.unclaimed.insert(record.rank.order(), lease.id);
        true
    }

    /// Sends a job's followers its end, and forgets it.
    pub fn end(&mut self, job: &Job) {
        if let Some(record) = self.records.remove(&job.id) {
            self.unclaimed.remove(&record.rank.order());
            record.job.send_replace(job.clone());
        }
    }

    pub fn follow(&self, id: Uuid) -> Option<watch::Receiver<Job>> {
        self.records.get(&id).map(|record| record.job.subscribe())
    }

    pub fn line(&self) -> Line {
        let waiting = self.records.values().filter_map(|record| {
            let job = record.job.borrow();
            (job.status() == JobStatus::Queued).then(|| (record.rank.order(), (job.id, job.kind)))
        });
        waiting.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// A claimed job counts as queued until it starts.
    pub fn census(&self) -> Vec<Count> {
        let count = |&kind: &Kind| {
            let jobs = self.records.values().map(|record| record.job.borrow());
            let (all, queued) =
                jobs.filter(|job| job.kind == kind).fold((0, 0), |(all, queued), job| {
                    (all + 1, queued + usize::from(job.status() == JobStatus::Queued))
                });
            Count { kind, queued, running: all - queued }
        };
        Kind::value_variants().iter().map(count).collect()
    }
}
