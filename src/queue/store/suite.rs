//! What both databases must do, and what only a fleet needs of PostgreSQL.

#[path = "../../../tests/service/cluster.rs"]
mod cluster;

use std::{fs, time::Duration};

use futures_util::future::join_all;
use rand::{RngCore, SeedableRng};
use rand_chacha::ChaCha8Rng;
use tempfile::TempDir;

use self::cluster::Cluster;
use super::{types::encode, *};
use crate::{
    filecoin::{
        Kind,
        Priority::{self, Critical, High, Low, Normal},
        Subject,
    },
    queue::job::{JobState, JobStatus},
};

fn every_job() -> Filter {
    Filter { limit: 100, ..Filter::default() }
}

async fn open(dir: &TempDir, cluster: Option<&Cluster>) -> Store {
    let fleet = match cluster {
        Some(cluster) => {
            Some(Postgres::connect(&cluster.url(), Duration::from_mins(1), "suite").await.unwrap())
        }
        None => None,
    };
    Store::open(dir.path(), fleet).await.unwrap()
}

fn entry(request: &[u8]) -> Entry {
    let job = Job {
        miner_id: u64::MAX,
        body_bytes: request.len() as u64,
        body_checksum: Some(checksum(request)),
        key: Some("a".into()),
        ..Job::blank(Kind::Porep, Normal, 2)
    };
    let request = Bytes::copy_from_slice(request);
    Entry { job, request, spooled: None, fingerprint: None, host_bytes: 1, max_waiting: 1000 }
}

async fn add(store: &Store, change: impl FnOnce(&mut Entry)) -> Job {
    let mut entry = entry(b"{}");
    change(&mut entry);
    let job = entry.job.clone();
    assert!(matches!(store.insert(entry).await.unwrap(), Inserted::New));
    job
}

async fn get(store: &Store, id: Uuid) -> Option<Job> {
    store.follow(id).await.unwrap().map(|job| job.borrow().clone())
}

async fn end(store: &Store, job: &Job, lease: Option<Lease>) -> bool {
    let ended = store.end(job, lease).await.unwrap();
    if ended {
        store.announce_end(job);
    }
    ended
}

async fn ids(store: &Store, filter: Filter) -> Vec<Uuid> {
    store.list(filter).await.unwrap().0.iter().map(|job| job.id).collect()
}

async fn requests_outlive_the_process_until_the_job_ends(dir: &TempDir, cluster: Option<&Cluster>) {
    let (store, mut stored) = (open(dir, cluster).await, Vec::new());
    for length in [1, 1 << 20, (5 << 19) + 3] {
        let mut request = vec![0; length];
        ChaCha8Rng::seed_from_u64(1).fill_bytes(&mut request);
        let entry = entry(&request);
        stored.push((entry.job.clone(), request));
        store.insert(entry).await.unwrap();
    }
    drop(store);
    let store = open(dir, cluster).await;
    for (job, request) in stored {
        assert_eq!(encode(&get(&store, job.id).await.unwrap()), encode(&job));
        assert!(store.request(&job).await.unwrap() == request);
        assert!(end(&store, &Job { state: JobState::Cancelled, ..job }, None).await);
    }
    assert_eq!(fs::read_dir(dir.path().join("spool")).unwrap().count(), 0);
    assert!(cluster.is_none_or(|db| db.sql("SELECT count(*) FROM proofd_requests") == "0"));
}

async fn one_key_makes_one_job(store: &Store) {
    let given =
        |digest: u8| Fingerprint { idempotency_key: vec![0, 255], body_digest: vec![digest] };
    let keyed = |digest: u8| Entry { fingerprint: Some(given(digest)), ..entry(b"{}") };
    assert!(store.holder_of(given(1)).await.unwrap().is_none());
    let entries = [1; 8].map(keyed);
    let answers = join_all(entries.iter().map(|entry| store.insert(entry.clone()))).await;
    let is_new = |(_, answer): &(&Entry, Result<Inserted, Fault>)| match answer.as_ref().unwrap() {
        Inserted::New => true,
        Inserted::KeyTaken => false,
        Inserted::QueueFull { .. } => panic!("the queue has room"),
    };
    let new: Vec<Uuid> =
        entries.iter().zip(answers).filter(is_new).map(|(entry, _)| entry.job.id).collect();
    for digest in [1, 2] {
        let (job, has_same_body) = store.holder_of(given(digest)).await.unwrap().unwrap();
        assert_eq!((vec![job.id], has_same_body), (new.clone(), digest == 1));
    }
    assert!(matches!(store.insert(keyed(2)).await, Ok(Inserted::KeyTaken)));
}

