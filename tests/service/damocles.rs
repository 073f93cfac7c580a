//! `proofd processor`. `sealed.rs` gets a PoRep through it.

use std::{
    collections::BTreeMap,
    fs,
    io::{BufRead, BufReader, Lines, Write},
    process::{Child, ChildStdout, Command, Stdio},
    sync::Arc,
};

use filecoin_proofs_api::{PublicReplicaInfo, RegisteredPoStProof, SectorId, post};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    mock::MockService,
    sealed::cid,
    sector::{PROVER, Sector},
    support::{PARAMS, Server, decode, proofd, sample, serve, stalled_keys, until},
};

pub const WINDOW: RegisteredPoStProof = RegisteredPoStProof::StackedDrgWindow2KiBV1_2;
pub const WINNING: RegisteredPoStProof = RegisteredPoStProof::StackedDrgWinning2KiBV1;
/// The chain's randomness, before and after it loses its top two bits.
const DRAWN: [u8; 32] = [0xff; 32];
const RANDOMNESS: [u8; 32] = {
    let mut randomness = DRAWN;
    randomness[31] = 0x3f;
    randomness
};

pub struct Processor {
    pub process: Child,
    pub lines: Option<Lines<BufReader<ChildStdout>>>,
}

impl Processor {
    pub fn start(stage: &str, url: &str, flags: &[&str]) -> Self {
        Self::of(stage, &mut Self::command(stage, url, flags))
    }

    pub fn command(stage: &str, url: &str, flags: &[&str]) -> Command {
        let mut command = proofd();
        command.args(["processor", stage, "--url", url]).args(flags).env("PROOFD_LOG", "off");
        command
    }

    pub fn of(stage: &str, command: &mut Command) -> Self {
        let mut process = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let mut lines = BufReader::new(process.stdout.take().unwrap()).lines();
        assert_eq!(lines.next().unwrap().unwrap(), format!("{stage} processor ready"));
        Self { process, lines: Some(lines) }
    }

    fn write(&mut self, line: &[u8]) {
        self.process.stdin.as_mut().unwrap().write_all(&[line, b"\n"].concat()).unwrap();
    }

