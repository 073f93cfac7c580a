//! `proofd bench-queue`: the fleet's own code for storing, claiming, renewing and following jobs, with a
//! pause in the place of each proof.

use std::{
    io::Write,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rand::{RngCore, rngs::OsRng};
use serde_json::json;
use tempfile::{NamedTempFile, TempPath};
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use super::serve::duration;
use crate::{
    filecoin::{Kind, Priority},
    fleet::{Claim, Key, Offer, Replica},
    store::{Entry, Filter, Job, Postgres, State},
};

/// No real replica has this key, and no simulated one has another.
const KEY: &str = "simulated";
const PARTITIONS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// An empty database, with up to seven connections free for each replica
    #[arg(value_name = "DATABASE_URL")]
    url: String,

    #[arg(long, default_value_t = 125, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    replicas: u16,

    /// Of each replica
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    gpus: u16,

    /// How long a GPU takes over a job
    #[arg(long, default_value = "5s", value_name = "TIME", value_parser = duration)]
    proof_time: Duration,

    /// The time between arrivals
    #[arg(long, default_value = "5ms", value_name = "TIME", value_parser = duration)]
    interval: Duration,

    #[arg(long, default_value_t = 12_000, value_name = "N", value_parser = clap::value_parser!(u32).range(2..))]
    count: u32,

    /// Every job's request [default: 4 KiB of random bytes]
    #[arg(long, value_name = "FILE")]
    request: Option<PathBuf>,
}

#[derive(Default)]
struct Record {
    /// When each proof began on its GPU.
    proofs: Vec<Instant>,
    accepting: Vec<Duration>,
    /// From acceptance to the claim, and on to having the request.
    waiting: Vec<Duration>,
    fetching: Vec<Duration>,
    /// From the end to the client's seeing it.
    answering: Vec<Duration>,
}

struct Simulation {
    args: Args,
    request: PathBuf,
    record: Mutex<Record>,
}

fn spread(times: &mut [Duration]) -> serde_json::Value {
    times.sort();
    let ms = |share: f64| times[((times.len() - 1) as f64 * share) as usize].as_millis() as u64;
    json!({"median": ms(0.5), "p99": ms(0.99), "max": ms(1.0)})
}

impl Simulation {
    async fn prove(&self, database: &Postgres, gpus: &Semaphore, claim: Claim) -> Result<()> {
        let (mut job, start) = (claim.job.borrow().clone(), Instant::now());
        self.record.lock().waiting.push(Duration::from_millis(job.age_ms()));
        database.download(&job, Path::new("/dev/null")).await?;
        self.record.lock().fetching.push(start.elapsed());
        let gpu = gpus.acquire().await?;
        let start = Instant::now();
        self.record.lock().proofs.push(start);
        for done in 1..=PARTITIONS {
            sleep_until(start + self.args.proof_time * done as u32 / PARTITIONS as u32).await;
            claim.job.send_modify(|job| job.progress.partitions_done = done);
        }
        drop(gpu);
        (job.state, job.timings.total_ms) =
            (State::Succeeded(vec![0; 192 * PARTITIONS]), job.age_ms());
        database.end(&job, Some(claim.lease)).await?;
        Ok(())
    }

    async fn serve(self: Arc<Self>, replica: Arc<Replica>) {
        let provers = usize::from(self.args.gpus);
        let gpus = Arc::new(Semaphore::new(provers));
        let key = || Key { name: KEY.into(), loaded: true, host_bytes: 0 };
        let start = |claim: Claim| {
            let (own, database, gpus) = (self.clone(), replica.database.clone(), gpus.clone());
            tokio::spawn(async move {
                // Its lease runs out, and the count of proofs shows if it is made twice.
                if let Err(error) = own.prove(&database, &gpus, claim).await {
                    tracing::warn!("a job starts over: {error}");
                }
            });
        };
        let never = CancellationToken::new();
        replica.claim_jobs(|_| Offer { provers, keys: vec![key()] }, start, &never).await
    }

    /// What `POST /proofs` and `GET /proofs/{id}?wait` ask of the database.
    async fn submit(self: Arc<Self>, replica: Arc<Replica>) -> Result<()> {
        let body_bytes = self.request.metadata()?.len();
        let job = Job { body_bytes, ..Job::blank(Kind::Porep, Priority::Normal, PARTITIONS) };
        let (id, start, database) = (job.id, Instant::now(), &replica.database);
        let mut request = TempPath::try_from_path(&self.request)?;
        request.disable_cleanup(true);
        database.queued(self.args.count as usize).await?;
        database
            .insert(&Entry { job, request, fingerprint: None, key: KEY.into(), host_bytes: 0 })
            .await?;
        self.record.lock().accepting.push(start.elapsed());
        let job = database.get(&[id]).await?.pop().context("a job is lost")?;
        let job = replica.followers.follow(job).wait_for(Job::has_ended).await?.clone();
        let late = job.age_ms().saturating_sub(job.timings.total_ms);
        self.record.lock().answering.push(Duration::from_millis(late));
        Ok(())
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        let Args { url, replicas, gpus, proof_time, interval, count, .. } = &self.args;
        let mut fleet = Vec::new();
        for _ in 0..*replicas {
            let database = Postgres::connect(url, Duration::from_secs(30)).await?;
            let any = Filter { status: None, kind: None, miner_id: None, cursor: None, limit: 0 };
            let empty = database.page_and_one_more(any).await?.is_empty();
            ensure!(empty, "the database holds jobs: give it an empty one");
            fleet.push(Replica::join(database));
        }
        fleet.iter().for_each(|replica| drop(tokio::spawn(self.clone().serve(replica.clone()))));

        let (start, mut clients) = (Instant::now(), JoinSet::new());
        for (index, replica) in (0..*count).zip(fleet.iter().cycle()) {
            sleep_until(start + *interval * index).await;
            clients.spawn(self.clone().submit(replica.clone()));
        }
        while let Some(ended) = clients.join_next().await {
            ended??;
        }

        // The middle half of the proofs, which leaves out the fleet's filling and emptying.
        let record = &mut *self.record.lock();
        let (first, last) = (record.proofs.len() / 4, record.proofs.len() * 3 / 4);
        let rate =
            (last - first) as f64 / (record.proofs[last] - record.proofs[first]).as_secs_f64();
        let gpus = u32::from(*replicas) * u32::from(*gpus);
        let report = json!({
            "gpus": gpus, "jobs": count, "proofs_made": record.proofs.len(),
            "jobs_per_second": rate, "gpu_busy": rate * proof_time.as_secs_f64() / f64::from(gpus),
            "accept_ms": spread(&mut record.accepting), "until_claim_ms": spread(&mut record.waiting),
            "fetch_ms": spread(&mut record.fetching), "answer_ms": spread(&mut record.answering),
        });
        Ok(writeln!(std::io::stdout(), "{report:#}")?)
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let (mut bytes, mut small) = ([0; 4096], NamedTempFile::new()?);
        OsRng.fill_bytes(&mut bytes);
        small.write_all(&bytes)?;
        let request = self.request.clone().unwrap_or_else(|| small.path().into());
        request.metadata().with_context(|| format!("cannot read {}", request.display()))?;
        super::serve::raise_file_limit()?;
        let simulation = Arc::new(Simulation { args: self, request, record: Mutex::default() });
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(simulation.run());
        runtime.shutdown_background();
        outcome
    }
}