async fn a_job_may_be_stored_after_its_end(store: &Store) {
    let job = Job { state: JobState::Succeeded(vec![2]), ..entry(b"").job };
    assert!(!end(store, &job, None).await && store.stored(job.id).await.unwrap().is_none());
    assert!(matches!(store.insert(Entry::ended(job.clone())).await, Ok(Inserted::New)));
    assert_eq!(encode(&get(store, job.id).await.unwrap()), encode(&job));
    assert!(!end(store, &job, None).await && store.claim(&room()).await.unwrap().is_none());
}

async fn a_claim_takes_only_what_there_is_room_for(store: &Store) {
    let add = async |key: &str, priority: Priority| {
        add(store, |new| (new.job.key, new.job.priority) = (Some(key.into()), priority)).await
    };
    let (other, oldest) = (add("other", Critical).await, add("a", Low).await);
    let (normal, high) = (add("a", Normal).await, add("b", High).await);
    let claim = async |room: Room| {
        let claimed = store.claim(&room).await.unwrap()?;
        let job = Job { state: JobState::Cancelled, ..claimed.job.borrow().clone() };
        assert!(end(store, &job, claimed.lease).await);
        Some(job.id)
    };
    let mut urgent = Room { except: vec![high.id], ..room() };
    urgent.wants.iter_mut().for_each(|want| want.least_urgency = 2);
    assert_eq!(claim(urgent).await, None);
    assert_eq!(claim(Room { overdue_before: Some(0), ..room() }).await, None);
    assert_eq!(claim(Room { overdue_before: Some(i64::MAX), ..room() }).await, Some(oldest.id));
    for expected in [Some(high.id), Some(normal.id), None] {
        assert_eq!(claim(room()).await, expected);
    }
    assert!(end(store, &Job { state: JobState::Cancelled, ..other }, None).await);
}

async fn a_job_ends_once(store: &Store) {
    let job = add(store, |_| ()).await;
    let ends = [JobState::Failed(Failure::Deadly("'\0é".into())), JobState::Succeeded(vec![1])]
        .map(|state| Job { state, ..job.clone() });
    assert!(end(store, &ends[0], None).await && !end(store, &ends[1], None).await);
    assert_eq!(encode(&get(store, job.id).await.unwrap()), encode(&ends[0]));
    assert!(get(store, Uuid::nil()).await.is_none());
}

async fn lists_are_filtered_and_paged(store: &Store) {
    let mut added = Vec::new();
    for kind in [Kind::Snap, Kind::WindowPost, Kind::Snap] {
        added.insert(0, add(store, |new| (new.job.kind, new.job.miner_id) = (kind, 7)).await.id);
    }
    let own = || Filter { miners: Some(vec![8, 7]), ..every_job() };
    let (page, cursor) = store.list(Filter { limit: 2, ..own() }).await.unwrap();
    assert_eq!([page[0].id, page[1].id], added[..2]);
    assert_eq!(ids(store, Filter { cursor, ..own() }).await, added[2..]);
    assert_eq!(store.list(Filter { limit: 3, ..own() }).await.unwrap().1, None);
    assert_eq!(
        ids(store, Filter { kind: Some(Kind::Snap), ..every_job() }).await,
        [added[0], added[2]]
    );
    let failed =
        Filter { status: Some(JobStatus::Failed), miners: Some(vec![u64::MAX]), ..every_job() };
    assert_eq!(ids(store, failed).await.len(), 1);
    assert!(ids(store, Filter { miners: Some(Vec::new()), ..every_job() }).await.is_empty());

    let subjects = [
        Subject { registered_proof: Some("V1".into()), ..Subject::default() },
        Subject { sector_number: Some(u64::MAX), ..Subject::default() },
        Subject { partition_index: Some(u32::MAX), ..Subject::default() },
        Subject { request_id: Some("null".into()), ..Subject::default() },
        Subject { request_id: Some("a\0'\"\\%\u{e9}\n".into()), ..Subject::default() },
        Subject { request_id: Some("a".into()), ..Subject::default() },
    ];
    let mut added = Vec::new();
    for subject in &subjects {
        added.push(add(store, |new| new.job.subject = subject.clone()).await.id);
    }
    for (subject, id) in subjects.into_iter().zip(added) {
        assert_eq!(ids(store, Filter { subject, ..every_job() }).await, [id]);
    }
}

