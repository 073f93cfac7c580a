//! The leases and progress of SQLite's unfinished jobs. One process owns the database, so they stay in
//! its memory, and a claim needs no room on the disk.

use std::collections::{BTreeMap, HashMap};

use clap::ValueEnum;
use tokio::sync::watch;
use uuid::Uuid;

use crate::{
    filecoin::Kind,
    queue::{
        job::{Job, JobStatus},
        rank::{Order, Rank},
        store::types::{Claimed, Count, Lease, Line, Room},
    },
};

struct Record {
    job: watch::Sender<Job>,
    rank: Rank,
    claims: i32,
    starts: u32,
    has_started: bool,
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
        self.records.insert(
            id,
            Record { job: watch::Sender::new(job), rank, claims: 0, starts, has_started: false },
        );
    }

    /// Leases the first job that `room` takes. There is no other replica to leave a job to, so only rank
    /// decides, or age for an overdue claim.
    pub fn claim(&mut self, room: &Room) -> Option<Claimed> {
        let mut wanted = self.unclaimed.iter().filter(|&(&(.., arrival), id)| {
            room.overdue_before.is_none_or(|before| arrival < before)
                && room.takes(&self.records[id].job.borrow())
        });
        let (&order, &id) = match room.overdue_before {
            Some(_) => wanted.min_by_key(|&(&(.., arrival), _)| arrival),
            None => wanted.next(),
        }?;
        self.unclaimed.remove(&order);
        let record = self.records.get_mut(&id).expect("an unclaimed job has a record");
        record.claims += 1;
        let lease = Lease { id, fence: record.claims, starts: record.starts + 1 };
        Some(Claimed {
            job: record.job.clone(),
            lease: Some(lease),
            arrival: record.rank.arrival(),
            host_bytes: 0,
        })
    }

    pub fn holds(&self, lease: Lease) -> bool {
        self.records.get(&lease.id).is_some_and(|record| {
            record.claims == lease.fence && !self.unclaimed.contains_key(&record.rank.order())
        })
    }

    fn leased(&mut self, lease: Lease) -> Option<&mut Record> {
        let holds = self.holds(lease);
        self.records.get_mut(&lease.id).filter(|_| holds)
    }

    pub fn start(&mut self, lease: Lease) {
        if let Some(record) = self.leased(lease) {
            (record.starts, record.has_started) = (lease.starts, true);
        }
    }

    pub fn hand_back(&mut self, lease: Lease, job: &Job) {
        let Some(record) = self.leased(lease) else { return };
        (record.starts, record.has_started) = (lease.starts - 1, false);
        record.job.send_replace(job.clone());
        let order = record.rank.order();
        self.unclaimed.insert(order, lease.id);
    }

    /// What a job's row is to say: whether it runs, and how often it has been started.
    pub fn status(&self, id: Uuid) -> Option<(JobStatus, u32)> {
        let Record { has_started, starts, .. } = *self.records.get(&id)?;
        Some((if has_started { JobStatus::Running } else { JobStatus::Queued }, starts))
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

    pub fn waiting(&self) -> Vec<Job> {
        self.unclaimed.values().map(|id| self.records[id].job.borrow().clone()).collect()
    }

    pub fn line(&self) -> Line {
        let waiting = self.records.values().filter_map(|record| {
            let job = record.job.borrow();
            (job.status() == JobStatus::Queued).then(|| (record.rank.order(), (job.id, job.kind)))
        });
        waiting.collect::<BTreeMap<_, _>>().into_values().collect()
    }

    /// Counts the unfinished jobs by kind. A claimed job counts as queued until it starts.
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
