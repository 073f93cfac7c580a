//! Replicas on one PostgreSQL.

use std::{
    fs,
    io::{Read, Write},
    net::Shutdown,
    os::unix::net::{UnixListener, UnixStream},
    path::Path,
    sync::{Arc, RwLock},
    thread,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    cluster::{Cluster, url_of},
    support::{
        Answer, PARAMS, Server, complaint, decode, encode, own_window_key, proofd, sample, signal,
        stalled_keys, stdout, until, window_key, window_key_fault,
    },
};

pub fn replica(url: &str, keys: &Path, flags: &[&str]) -> Server {
    let url = format!("--database-url={url}");
    Server::with_keys(keys, &[&["--dev-params", "--devices=0", &url], flags].concat())
}

/// Stops or resumes a replica's prover, and nothing else of it.
fn signal_worker(replica: &Server, name: &str) {
    signal(name, replica.prover(0)["pid"].as_u64().unwrap());
}

fn figure(replica: &Server, name: &str) -> u64 {
    replica.get("/status").body[name].as_u64().unwrap()
}

fn succeeded(replica: &Server) -> usize {
    let line =
        |line: &str| Some(line.split_once("status=\"succeeded\"} ")?.1.parse::<usize>().unwrap());
    replica.text("/metrics").lines().filter_map(line).sum()
}