async fn only_ended_jobs_are_forgotten(store: &Store) {
    let (all, queued) = (
        ids(store, every_job()).await,
        ids(store, Filter { status: Some(JobStatus::Queued), ..every_job() }).await,
    );
    store.forget_ended_before(Timestamp::MIN).await.unwrap();
    assert!(ids(store, every_job()).await == all && queued.len() < all.len());
    store.forget_ended_before(Timestamp::now() + Duration::from_secs(1)).await.unwrap();
    assert_eq!(ids(store, every_job()).await, queued);
}

async fn claims_go_by_rank_and_the_queue_has_a_limit(store: &Store) {
    let mut expected = Vec::new();
    for (kind, priority, deadline) in [
        (Kind::Porep, Low, Some(Timestamp::UNIX_EPOCH)),
        (Kind::Snap, Normal, None),
        (Kind::Porep, Normal, Some(Timestamp::now())),
        (Kind::WindowPost, Critical, None),
        (Kind::WinningPost, Critical, None),
    ] {
        let job = Job { deadline, key: Some("a".into()), ..Job::blank(kind, priority, 1) };
        expected.insert(0, add(store, |new| new.job = job).await.id);
    }
    expected.insert(4, add(store, |_| ()).await.id);
    let refused = store.insert(Entry { max_waiting: 6, ..entry(b"{}") }).await.unwrap();
    assert!(matches!(refused, Inserted::QueueFull { waiting: 6 }));

    for id in expected {
        let claimed = store.claim(&room()).await.unwrap().unwrap();
        let job = Job { state: JobState::Cancelled, ..claimed.job.borrow().clone() };
        assert!(job.id == id && end(store, &job, claimed.lease).await);
    }
    assert!(store.claim(&room()).await.unwrap().is_none());
}

async fn a_post_is_ahead_of_sealing_of_any_priority(store: &Store) {
    let mut expected = Vec::new();
    for (kind, key, priority, deadline) in [
        (Kind::Porep, "a", Critical, Some(Timestamp::UNIX_EPOCH)),
        (Kind::WindowPost, "b", Low, None),
    ] {
        let job = Job { deadline, key: Some(key.into()), ..Job::blank(kind, priority, 1) };
        expected.insert(0, (add(store, |new| new.job = job).await.id, kind));
    }
    assert_eq!(*store.line().await.unwrap(), *expected);
    for (id, _) in expected {
        let claimed = store.claim(&room()).await.unwrap().unwrap();
        let job = Job { state: JobState::Cancelled, ..claimed.job.borrow().clone() };
        assert!(job.id == id && end(store, &job, claimed.lease).await);
    }
}

