//! Times what `proofd lotus-worker` adds to a 32 GiB PoSt, and measures its memory.
//!
//! `cargo bench --bench lotus_worker` runs the real program among stand-ins: a miner, storage that
//! answers in 50 ms, and a service that answers as soon as it has a request. So the whole time of a call
//! is the worker's, and no GPU, key or sector is needed.

use std::{
    collections::HashMap,
    fs,
    io::{BufRead, BufReader},
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use axum::{
    Json, Router,
    body::{Body, Bytes},
    http::StatusCode,
    routing::{delete, get, post},
};
use base64::{Engine, prelude::BASE64_STANDARD};
use filecoin_proofs_api::post::generate_fallback_sector_challenges;
use http_body_util::BodyExt;
use proofd::unstable::{Circuit, Kind, ProofType, Sample, SectorSize, replica_cid};
use serde_json::{Value, json};
use tokio::{net::TcpListener, runtime::Runtime, time::sleep};

const STORAGE_TIME: Duration = Duration::from_millis(50);
/// The chain's number for StackedDrg32GiBV1_1.
const SEAL_PROOF: u64 = 8;

/// A PoSt's call, and what storage has for it.
struct Post {
    /// Of the worker's session, and its method.
    path: &'static str,
    method: &'static str,
    params: Value,
    vanilla_proofs: HashMap<u64, Bytes>,
}

impl Post {
    fn sample(kind: Kind) -> Result<Arc<Self>> {
        let proof_type = ProofType::current(Circuit { kind, size: SectorSize::GiB32 });
        let request: Value = serde_json::from_slice(&Sample::new(proof_type, 0).request()?)?;
        let randomness = hex::serde::deserialize(&request["randomness"])?;
        let (mut sectors, mut vanilla_proofs) = (Vec::new(), HashMap::new());
        for proof in serde_json::from_value::<Vec<String>>(request["vanilla_proofs"].clone())? {
            let proof = BASE64_STANDARD.decode(proof)?;
            let (number, comm_r): (u64, [u8; 32]) = bincode::deserialize(&proof)?;
            let id = number.into();
            let leaves = generate_fallback_sector_challenges(
                proof_type.post(),
                &randomness,
                &[id],
                [0; 32],
            )?;
            sectors.push(json!({
                "SealProof": SEAL_PROOF, "SectorNumber": number, "Challenge": leaves[&id],
                "SealedCID": {"/": replica_cid(comm_r)}, "Update": false,
            }));
            vanilla_proofs.insert(number, proof.into());
        }
        let (number, randomness) = (proof_type.number(), BASE64_STANDARD.encode(randomness));
        let (path, method, params) = match kind {
            Kind::WindowPost => {
                ("windowpost", "GenerateWindowPoSt", json!([number, 1000, sectors, 0, randomness]))
            }
            _ => ("winningpost", "GenerateWinningPoSt", json!([number, 1000, sectors, randomness])),
        };
        Ok(Arc::new(Self { path, method, params, vanilla_proofs }))
    }
}

/// The miner, its storage and the service, at one URL. The miner never calls the worker by itself.
fn stand_ins(url: String, sample: Arc<Post>, index_time: Duration) -> Router {
    let miner = async move |Json(call): Json<Value>| {
        let result = match call["method"].as_str().unwrap_or_default() {
            "Filecoin.AuthVerify" => json!(["admin"]),
            "Filecoin.StorageFindSector" => {
                sleep(index_time).await;
                json!([{"ID": "storage", "BaseURLs": [format!("{url}/remote")]}])
            }
            _ => Value::Null,
        };
        Json(json!({"result": result}))
    };
    let storage = async move |Json(read): Json<Value>| {
        sleep(STORAGE_TIME).await;
        let number = read["Sector"]["SectorNumber"].as_u64().unwrap_or_default();
        sample.vanilla_proofs.get(&number).cloned().ok_or(StatusCode::INTERNAL_SERVER_ERROR)
    };
    let service = async |mut request: Body| {
        while let Some(Ok(_)) = request.frame().await {}
        let stages = ["queued", "parse", "witness", "key", "prove", "verify", "total"];
        let timings: Value = stages.into_iter().map(|stage| (format!("{stage}_ms"), 0)).collect();
        Json(json!({
            "id": uuid::Uuid::nil(), "kind": "window_post", "status": "succeeded", "proof": "Bw==",
            "priority": "high", "durable": true, "accepted_at": "2030-01-01T00:00:00Z", "miner_id": 1000,
            "trace_id": "", "progress": {"partitions_done": 1, "partitions": 1}, "timings": timings,
        }))
    };
    Router::new()
        .route("/rpc/v0", post(miner))
        .route("/remote/vanilla/single", post(storage))
        .route("/proofs", post(service))
        .route("/proofs/{id}", delete(async || ()))
        .route("/readyz", get(async || ()))
}

struct Worker {
    process: Child,
    url: String,
}

impl Worker {
    fn start(stand_ins: &str) -> Result<Self> {
        let mut process = Command::new(env!("CARGO_BIN_EXE_proofd"))
            .args(["lotus-worker", "--windowpost", "--winningpost", "--sealing=false"])
            .args(["--listen=127.0.0.1:0", "--url", stand_ins])
            .env("MINER_API_INFO", format!("token:{stand_ins}"))
            .env("PROOFD_LOG", "error")
            .stdout(Stdio::piped())
            .spawn()?;
        let mut line = String::new();
        BufReader::new(process.stdout.take().context("it has no output")?).read_line(&mut line)?;
        Ok(Self { process, url: line.trim().replace("listening on ", "") })
    }

    fn call(&self, post: &Post) -> Result<()> {
        let call =
            json!({"id": 1, "method": format!("Filecoin.{}", post.method), "params": post.params});
        let agent: ureq::Agent = ureq::Agent::config_builder().proxy(None).build().into();
        let request = agent.post(format!("{}/{}/rpc/v0", self.url, post.path));
        let answer = request.header("Authorization", "Bearer token").send(call.to_string())?;
        let answer = answer.into_body().read_to_string()?;
        ensure!(answer.contains("Bw=="), "the worker answers {answer:.400}");
        Ok(())
    }

    /// The most memory that the whole process has had resident.
    fn peak_mib(&self) -> Result<u64> {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB"));
        Ok(peak.context("there is no VmHWM")?.trim().parse::<u64>()? >> 10)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

fn measure(post: &Arc<Post>, index_time: Duration, at_once: usize, runs: usize) -> Result<()> {
    let runtime = Runtime::new()?;
    let listener = runtime.block_on(TcpListener::bind("127.0.0.1:0"))?;
    let url = format!("http://{}", listener.local_addr()?);
    runtime.spawn(
        axum::serve(listener, stand_ins(url.clone(), post.clone(), index_time)).into_future(),
    );
    let (worker, mut seconds) = (Worker::start(&url)?, Vec::new());
    for _ in 0..runs {
        let start = Instant::now();
        thread::scope(|scope| {
            let calls: Vec<_> = (0..at_once).map(|_| scope.spawn(|| worker.call(post))).collect();
            calls.into_iter().try_for_each(|call| call.join().expect("a call does not panic"))
        })?;
        seconds.push(start.elapsed().as_secs_f64());
    }
    seconds.sort_by(f64::total_cmp);
    println!(
        "{at_once} x {:19}  {:4} sectors  index {index_time:>4?}  median {:5.3} s  most of {runs:2} {:5.3} s  peak {:3} MiB",
        post.method,
        post.vanilla_proofs.len(),
        seconds[runs / 2],
        seconds[runs - 1],
        worker.peak_mib()?,
    );
    Ok(())
}

fn main() -> Result<()> {
    let (window, winning) = (Post::sample(Kind::WindowPost)?, Post::sample(Kind::WinningPost)?);
    for index_time in [Duration::ZERO, STORAGE_TIME] {
        measure(&winning, index_time, 1, 21)?;
        measure(&window, index_time, 1, 5)?;
    }
    measure(&window, Duration::ZERO, 4, 5)
}