/// A way to the database that passes nothing, and closes nothing, while its lock is held for writing.
fn cable(cluster: &Cluster) -> (TempDir, Arc<RwLock<()>>) {
    const SOCKET: &str = ".s.PGSQL.5432";
    let (dir, cut) = (TempDir::new().unwrap(), Arc::new(RwLock::new(())));
    let (near, far) =
        (UnixListener::bind(dir.path().join(SOCKET)).unwrap(), cluster.0.path().join(SOCKET));
    let own = cut.clone();
    let pass = move |mut from: UnixStream, mut to: UnixStream| {
        let (cut, mut buffer) = (own.clone(), [0; 8192]);
        thread::spawn(move || {
            loop {
                let count = from.read(&mut buffer).unwrap_or(0);
                drop(cut.read());
                if count == 0 || to.write_all(&buffer[..count]).is_err() {
                    return to.shutdown(Shutdown::Both);
                }
            }
        });
    };
    thread::spawn(move || {
        for client in near.incoming().flatten() {
            if let Ok(server) = UnixStream::connect(&far) {
                pass(client.try_clone().unwrap(), server.try_clone().unwrap());
                pass(server, client);
            }
        }
    });
    (dir, cut)
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_restarts_one_replica_dies_one_is_cut_off_and_every_job_ends_once() {
    let (cluster, request) = (Cluster::start(), sample("--kind window_post"));
    let (socket, cut) = cable(&cluster);
    let [doomed, cut_off, sound] = [cluster.url(), url_of(socket.path()), cluster.url()]
        .map(|url| replica(&url, &PARAMS, &["--lease=4s"]));
    let replicas = [&doomed, &cut_off, &sound];
    replicas.iter().for_each(|replica| signal_worker(replica, "STOP"));
    let jobs: Vec<Answer> = replicas.iter().cycle().take(7).map(|to| to.post(&request)).collect();
    until(|| replicas.iter().all(|replica| figure(replica, "running") == 2));
    assert_eq!(cluster.sql("SELECT count(*) FROM proofd_jobs WHERE status = 'queued'"), "1");

    until(|| sound.text("/timeline").matches("ADMISSION_END").count() == 2);
    let timeline = sound.text("/timeline");
    let admissions = timeline.lines().filter(|line| line.contains("ADMISSION_END"));
    let of_sound: Vec<_> = admissions.filter_map(|line| line.split(',').nth(3)).collect();

    cluster.run("pg_ctl", &["stop", "-mimmediate"]);
    drop(doomed);
    let outage = cut.write();
    signal_worker(&cut_off, "CONT");
    assert_eq!(sound.post(sample("--kind porep")).refusal(), (503, "storage_unavailable"));
    until(|| !sound.is_ready() && !cut_off.is_ready());
    // As in a long recovery, the server runs for more than a lease before it lets anyone in.
    let access = cluster.0.path().join("data/pg_hba.conf");
    fs::write(&access, "local all all reject").unwrap();
    cluster.run("pg_ctl", &["start", "-l", "log"]);
    thread::sleep(Duration::from_secs(4));
    fs::write(&access, "local all all trust").unwrap();
    cluster.run("pg_ctl", &["reload"]);
    until(|| sound.is_ready() && cut_off.text("/timeline").matches("VERIFY_END").count() >= 2);

    // The replica that was cut off has proofs of its own by now, which give way to the stored ones.
    signal_worker(&sound, "CONT");
    until(|| cluster.sql("SELECT count(*) FROM proofd_jobs WHERE status = 'succeeded'") == "7");
    until(|| sound.metric("proofd_posts_volatile") == 0);
    let ends: Vec<Value> = jobs.iter().map(|job| sound.ended(job)).collect();
    drop(outage);
    until(|| {
        cut_off.is_ready() && figure(&cut_off, "running") + figure(&cut_off, "volatile_posts") == 0
    });
    for (job, end) in jobs.iter().zip(&ends) {
        assert!(end["status"] == "succeeded" && cut_off.ended(job) == *end, "{end}");
    }
    assert_eq!(succeeded(&sound), 7);
    // The sound replica's leases outlasted the database's outage.
    assert_eq!(
        cluster.sql(&format!(
            "SELECT sum(claims) FROM proofd_jobs WHERE id = ANY('{{{}}}')",
            of_sound.join(",")
        )),
        "2"
    );

    drop(sound);
    assert_eq!(cut_off.prove(&request).len(), 192);
    until(|| cut_off.spooled() == 0);
    assert_eq!(cluster.sql("SELECT count(*) FROM proofd_requests"), "0");
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_lets_any_replica_answer_for_any_job() {
    let (cluster, (keys, _stall), request) =
        (Cluster::start(), stalled_keys(), sample("--kind window_post"));
    let flags = ["--lease=1h", "--drain-timeout=10ms", "--max-queued=1"];
    let mut busy = replica(&cluster.url(), keys.path(), &flags);
    let keyed = |to: &Server| to.post_with(&[("idempotency-key", "k")], request.to_string());
    let first = keyed(&busy);
    busy.await_running(&first);
    let second = busy.post(&request);
    busy.await_running(&second);
    let waiting = busy.post(&request);

    // Without --dev-params a replica takes none of these jobs, though it has a file of their key's
    // name. Nor does one whose only prover is too small.
    window_key();
    let _production = Server::with_keys(&PARAMS, &["--database-url", &cluster.url()]);
    let idle = replica(
        &cluster.url(),
        &PARAMS,
        &["--backend=cpu", "--gpu-memory-limit=4MiB", "--preload=window_post:2KiB"],
    );
    until(|| figure(&idle, "queued") == 1);
    assert_eq!(keyed(&idle).body["id"], first.body["id"]);
    assert_eq!(busy.post(&request).refusal(), (429, "queue_full"));
    assert_eq!(idle.get("/proofs?status=running").body["jobs"].as_array().unwrap().len(), 2);
    let cancelled = Answer::from(idle.call("DELETE", second.location(), &[], &[])).body;
    assert!(cancelled["status"] == "cancelled" && busy.ended(&second) == cancelled);
    idle.await_running(&waiting);
    idle.call("DELETE", waiting.location(), &[], &[]);
    until(|| figure(&busy, "running") == 1);

    // A replica that stops does not leave its job to wait out the lease.
    let mut events = idle.call("GET", &format!("{}/events", first.location()), &[], &[]);
    busy.signal("TERM");
    assert!(busy.process.wait().unwrap().success());
    let _heir = replica(&cluster.url(), &PARAMS, &[]);
    let events = events.body_mut().read_to_string().unwrap();
    assert!(
        events.contains("\"running\"")
            && events.trim_end().lines().last().unwrap().contains("\"succeeded\"")
    );
    assert_eq!(
        cluster.sql("SELECT claims, starts FROM proofd_jobs WHERE status = 'succeeded'"),
        "2|1"
    );
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_passes_on_a_job_that_meets_one_replicas_fault() {
    let (cluster, (keys, _stall), request) =
        (Cluster::start(), stalled_keys(), sample("--kind window_post"));
    let broken = replica(&cluster.url(), keys.path(), &["--lease=1h"]);
    signal_worker(&broken, "STOP");
    let accepted = broken.post(&request);
    broken.await_running(&accepted);
    fs::write(keys.path().join(window_key().file_name().unwrap()), "no key").unwrap();
    signal_worker(&broken, "CONT");
    until(|| cluster.sql("SELECT status, starts FROM proofd_jobs") == "queued|0");
    let sound = replica(&cluster.url(), &PARAMS, &[]);
    assert_eq!(broken.ended(&accepted)["status"], "succeeded");

    // No replica would do better with a damaged vanilla proof.
    drop(broken);
    let mut damaged = request;
    let mut bytes = decode(&damaged["vanilla_proofs"][0]);
    bytes[8] ^= 1;
    damaged["vanilla_proofs"][0] = encode(bytes);
    assert_eq!(sound.problem(damaged)["code"], "bad_sectors");
    assert_eq!(
        cluster.sql("SELECT count(*) FROM proofd_jobs WHERE status = 'failed' AND starts > 1"),
        "0"
    );
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_keeps_a_job_for_a_replica_whose_card_can_hold_it() {
    let (cluster, flags) = (Cluster::start(), ["--backend=cpu", "--gpu-memory-limit=4MiB"]);
    let small = replica(&cluster.url(), &PARAMS, &flags);
    let accepted = small.post(sample("--kind window_post"));
    let large = replica(&cluster.url(), &PARAMS, &[]);
    assert_eq!(small.ended(&accepted)["status"], "succeeded");
    assert_eq!(cluster.sql("SELECT starts FROM proofd_jobs"), "1");
    until(|| succeeded(&large) == 1);
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_is_refused_if_jobs_would_be_lost_or_misread() {
    let (cluster, (keys, _stall)) = (Cluster::start(), stalled_keys());
    let alone = Server::with_keys(keys.path(), &["--dev-params"]);
    let (accepted, data) = (alone.post(sample("--kind window_post")), alone.data.clone());
    drop(alone);
    let join = || {
        complaint(
            proofd()
                .args(["serve", "--database-url", &cluster.url(), "--data-dir"])
                .arg(data.path()),
        )
    };
    assert!(join().contains("1 of its own jobs have not ended"));
    assert!(
        data.path()
            .join(format!("spool/{}.request", accepted.body["id"].as_str().unwrap()))
            .exists()
    );

    let refused = complaint(proofd().args([
        "serve",
        "--database-url",
        &(cluster.url() + "&user=nobody&password=secret"),
    ]));
    assert!(
        refused.contains("cannot use the database") && !refused.contains("secret"),
        "{refused}"
    );

    // Every later release must find this migration as it is.
    let checksum = cluster.sql("SELECT md5(checksum) FROM proofd_migrations WHERE version = 1");
    assert_eq!(checksum, "cb8228ab7a4d11b961b0b1d2845ccce6");
    cluster.sql("INSERT INTO proofd_migrations VALUES (1000, '', now(), true, '', 0)");
    assert!(join().contains("a later release"));
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_feeds_the_simulated_provers_each_job_once() {
    let cluster = Cluster::start();
    let mut bench = proofd();
    bench.args(["bench-queue", &cluster.url(), "--replicas=3", "--proof-time=50ms", "--count=100"]);
    let report: Value = serde_json::from_str(&stdout(&mut bench)).unwrap();
    assert_eq!((&report["gpus"], &report["proofs_made"]), (&json!(24), &json!(100)));
    assert!(complaint(&mut bench).contains("holds jobs"));
}

#[test]
fn a_bad_database_url_is_named_without_its_password() {
    let dir = TempDir::new().unwrap();
    for (url, cause) in [
        ("host=db password=secret", "not of the form postgres://"),
        ("postgres://me:secret/x@db/jobs", "%2F"),
        ("postgres://localhost:1/secret@db/jobs", "%2F"),
        ("postgres://localhost:1?secret@db/jobs", "%2F"),
        ("postgres://me:secret${END}@db/jobs", "placeholder"),
        ("'postgres://me:secret@db/jobs'", "quotes"),
        ("postgres://db/jobs?sslmode=require?password=secret", "& between its parameters"),
        ("postgres://db/jobs?passwd=secret&sslmode=wrong", "parameter: passwd"),
    ] {
        let error = complaint(proofd().args(["serve", "--database-url", url]).current_dir(&dir));
        assert!(error.contains(cause) && !error.contains("secret"), "{error}");
    }
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_gives_no_job_to_a_replica_whose_key_is_damaged() {
    let (cluster, (keys, key)) = (Cluster::start(), own_window_key());
    fs::File::options().write(true).open(&key).unwrap().set_len(1 << 20).unwrap();
    let (sound, sick) =
        (replica(&cluster.url(), &PARAMS, &[]), replica(&cluster.url(), keys.path(), &[]));

    signal_worker(&sound, "STOP");
    let request = sample("--kind window_post");
    let jobs = [(); 4].map(|()| sound.post(&request));
    let last = sound.get(&format!("{}?wait=2", jobs[3].location())).body;
    assert_eq!(last["status"], "queued", "{last}");
    signal_worker(&sound, "CONT");
    assert!(jobs.iter().all(|job| sound.ended(job)["status"] == "succeeded"));
    assert_eq!(cluster.sql("SELECT max(claims) FROM proofd_jobs").trim(), "1");
    assert!(window_key_fault(&sick).as_str().unwrap().contains("truncated"));
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_shows_a_job_that_no_replica_can_take_until_one_can() {
    let cluster = Cluster::start();
    let small = replica(
        &cluster.url(),
        &PARAMS,
        &["--lease=1s", "--backend=cpu", "--gpu-memory-limit=4MiB"],
    );
    let job = small.post(sample("--kind window_post"));
    until(|| small.get("/status").body["stranded"] == json!({"window_post:2KiB:dev": 1}));
    assert!(small.text("/metrics").contains("proofd_jobs_stranded 1\n"));
    assert!(small.text("/").contains("no prover can take them"));
    assert!(small.waits(&job, "prover").contains("no prover can hold it"));

    let _large = replica(&cluster.url(), &PARAMS, &["--lease=1s"]);
    assert_eq!(small.ended(&job)["status"], "succeeded");
    until(|| small.get("/status").body["stranded"] == json!({}));
}