async fn only_the_latest_lease_ends_a_job(store: &Store) {
    let job = add(store, |_| ()).await;
    let ended = Job { state: JobState::Succeeded(vec![1]), ..job.clone() };
    let claim = async || store.claim(&room()).await.unwrap().and_then(|claimed| claimed.lease);
    let first = claim().await.unwrap();
    store.start(first).await.unwrap();
    assert_eq!(claim().await, None);
    assert_eq!(
        ids(store, Filter { status: Some(JobStatus::Running), ..every_job() }).await,
        [ended.id]
    );
    store.hand_back(first, &job).await.unwrap();
    assert!(!end(store, &ended, Some(first)).await);
    assert_eq!(get(store, ended.id).await.unwrap().status(), JobStatus::Queued);

    let second = claim().await.unwrap();
    store.hand_back(first, &job).await.unwrap();
    assert!(claim().await.is_none() && !end(store, &ended, Some(first)).await);
    store.hand_back(second, &job).await.unwrap();
    let third = claim().await.unwrap();
    assert_eq!([first, second, third].map(|lease| lease.starts), [1, 1, 1]);
    assert_eq!(store.request(&ended).await.unwrap(), "{}");

    // A cancellation needs no lease, and takes the holder's away.
    assert!(end(store, &Job { state: JobState::Cancelled, ..ended.clone() }, None).await);
    assert!(!end(store, &ended, Some(third)).await);
    store.hand_back(third, &job).await.unwrap();
    assert_eq!(claim().await, None);
}

async fn suite(cluster: Option<&Cluster>) {
    let dir = TempDir::new().unwrap();
    requests_outlive_the_process_until_the_job_ends(&dir, cluster).await;
    let store = open(&dir, cluster).await;
    claims_go_by_rank_and_the_queue_has_a_limit(&store).await;
    a_post_is_ahead_of_sealing_of_any_priority(&store).await;
    only_the_latest_lease_ends_a_job(&store).await;
    a_claim_takes_only_what_there_is_room_for(&store).await;
    a_job_may_be_stored_after_its_end(&store).await;
    store.forget_ended_before(Timestamp::now() + Duration::from_secs(1)).await.unwrap();
    one_key_makes_one_job(&store).await;
    a_job_ends_once(&store).await;
    lists_are_filtered_and_paged(&store).await;
    only_ended_jobs_are_forgotten(&store).await;
}