    pub fn send(&mut self, id: u64, task: impl ToString) {
        self.write(format!(r#"{{"id":{id},"task":{}}}"#, task.to_string()).as_bytes());
    }

    /// The next answer, which must be this task's: its output or its error.
    #[track_caller]
    pub fn receive(&mut self, id: u64) -> Result<Value, String> {
        let mut answer: Value =
            self.lines.as_mut().unwrap().next().unwrap().unwrap().parse().unwrap();
        assert_eq!(answer["id"], id, "{answer}");
        match (answer["err_msg"].take(), answer["output"].take()) {
            (Value::Null, output) => Ok(output),
            (Value::String(message), Value::Null) => Err(message),
            both => panic!("{both:?}"),
        }
    }

    #[track_caller]
    pub fn process(&mut self, task: impl ToString) -> Result<Value, String> {
        self.send(1, task);
        self.receive(1)
    }

    #[track_caller]
    pub fn fails(&mut self, task: Value, cause: &str) {
        let message = self.process(task).unwrap_err();
        assert!(message.contains(cause), "{message}");
    }
}

impl Drop for Processor {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

pub fn post_task(proof_type: RegisteredPoStProof, sectors: &[Sector]) -> Value {
    let replicas = sectors.iter().map(|sector| {
        json!({"sector_id": sector.number, "comm_r": sector.commitments.comm_r,
               "cache_dir": sector.path("cache"), "sealed_file": sector.path("replica")})
    });
    json!({"miner_id": 1000, "proof_type": proof_type, "seed": DRAWN, "replicas": Vec::from_iter(replicas)})
}

fn public(
    proof_type: RegisteredPoStProof,
    sectors: &[Sector],
) -> BTreeMap<SectorId, PublicReplicaInfo> {
    let info = |sector: &Sector| PublicReplicaInfo::new(proof_type, sector.commitments.comm_r);
    sectors.iter().map(|sector| (sector.number.into(), info(sector))).collect()
}

#[track_caller]
fn assert_window_post(output: Value, proof_type: RegisteredPoStProof, sectors: &[Sector]) {
    assert_eq!(output, json!({"proofs": [output["proofs"][0]], "faults": []}));
    let (proof, public) = (decode(&output["proofs"][0]), public(proof_type, sectors));
    assert!(
        post::verify_window_post(&RANDOMNESS, &[(proof_type, &proof)], &public, PROVER).unwrap()
    );
}

fn jobs(server: &Server) -> Vec<Value> {
    serde_json::from_value(server.get("/proofs").body["jobs"].take()).unwrap()
}

#[test]
fn a_window_post_is_proved_from_the_files_or_lists_every_faulty_sector() {
    let (server, sectors) = (Server::start(&[]), [9, 2, 5, 11, 12, 13, 14].map(Sector::seal));
    let mut processor = Processor::start("window_post", &server.url, &[]);
    let sound = &sectors[..3];
    for proof_type in [WINDOW, RegisteredPoStProof::StackedDrgWindow2KiBV1] {
        let mut task = post_task(proof_type, sound);
        let repeat = task["replicas"][0].clone();
        task["replicas"].as_array_mut().unwrap().push(repeat);
        assert_window_post(processor.process(task).unwrap(), proof_type, sound);
    }

    fs::remove_file(sectors[3].path("replica")).unwrap();
    fs::write(sectors[4].path("replica"), [0xff; 2048]).unwrap();
    fs::write(sectors[5].path("cache/p_aux"), [0xff; 64]).unwrap();
    fs::write(sectors[6].path("replica"), [1; 2048]).unwrap();
    let mut task = post_task(WINDOW, &sectors);
    task["replicas"][1]["comm_r"] = json!(sectors[0].commitments.comm_r);
    assert_eq!(processor.process(task), Ok(json!({"proofs": [], "faults": [2, 11, 12, 13, 14]})));
    let ids = jobs(&server).into_iter().map(|mut job| job["request_id"].take());
    assert_eq!(Vec::from_iter(ids), ["s-t01000-2..9"; 2]);
}

#[test]
fn a_snap_task_becomes_a_request_that_has_a_miner_only_if_one_is_given() {
    let (url, service) = MockService::start();
    let [old, r_new, d_new] = [[1; 32], [2; 32], [3; 32]];
    let task = json!({"registered_proof": "StackedDrg32GiBV1", "vannilla_proofs": [[7], [7, 7]],
                      "comm_r_old": old, "comm_r_new": r_new, "comm_d_new": d_new});
    let mut request = json!({
        "kind": "snap", "registered_proof": "StackedDrg32GiBV1", "request_id": cid(old, true)["/"],
        "comm_r_old": hex::encode(old), "comm_r_new": hex::encode(r_new),
        "comm_d_new": hex::encode(d_new), "vanilla_proofs": ["Bw==", "Bwc="],
    });
    let request_with = |flags| {
        assert_eq!(Processor::start("snap_prove", &url, flags).process(&task), Ok(json!([7])));
        service.lock().requests.pop().unwrap().1
    };
    assert_eq!(request_with(&[]), request);
    request["miner_id"] = 1234.into();
    assert_eq!(request_with(&["--miner-id=f01234"]), request);
}

#[test]
fn a_winning_post_is_proved_from_the_files_or_names_its_fault() {
    let (server, sectors) = (Server::start(&[]), [4, 6].map(Sector::seal));
    let mut processor = Processor::start("winning_post", &server.url, &[]);
    let task = post_task(WINNING, &sectors[..1]);
    let output = processor.process(&task).unwrap();
    assert_eq!(output, json!({"proofs": [output["proofs"][0]]}));
    let (proof, public) = (decode(&output["proofs"][0]), public(WINNING, &sectors[..1]));
    assert!(post::verify_winning_post(&RANDOMNESS, &proof, &public, PROVER).unwrap());
    let job = jobs(&server).remove(0);
    assert_eq!((&job["request_id"], &job["sector_number"]), (&json!("s-t01000-4"), &json!(4)));

    processor.fails(post_task(WINNING, &sectors), "has 2 sectors, and a WinningPoSt takes one");
    processor.fails(post_task(WINNING, &[]), "replicas is empty");
    processor.fails(post_task(WINDOW, &sectors[..1]), "is not a WinningPoSt type");
    fs::remove_dir_all(sectors[0].path("cache")).unwrap();
    processor.fails(task, "sector 4 is faulty: cannot read");
}

#[test]
fn bad_input_gets_its_cause_and_other_tasks_go_on() {
    let server = Server::start(&["--token=right"]);
    let mut c2 = Processor::start("c2", &server.url, &["--token=right"]);
    let c1out: Value =
        serde_json::from_slice(&decode(&sample("--kind porep")["vanilla_proof"])).unwrap();
    let task = json!({"c1out": c1out, "prover_id": PROVER, "sector_id": 0, "miner_id": 1000});
    let with = |field: &str, value: Value| {
        let mut task = task.clone();
        task[field] = value;
        task
    };
    for without_id in [&b""[..], b"{\"id\": 1, \"task\": {", b"\xff\xfe", b"{\"task\": {}}"] {
        c2.write(without_id);
    }
    c2.fails(task.clone(), "do not give the vanilla proof's replica id (invalid_input)");
    c2.fails(with("miner_id", json!(7)), "prover_id is not that of miner_id 7");
    c2.fails(with("sector_id", json!("one")), "the task is invalid at sector_id");
    c2.fails(with("c1out", json!({})), "c1out is invalid: missing field `registered_proof`");
    c2.fails(Value::Null, "the task is missing");
    let mut impatient = Processor::start("c2", &server.url, &["--retry-timeout=0s"]);
    impatient.fails(task.clone(), "proofd refuses the token");

    let mut snap = Processor::start("snap_prove", &server.url, &["--token=right"]);
    let zero = [0; 32];
    snap.send(
        2,
        json!({"registered_proof": "StackedDrg2KiBV1", "vannilla_proofs": [[1, 2]],
               "comm_r_old": zero, "comm_r_new": zero, "comm_d_new": zero}),
    );
    // A task that is under way at the end of the input still gets its answer.
    snap.process.stdin.take();
    assert!(snap.receive(2).unwrap_err().contains("vanilla_proofs[0] ends early"));
    assert!(snap.process.wait().unwrap().success());
}

#[test]
fn a_task_finds_its_job_again_unless_that_was_cancelled_or_lost() {
    let ((keys, _stall), sectors) = (stalled_keys(), [Sector::seal(1)]);
    let (stalled, task) =
        (Server::with_keys(keys.path(), &["--dev-params"]), post_task(WINDOW, &sectors));
    let mut processor = Processor::start("window_post", &stalled.url, &[]);

    // A task that waits holds up no other.
    processor.send(1, &task);
    until(|| jobs(&stalled).len() == 1);
    processor.send(2, json!({}));
    assert!(processor.receive(2).is_err());
    let id = jobs(&stalled)[0]["id"].as_str().unwrap().to_owned();
    stalled.call("DELETE", &format!("/proofs/{id}"), &[], &[]);
    assert_eq!(processor.receive(1), Err(format!("job {id} was cancelled")));

    processor.send(3, &task);
    until(|| jobs(&stalled).len() == 2);
    let (url, listen) = (stalled.url.clone(), stalled.url.replace("http://", "--listen="));
    drop(stalled);
    let mut impatient = Processor::start("window_post", &url, &["--retry-timeout=0.3s"]);
    impatient.fails(task.clone(), "cannot reach proofd at");

    let empty = Arc::new(TempDir::new().unwrap());
    let server = Server::in_folder(&mut serve(&PARAMS, &["--dev-params", &listen]), empty);
    let output = processor.receive(3).unwrap();
    assert_eq!(Processor::start("window_post", &url, &[]).process(&task), Ok(output.clone()));
    assert_eq!(jobs(&server).len(), 1);
    assert_window_post(output, WINDOW, &sectors);
}
