//! A store that holds many ended jobs. What a call reads and holds must not grow with them.

use std::{
    fs,
    io::{Read, Write},
    net::TcpStream,
    sync::Arc,
};

use rusqlite::Connection;
use serde_json::{Value, json};
use tempfile::TempDir;
use uuid::Uuid;

use crate::support::{PARAMS, Server, sample, serve, until};

/// A data folder with one real job, and `count` copies that each have a proof of this size.
fn folder_with(count: usize, proof_bytes: usize) -> Arc<TempDir> {
    let server = Server::start(&[]);
    server.prove(sample("--kind window_post"));
    until(|| server.metric("proofd_posts_volatile") == 0);
    let data = server.data.clone();
    drop(server);
    let mut database = Connection::open(data.path().join("jobs.sqlite")).unwrap();
    let copies = database.transaction().unwrap();
    let (job, ended_at): (String, i64) =
        copies.query_one("SELECT job, ended_at FROM jobs", [], |row| row.try_into()).unwrap();
    let mut job: Value = job.parse().unwrap();
    job["state"] = json!({"succeeded": "ab".repeat(proof_bytes)});
    for _ in 0..count {
        job["id"] = Uuid::new_v4().to_string().into();
        let insert =
            "INSERT INTO jobs (job, status, ended_at, body_digest) VALUES (?, 'succeeded', ?, x'')";
        copies.execute(insert, (job.to_string(), ended_at)).unwrap();
    }
    copies.commit().unwrap();
    data
}

fn start(data: &Arc<TempDir>, flags: &[&str]) -> Server {
    Server::in_folder(serve(&PARAMS, flags).args(["--dev-params", "--backend=cpu"]), data.clone())
}

fn figure(server: &Server, file: &str, name: &str) -> u64 {
    let text = fs::read_to_string(format!("/proc/{}/{file}", server.process.id())).unwrap();
    text.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse().unwrap()
}

#[test]
fn a_start_and_a_list_read_little_more_than_they_return() {
    // The rows take 20 MB.
    let server = start(&folder_with(4000, 1920), &[]);
    let read = || figure(&server, "io", "rchar:");
    assert!(read() < 4 << 20, "the start has read {} bytes", read());
    let type_name = "StackedDrgWindow2KiBV1_2";
    let lists = [
        ("status=failed", 0),
        ("kind=snap", 0),
        ("miner_id=5", 0),
        ("partition_index=5", 0),
        ("sector_number=5", 0),
        ("request_id=5", 0),
        ("registered_proof=StackedDrg2KiBV1", 0),
        ("status=succeeded&miner_id=1000&kind=snap", 0),
        (
            &format!(
                "status=succeeded&miner_id=1000&kind=window_post&registered_proof={type_name}"
            ),
            10,
        ),
    ];
    for (filter, count) in lists {
        let (before, page) = (read(), server.get(&format!("/proofs?limit=10&{filter}")).body);
        assert_eq!(page["jobs"].as_array().unwrap().len(), count, "{filter}");
        assert!(read() - before < 1 << 20, "{filter} has read {} bytes", read() - before);
    }
    let before = read();
    assert!(server.text("/").contains("Latest jobs") && read() - before < 1 << 20);
}

#[test]
fn pages_that_nobody_reads_are_cut_off_and_do_not_pile_up() {
    let server = start(&folder_with(40, 200_000), &["--memory-limit=256MiB"]);
    let ask = || {
        let mut stream = TcpStream::connect(server.address()).unwrap();
        rustix::net::sockopt::set_socket_recv_buffer_size(&stream, 4096).unwrap();
        stream.write_all(b"GET /proofs HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
        stream.read_exact(&mut [0; 12]).unwrap();
        stream
    };
    let _unread: Vec<_> = (0..16).map(|_| ask()).collect();
    assert_eq!(server.get("/proofs?limit=30").body["jobs"].as_array().unwrap().len(), 30);
    // A page has 10 MB, of which the kernel takes a few.
    let peak_kib = figure(&server, "status", "VmHWM:");
    assert!(peak_kib < 128 << 10, "{peak_kib} KiB");
}

#[test]
fn retention_deletes_every_old_job() {
    let server = start(&folder_with(200, 192), &["--retention=200ms"]);
    until(|| server.get("/proofs").body["jobs"] == json!([]));
}