#[tokio::test]
async fn on_sqlite() {
    suite(None).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs"]
async fn on_postgres() {
    suite(Some(&Cluster::start())).await;
}

/// Room for jobs of the loaded key `a` and the cold key `b`.
fn room() -> Room {
    let want = |key: &str| WantedJobs {
        key: key.into(),
        kind: Kind::Porep,
        least_urgency: 0,
        loaded: key == "a",
        host_bytes: 9,
        patience: Duration::ZERO,
    };
    Room { wants: vec![want("a"), want("b")], ..Room::default() }
}

async fn claim(db: &Postgres, room: Room) -> Option<Uuid> {
    db.claim(&room).await.unwrap().map(|claimed| claimed.job.borrow().id)
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs"]
async fn postgres_gives_each_job_to_one_claim_in_order() {
    let (dir, cluster) = (TempDir::new().unwrap(), Cluster::start());
    let store = open(&dir, Some(&cluster)).await;
    let db = store.shared().unwrap();
    let add = async |key: &str, priority: Priority, change: fn(&mut Entry)| {
        let change = |new: &mut Entry| {
            (new.job.key, new.job.priority) = (Some(key.into()), priority);
            change(new)
        };
        add(&store, change).await.id
    };
    add("other", Critical, |_| ()).await;
    add("a", Critical, |new| new.host_bytes = 10).await;
    let (oldest, low) = (add("b", Low, |_| ()).await, add("a", Low, |_| ()).await);
    let (cold, warm) = (add("b", Normal, |_| ()).await, add("a", Normal, |_| ()).await);
    let due = add("b", Normal, |new| new.job.deadline = Some(Timestamp::now())).await;
    let (high, critical) = (add("b", High, |_| ()).await, add("a", Critical, |_| ()).await);
    let winning = add("b", Critical, |new| new.job.kind = Kind::WinningPost).await;

    let mut patient = room();
    patient.wants.iter_mut().for_each(|want| want.patience = Duration::from_mins(1));
    assert_eq!(claim(db, patient).await, None);
    let mut urgent = Room { except: vec![winning], ..room() };
    urgent.wants.iter_mut().for_each(|want| want.least_urgency = 4);
    assert_eq!(claim(db, urgent).await, None);
    assert_eq!(claim(db, Room { overdue_before: Some(3), ..room() }).await, None);
    assert_eq!(claim(db, Room { overdue_before: Some(4), ..room() }).await, Some(oldest));
    for expected in [winning, critical, high, due, warm, cold, low] {
        assert_eq!(claim(db, room()).await, Some(expected));
    }
    let census = db.census().await.unwrap();
    let porep = census.iter().find(|count| count.kind == Kind::Porep).unwrap();
    assert_eq!((porep.queued, porep.running, db.queued(0).await.unwrap()), (2, 7, 2));

    assert_eq!(db.queued(100).await.unwrap(), 2);

    let mut added = join_all((0..40).map(|_| add("a", Normal, |_| ()))).await;
    let mut claimed: Vec<_> =
        join_all((0..60).map(|_| claim(db, room()))).await.into_iter().flatten().collect();
    added.sort();
    claimed.sort();
    assert_eq!(claimed, added);
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs"]
async fn postgres_fences_a_lease_that_has_run_out() {
    let (dir, cluster) = (TempDir::new().unwrap(), Cluster::start());
    let store = open(&dir, Some(&cluster)).await;
    let (mut db, mut job) = (store.shared().unwrap().clone(), add(&store, |_| ()).await);
    let (id, status) = (job.id, async |id| get(&store, id).await.unwrap().status());
    let first = db.claim(&room()).await.unwrap().unwrap().lease.unwrap();
    cluster.sql("UPDATE proofd_jobs SET lease_ends_at = now()");
    // The server is younger than a lease.
    assert_eq!(db.requeue_abandoned().await.unwrap(), 0);
    job.progress.partitions_done = 1;
    assert_eq!(db.renew(&[(first, job.clone())]).await.unwrap(), [id]);
    assert_eq!(get(&store, id).await.unwrap().progress.partitions_done, 1);
    db.lease = Duration::ZERO;
    assert_eq!(db.requeue_abandoned().await.unwrap(), 0);
    cluster.sql("UPDATE proofd_jobs SET lease_ends_at = now()");
    assert_eq!((db.requeue_abandoned().await.unwrap(), status(id).await), (1, JobStatus::Queued));

    let second = db.claim(&room()).await.unwrap().unwrap().lease.unwrap();
    let ended = Job { state: JobState::Succeeded(vec![1]), ..job.clone() };
    db.hand_back(first, &job).await.unwrap();
    assert!(db.renew(&[(first, job.clone())]).await.unwrap().is_empty());
    assert!(!db.end(&ended, Some(first)).await.unwrap() && status(id).await == JobStatus::Running);

    db.hand_back(second, &job).await.unwrap();
    let third = db.claim(&room()).await.unwrap().unwrap().lease.unwrap();
    assert_eq!([first, second, third].map(|lease| lease.starts), [1, 2, 2]);
    assert!(
        !db.end(&ended, Some(second)).await.unwrap() && db.end(&ended, Some(third)).await.unwrap()
    );
}

#[tokio::test]
#[ignore = "needs PostgreSQL's programs"]
async fn postgres_strands_no_job_when_its_clock_is_set_back() {
    let (dir, cluster) = (TempDir::new().unwrap(), Cluster::start());
    let store = open(&dir, Some(&cluster)).await;
    let (mut db, job) = (store.shared().unwrap().clone(), add(&store, |_| ()).await);
    let set_back = || {
        cluster.sql(
            "UPDATE proofd_jobs SET accepted_at = accepted_at + '1 day', renewed_at = renewed_at + '1 day',
                                    lease_ends_at = lease_ends_at + '1 day'",
        )
    };
    let mut patient = room();
    patient.wants.iter_mut().for_each(|want| want.patience = Duration::from_mins(1));
    set_back();
    assert_eq!(claim(&db, patient).await, Some(job.id));

    db.lease = Duration::ZERO;
    assert_eq!(db.requeue_abandoned().await.unwrap(), 0);
    set_back();
    assert_eq!(db.requeue_abandoned().await.unwrap(), 1);
    cluster.sql("INSERT INTO proofd_offers VALUES ('a', 9, now() + '1 day')");
    assert_eq!(db.stranded(Duration::from_mins(1)).await.unwrap().get("a"), Some(&1));
}
