//! `proofd bench-queue`: the fleet's own code for storing, claiming, renewing and following jobs, with a
//! pause in the place of each proof.

use std::{fs, io::Write, path::PathBuf, sync::Arc, time::Duration};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use parking_lot::Mutex;
use rand::{RngCore, rngs::OsRng};
use serde_json::json;
use tokio::{
    sync::Semaphore,
    task::JoinSet,
    time::{Instant, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    filecoin::{Kind, Priority},
    queue::{
        Claim, Claimant, Class, Entry, Filter, Job, JobState, Offer, OfferedKey, Postgres, Queue,
        Store,
    },
    values::duration,
};

/// The simulated jobs' key. No real replica offers it, and no simulated one offers another.
const KEY: &str = "simulated";
const PARTITIONS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// An empty database, with up to seven connections free for each replica
    #[arg(value_name = "DATABASE_URL")]
    url: String,

    #[arg(long, default_value_t = 125, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    replicas: u16,

    /// How many GPUs each replica has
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
    /// Each job's time from its acceptance to its claim. `fetching` is from the claim to having the request.
    waiting: Vec<Duration>,
    fetching: Vec<Duration>,
    /// Each job's time from its end until its client sees that.
    answering: Vec<Duration>,
}

struct Simulation {
    args: Args,
    request: Bytes,
    record: Mutex<Record>,
}

fn spread(times: &mut [Duration]) -> serde_json::Value {
    times.sort();
    let ms = |share: f64| times[((times.len() - 1) as f64 * share) as usize].as_millis() as u64;
    json!({"median": ms(0.5), "p99": ms(0.99), "max": ms(1.0)})
}

/// A replica's simulated provers.
struct Gpus {
    simulation: Arc<Simulation>,
    idle: Semaphore,
}

impl Gpus {
    async fn prove(&self, claim: Claim) -> Result<()> {
        let (Simulation { args, record, .. }, start) = (&*self.simulation, Instant::now());
        record.lock().waiting.push(Duration::from_millis(claim.job().age_ms()));
        claim.request().await?;
        record.lock().fetching.push(start.elapsed());
        let gpu = self.idle.acquire().await?;
        let start = Instant::now();
        record.lock().proofs.push(start);
        for done in 1..=PARTITIONS {
            sleep_until(start + args.proof_time * done as u32 / PARTITIONS as u32).await;
            claim.update(|job| job.progress.partitions_done = done);
        }
        drop(gpu);
        claim.end(JobState::Succeeded(vec![0; 192 * PARTITIONS])).await;
        Ok(())
    }
}

impl Claimant for Gpus {
    fn offer(&self, _: &[(Class, u64)]) -> Offer {
        let key = OfferedKey { name: KEY.into(), kind: Kind::Porep, loaded: true, host_bytes: 0 };
        let provers = self.simulation.args.gpus.into();
        Offer { provers, ready: provers, is_in_doubt: false, keys: vec![key] }
    }

    fn run(self: &Arc<Self>, claim: Claim) {
        let gpus = self.clone();
        tokio::spawn(async move {
            // The job's lease runs out, and the count of proofs shows if it is made twice.
            if let Err(error) = gpus.prove(claim).await {
                tracing::warn!("a job starts over: {error}");
            }
        });
    }
}

impl Simulation {
    async fn serve(self: Arc<Self>, replica: Arc<Queue>) {
        let gpus = Arc::new(Gpus { idle: Semaphore::new(self.args.gpus.into()), simulation: self });
        replica.keep_claiming(&gpus, &CancellationToken::new()).await
    }

    /// Submits one job and waits for its end, asking the database what `POST /proofs` and
    /// `GET /proofs/{id}?wait` do.
    async fn submit(self: Arc<Self>, replica: Arc<Queue>) -> Result<()> {
        let (body_bytes, key) = (self.request.len() as u64, Some(KEY.into()));
        let job = Job { body_bytes, key, ..Job::blank(Kind::Porep, Priority::Normal, PARTITIONS) };
        let (id, start, request, max_waiting) =
            (job.id, Instant::now(), self.request.clone(), self.args.count as usize);
        let entry =
            Entry { job, request, spooled: None, fingerprint: None, host_bytes: 0, max_waiting };
        replica.store.insert(entry).await?;
        self.record.lock().accepting.push(start.elapsed());
        let job = replica.job(id, Duration::MAX).await?.context("a job is lost")?;
        let late = job.age_ms().saturating_sub(job.timings.total_ms);
        self.record.lock().answering.push(Duration::from_millis(late));
        Ok(())
    }

    async fn run(self: Arc<Self>) -> Result<()> {
        let Args { url, replicas, gpus, proof_time, interval, count, .. } = &self.args;
        let (mut fleet, data) = (Vec::new(), tempfile::tempdir()?);
        for index in 0..*replicas {
            let database = Postgres::connect(url, Duration::from_secs(30), "bench-queue").await?;
            let store = Store::open(&data.path().join(index.to_string()), Some(database)).await?;
            let any = Filter { limit: 1, ..Filter::default() };
            ensure!(
                store.list(any).await?.0.is_empty(),
                "the database holds jobs: give it an empty one"
            );
            fleet.push(Queue::start(store, |_| ()));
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
        let mut small = vec![0; 4096];
        OsRng.fill_bytes(&mut small);
        let read = |path: &PathBuf| {
            fs::read(path).with_context(|| format!("cannot read {}", path.display()))
        };
        let request = self.request.as_ref().map_or(Ok(small), read)?.into();
        crate::api::raise_file_limit()?;
        let simulation = Arc::new(Simulation { args: self, request, record: Mutex::default() });
        let runtime = tokio::runtime::Runtime::new()?;
        let outcome = runtime.block_on(simulation.run());
        runtime.shutdown_background();
        outcome
    }
}
