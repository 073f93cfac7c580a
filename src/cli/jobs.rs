//! `proofd jobs` and `proofd cancel`

use std::collections::HashSet;

use anyhow::{Context, Result, anyhow};
use clap::ArgGroup;
use uuid::Uuid;

use super::{client::Remote, output};
use crate::{
    api::http::Job,
    client::{Client, Error, Trouble},
    exit::Exit,
    filecoin::Kind,
    queue::JobStatus,
};

/// The most jobs in one answer of the service.
const PAGE_JOBS: usize = 1000;

/// The filters of `GET /proofs`.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    #[arg(long, value_enum, ignore_case = true)]
    status: Option<JobStatus>,

    #[arg(long, value_enum, ignore_case = true)]
    kind: Option<Kind>,

    /// A number, or an ID address such as f01000
    #[arg(long, value_name = "ID")]
    miner_id: Option<String>,

    /// A type's name, or with --kind also the chain's number
    #[arg(long, value_name = "TYPE")]
    registered_proof: Option<String>,

    #[arg(long, value_name = "N")]
    sector_number: Option<u64>,

    #[arg(long, value_name = "K")]
    partition_index: Option<u32>,

    /// The caller's own name for the job, such as s-t01000-7
    #[arg(long, value_name = "ID")]
    request_id: Option<String>,
}

impl Filters {
    /// The newest jobs that match, up to `limit`.
    fn find(&self, client: &Client, limit: usize) -> Result<Vec<Job>> {
        let (mut jobs, mut cursor) = (Vec::new(), None);
        loop {
            let query = [
                ("status", self.status.map(output::name)),
                ("kind", self.kind.map(output::name)),
                ("miner_id", self.miner_id.clone()),
                ("registered_proof", self.registered_proof.clone()),
                ("sector_number", self.sector_number.map(|number| number.to_string())),
                ("partition_index", self.partition_index.map(|index| index.to_string())),
                ("request_id", self.request_id.clone()),
                ("limit", Some(PAGE_JOBS.min(limit - jobs.len()).to_string())),
                ("cursor", cursor.map(|cursor: i64| cursor.to_string())),
            ];
            let query = query.into_iter().filter_map(|(name, value)| Some((name, value?)));
            let page = client.list(&query.collect::<Vec<_>>())?;
            jobs.extend(page.jobs);
            cursor = page.next_cursor;
            if cursor.is_none() || jobs.len() >= limit {
                return Ok(jobs);
            }
        }
    }
}

/// The flags that `jobs` and `cancel` share.
#[derive(clap::Args)]
struct Query {
    /// Print an array of jobs as the API shows them, in place of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    remote: Remote,

    #[command(flatten)]
    filters: Filters,
}

#[derive(clap::Args)]
pub struct List {
    /// The most jobs to show
    #[arg(long, default_value_t = 20, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: u32,

    #[command(flatten)]
    query: Query,
}

const FILTERS: [&str; 7] = [
    "status",
    "kind",
    "miner_id",
    "registered_proof",
    "sector_number",
    "partition_index",
    "request_id",
];

#[derive(clap::Args)]
#[command(group = ArgGroup::new("jobs").required(true).multiple(true).arg("ids").args(FILTERS))]
pub struct Cancel {
    /// The jobs, as `proofd jobs` lists them
    #[arg(value_name = "ID", conflicts_with_all = FILTERS)]
    ids: Vec<Uuid>,

    #[command(flatten)]
    query: Query,
}

/// What a job is doing, or how it has ended.
fn detail(job: &Job) -> String {
    let detail = match (&job.error, &job.waiting_for, job.status) {
        (Some(problem), ..) => format!("{}: {}", problem.code, problem.detail),
        (_, Some(fault), _) => format!("it waits: {fault}"),
        (.., JobStatus::Succeeded) => format!("{:.1} s", job.timings.total_ms as f64 / 1e3),
        (.., JobStatus::Running) => {
            format!("{} of {} partitions", job.progress.partitions_done, job.progress.partitions)
        }
        _ => job.queue_position.map(|place| format!("place {place}")).unwrap_or_default(),
    };
    job.replica.iter().fold(detail, |detail, replica| format!("{detail} on {replica}"))
}

fn print(jobs: &[Job], json: bool) -> Result<()> {
    if json {
        return output::json(&jobs);
    }
    let row = |job: &Job| {
        let subject = [
            job.subject.sector_number.map(|number| format!("sector {number}")),
            job.subject.partition_index.map(|index| format!("partition {index}")),
            job.subject.request_id.clone(),
        ];
        [
            job.id.to_string(),
            job.kind.to_string(),
            job.miner_id.map(|miner| miner.to_string()).unwrap_or_default(),
            subject.into_iter().flatten().next().unwrap_or_default(),
            job.accepted_at.strftime("%F %T").to_string(),
            output::name(job.status),
            detail(job),
        ]
    };
    let head =
        ["JOB", "KIND", "MINER", "FOR", "ACCEPTED (UTC)", "STATUS", "DETAIL"].map(Into::into);
    output::table(&[head].into_iter().chain(jobs.iter().map(row)).collect::<Vec<_>>())
}

impl List {
    pub fn run(self) -> Result<()> {
        let Query { json, remote, filters } = self.query;
        print(&filters.find(&remote.client()?, self.limit as usize)?, json)
    }
}

impl Cancel {
    /// The jobs that match the filters and have not ended. Queued jobs come first, so that cancelling a
    /// running job starts none of them.
    fn matching(&self, client: &Client) -> Result<Vec<Uuid>> {
        let (mut ids, mut seen) = (Vec::new(), HashSet::new());
        // A job may move either way between two lists.
        for status in [JobStatus::Queued, JobStatus::Running, JobStatus::Queued] {
            if self.query.filters.status.is_none_or(|asked| asked == status) {
                let filters = Filters { status: Some(status), ..self.query.filters.clone() };
                let found = filters.find(client, usize::MAX)?.into_iter().map(|job| job.id);
                ids.extend(found.filter(|&id| seen.insert(id)));
            }
        }
        Ok(ids)
    }

    pub fn run(self) -> Result<()> {
        if !matches!(self.query.filters.status, None | Some(JobStatus::Queued | JobStatus::Running))
        {
            return Err(Exit::Usage.with(anyhow!("only a queued or running job can be cancelled")));
        }
        let client = self.query.remote.client()?;
        let ids = if self.ids.is_empty() { self.matching(&client)? } else { self.ids.clone() };
        let (mut ended, mut unknown) = (Vec::new(), Vec::new());
        let outcome = ids.iter().try_for_each(|&id| {
            match client.cancel_job(id) {
                Err(Error::Trouble(Trouble::JobLost(_))) => unknown.push(id.to_string()),
                answer => ended.push(answer.with_context(|| format!("cannot cancel job {id}"))?),
            }
            anyhow::Ok(())
        });
        print(&ended, self.query.json)?;
        match outcome {
            Ok(()) if !unknown.is_empty() => {
                Err(Exit::Input.with(anyhow!("there is no job {}", unknown.join(", "))))
            }
            outcome => outcome,
        }
    }
}
