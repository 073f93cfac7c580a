use std::{
    fs::File,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::LazyLock,
};

use base64::{Engine, prelude::BASE64_STANDARD};
use filecoin_proofs_api::RegisteredPoStProof;
use serde_json::Value;
use storage_proofs_core::parameter_cache::parameter_id;
use tempfile::TempDir;
use ureq::{Agent, Body, http::Response};

/// Development keys that the tests share, and that upstream's code in this process reads too.
pub static PARAMS: LazyLock<PathBuf> = LazyLock::new(|| {
    let scratch = Path::new(env!("CARGO_TARGET_TMPDIR"));
    // SAFETY: only Rust code reads the environment here, and it takes the same lock.
    #[allow(unsafe_code)]
    unsafe {
        std::env::set_var("FIL_PROOFS_PARAMETER_CACHE", scratch.join("params"));
        std::env::set_var("FIL_PROOFS_PARENT_CACHE", scratch.join("parents"));
    }
    scratch.join("params")
});

pub fn proofd() -> Command {
    Command::new(env!("CARGO_BIN_EXE_proofd"))
}

pub fn stdout(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap();
    assert!(status.success(), "{}", String::from_utf8_lossy(&stderr));
    String::from_utf8(stdout).unwrap()
}

/// What a command that must fail says.
pub fn complaint(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

pub fn sample(flags: &str) -> Value {
    serde_json::from_str(&stdout(proofd().arg("sample").args(flags.split(' ')))).unwrap()
}

pub fn decode(text: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(text.as_str().unwrap()).unwrap()
}

pub fn encode(bytes: impl AsRef<[u8]>) -> Value {
    BASE64_STANDARD.encode(bytes).into()
}

pub struct Answer {
    pub status: u16,
    pub headers: ureq::http::HeaderMap,
    pub body: Value,
}

impl From<Response<Body>> for Answer {
    fn from(response: Response<Body>) -> Self {
        let (parts, mut body) = response.into_parts();
        let body = serde_json::from_slice(&body.read_to_vec().unwrap()).unwrap();
        Self { status: parts.status.as_u16(), headers: parts.headers, body }
    }
}

pub struct Server {
    pub url: String,
    pub process: Child,
    pub data: TempDir,
    agent: Agent,
}

impl Server {
    /// With the shared development keys.
    pub fn start(flags: &[&str]) -> Self {
        Self::with_keys(&PARAMS, &[&["--dev-params"], flags].concat())
    }

    pub fn with_keys(params: &Path, flags: &[&str]) -> Self {
        Self::of(proofd().arg("serve").arg("--params-dir").arg(params).args(flags))
    }

    pub fn of(command: &mut Command) -> Self {
        let data = TempDir::new().unwrap();
        command.args(["--listen=127.0.0.1:0", "--data-dir"]).arg(data.path());
        let mut process =
            command.env("PROOFD_LOG", "error").stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Self { url: line.strip_prefix("listening on ").unwrap().into(), process, data, agent }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.agent.get(format!("{}{path}", self.url)).call().unwrap().into()
    }

    pub fn post(&self, body: impl ToString) -> Answer {
        self.agent.post(format!("{}/proofs", self.url)).send(body.to_string()).unwrap().into()
    }

    /// The job that a 202 announced, once it has ended.
    pub fn ended(&self, accepted: &Answer) -> Value {
        assert_eq!(accepted.status, 202, "{}", accepted.body);
        self.get(&format!("{}?wait=1500", accepted.headers["location"].to_str().unwrap())).body
    }

    pub fn prove(&self, body: impl ToString) -> Vec<u8> {
        let job = self.ended(&self.post(body));
        assert_eq!(job["status"], "succeeded", "{job}");
        decode(&job["proof"])
    }

    /// The problem that a request gets, at once or as its job's error.
    pub fn problem(&self, body: impl ToString) -> Value {
        let answer = self.post(body);
        if answer.status != 202 {
            assert_eq!(answer.headers["content-type"], "application/problem+json");
            assert_eq!(answer.body["status"], answer.status);
            return answer.body;
        }
        let job = self.ended(&answer);
        assert_eq!((&job["status"], &job["proof"]), (&"failed".into(), &Value::Null));
        job["error"].clone()
    }

    #[track_caller]
    pub fn refuses(&self, body: impl ToString, code: &str, cause: &str) -> Value {
        let problem = self.problem(body);
        assert!(
            problem["code"] == code && problem["detail"].as_str().unwrap().contains(cause),
            "{problem}"
        );
        problem
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// A key folder whose 2 KiB WindowPoSt key cannot be generated, and so stalls a prover, while the
/// returned file is open.
pub fn stalled_keys() -> (TempDir, File) {
    let identifier = RegisteredPoStProof::StackedDrgWindow2KiBV1_2.circuit_identifier().unwrap();
    let keys = TempDir::new().unwrap();
    let stall = File::create(keys.path().join(parameter_id(&identifier) + ".partial")).unwrap();
    stall.lock().unwrap();
    (keys, stall)
}
