use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    net::SocketAddr,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Child, Command, Output, Stdio},
    sync::{Arc, LazyLock},
    thread,
    time::{Duration, Instant},
};

use base64::{Engine, prelude::BASE64_STANDARD};
use filecoin_proofs_api::{RegisteredPoStProof, RegisteredSealProof};
use flate2::{Compression, write::GzEncoder};
use serde_json::Value;
use storage_proofs_core::parameter_cache::parameter_id;
use tempfile::TempDir;
use ureq::{
    Agent, Body,
    http::{Request, Response},
};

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

const ANSWERS: &str = "PROOFD_TEST_ANSWERS";

/// On the CPU, its workers look up the answers that this build has computed already.
pub fn proofd() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_proofd"));
    if !cfg!(feature = "cuda") {
        command.env(ANSWERS, Path::new(env!("CARGO_TARGET_TMPDIR")).join("answers"));
        // A build with no kernels would refuse a machine that has a GPU.
        command.env("CUDA_VISIBLE_DEVICES", "");
    }
    // The shared keys would otherwise be loaded, and proved with, in every service on a GPU.
    command.env("PROOFD_CANARY_INTERVAL", "0s");
    command
}

/// The same command, whose workers compute every answer, for a test of that work or of its timing.
pub fn afresh(command: &mut Command) -> &mut Command {
    command.env_remove(ANSWERS)
}

pub fn serve(params: &Path, flags: &[&str]) -> Command {
    let mut command = proofd();
    command.arg("serve").arg("--params-dir").arg(params).args(flags);
    command
}

/// Makes development keys, and returns the paths that the command prints.
pub fn generate(params: &Path, flags: &[&str]) -> Vec<PathBuf> {
    let printed =
        stdout(proofd().args(["params", "generate", "--params-dir"]).arg(params).args(flags));
    printed.lines().map(PathBuf::from).collect()
}

/// The same command, after a line of shell that changes what it inherits.
pub fn in_shell(first: &str, command: &Command) -> Command {
    let mut shell = Command::new("sh");
    shell.args(["-c", &format!("{first}; exec \"$@\""), "-"]);
    shell.arg(command.get_program()).args(command.get_args());
    shell.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    shell
}

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[track_caller]
pub fn until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(600), "it never came to hold");
        thread::sleep(Duration::from_millis(10));
    }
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

pub fn signal(name: &str, pid: u64) {
    stdout(Command::new("sh").arg("-c").arg(format!("kill -{name} {pid}")));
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

impl Answer {
    #[track_caller]
    pub fn location(&self) -> &str {
        assert_eq!(self.status, 202, "{}", self.body);
        self.headers["location"].to_str().unwrap()
    }

    /// A problem's status and code.
    pub fn refusal(&self) -> (u16, &str) {
        (self.status, self.body["code"].as_str().unwrap_or_default())
    }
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
    pub data: Arc<TempDir>,
    agent: Agent,
}

impl Server {
    /// With the shared development keys.
    pub fn start(flags: &[&str]) -> Self {
        Self::with_keys(&PARAMS, &[&["--dev-params"], flags].concat())
    }

    pub fn with_keys(params: &Path, flags: &[&str]) -> Self {
        Self::of(&mut serve(params, flags))
    }

    pub fn of(command: &mut Command) -> Self {
        Self::in_folder(command, TempDir::new().unwrap().into())
    }

    /// Kills this service, if it still runs, and starts another on its data folder.
    pub fn restarted(self, params: &Path) -> Self {
        let data = self.data.clone();
        drop(self);
        Self::in_folder(&mut serve(params, &["--dev-params"]), data)
    }

    pub fn in_folder(command: &mut Command, data: Arc<TempDir>) -> Self {
        command.arg("--data-dir").arg(data.path());
        if !command.get_args().any(|flag| flag.to_string_lossy().starts_with("--listen")) {
            command.arg("--listen=127.0.0.1:0");
        }
        if command.get_envs().all(|(name, _)| name != "PROOFD_LOG") {
            command.env("PROOFD_LOG", "error");
        }
        let mut process = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(process.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let agent = Agent::config_builder().http_status_as_error(false).proxy(None).build().into();
        Self { url: line.strip_prefix("listening on ").unwrap().into(), process, data, agent }
    }

    pub fn call(
        &self,
        method: &str,
        path: &str,
        headers: &[(&str, &str)],
        body: &[u8],
    ) -> Response<Body> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        match method {
            "POST" => self.agent.run(request.body(body).unwrap()).unwrap(),
            _ => self.agent.run(request.body(()).unwrap()).unwrap(),
        }
    }

    pub fn get(&self, path: &str) -> Answer {
        self.call("GET", path, &[], &[]).into()
    }

    pub fn post(&self, body: impl ToString) -> Answer {
        self.post_with(&[], body.to_string())
    }

    pub fn post_with(&self, headers: &[(&str, &str)], body: impl AsRef<[u8]>) -> Answer {
        self.call("POST", "/proofs", headers, body.as_ref()).into()
    }

    pub fn address(&self) -> SocketAddr {
        self.url.split_once("://").unwrap().1.parse().unwrap()
    }

    pub fn signal(&self, name: &str) {
        signal(name, self.process.id().into());
    }

    pub fn text(&self, path: &str) -> String {
        self.call("GET", path, &[], &[]).body_mut().read_to_string().unwrap()
    }

    /// The value of a metric, which is named with its labels.
    #[track_caller]
    pub fn metric(&self, name: &str) -> u64 {
        let text = self.text("/metrics");
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        value.unwrap_or_else(|| panic!("no {name} in {text}")).parse().unwrap()
    }

    pub fn prover(&self, index: usize) -> Value {
        self.get("/status").body["provers"][index].take()
    }

    pub fn is_ready(&self) -> bool {
        self.call("GET", "/readyz", &[], &[]).status() == 200
    }

    pub fn spooled(&self) -> usize {
        fs::read_dir(self.data.path().join("spool")).unwrap().count()
    }

    pub fn await_running(&self, accepted: &Answer) {
        until(|| self.get(accepted.location()).body["status"] == "running");
    }

    /// What a job is said to wait for, once it is queued for a fault of this dependency.
    #[track_caller]
    pub fn waits(&self, accepted: &Answer, dependency: &str) -> String {
        let mut job = Value::Null;
        until(|| {
            job = self.get(accepted.location()).body;
            assert!(job["status"] == "queued" || job["status"] == "running", "{job}");
            job["status"] == "queued" && job["waiting_for"]["dependency"] == dependency
        });
        job["waiting_for"]["detail"].as_str().unwrap().into()
    }

    /// Returns once a job waits for its key, for a cause that has these words.
    #[track_caller]
    pub fn waits_for_key(&self, accepted: &Answer, cause: &str) {
        until(|| self.waits(accepted, "key").contains(cause));
    }

    /// The job that a 202 announced, once it has ended.
    pub fn ended(&self, accepted: &Answer) -> Value {
        self.get(&format!("{}?wait=1500", accepted.location())).body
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

/// Keeps a prover waiting for its key, as if another process were writing that. When this is dropped,
/// the shared WindowPoSt key appears.
pub struct Stall {
    window_key: PathBuf,
    _locks: Vec<File>,
}

impl Drop for Stall {
    fn drop(&mut self) {
        // The folder may have gone, or the test may have put its own file there.
        let _ = symlink(window_key(), &self.window_key);
    }
}

/// A key folder that stalls every 2 KiB WindowPoSt and PoRep.
pub fn stalled_keys() -> (TempDir, Stall) {
    let keys = TempDir::new().unwrap();
    let identifiers = [
        RegisteredPoStProof::StackedDrgWindow2KiBV1_2.circuit_identifier(),
        RegisteredSealProof::StackedDrg2KiBV1_1.circuit_identifier(),
    ];
    let paths = identifiers.map(|identifier| keys.path().join(parameter_id(&identifier.unwrap())));
    let locks = paths.iter().map(|path| {
        let partial = File::create(path.with_added_extension("partial")).unwrap();
        partial.lock().unwrap();
        partial
    });
    let stall = Stall { _locks: locks.collect(), window_key: paths[0].clone() };
    (keys, stall)
}

/// What a command says that must end with this code.
#[track_caller]
pub fn exits(code: i32, command: &mut Command) -> String {
    let output = command.output().unwrap();
    let said = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(code), "{said}");
    said
}

/// A command's exit code, and what it prints with `--json`.
#[track_caller]
pub fn json_of(command: &mut Command) -> (i32, Value) {
    let Output { status, stdout, stderr } = command.arg("--json").output().unwrap();
    let json = serde_json::from_slice(&stdout);
    (
        status.code().unwrap(),
        json.unwrap_or_else(|_| panic!("{}", String::from_utf8_lossy(&stderr))),
    )
}

pub fn generate_window_key(params: &Path) -> PathBuf {
    let [key] = generate(params, &["--kind=window_post"]).try_into().unwrap();
    key
}

/// The shared 2 KiB WindowPoSt key.
pub fn window_key() -> PathBuf {
    static KEY: LazyLock<PathBuf> = LazyLock::new(|| generate_window_key(&PARAMS));
    KEY.clone()
}

/// A folder with a copy of the shared WindowPoSt key, and that copy.
pub fn own_window_key() -> (TempDir, PathBuf) {
    let (keys, shared) = (TempDir::new().unwrap(), window_key());
    let own = keys.path().join(shared.file_name().unwrap());
    for extension in ["params", "vk"] {
        fs::copy(shared.with_extension(extension), own.with_extension(extension)).unwrap();
    }
    (keys, own)
}

/// A derived key of version 1. It is a toy circuit's, so it serves only where it is never loaded.
pub const VERSION_1: &[u8] = include_bytes!("../released/cc52efa/toy.derived");

/// The bytes of a 2 KiB WindowPoSt key and of its derived key. They are not the shared key's.
pub static WINDOW_PAIR: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let dir = TempDir::new().unwrap();
    let paths: [_; 2] =
        generate(dir.path(), &["--kind=window_post", "--derived"]).try_into().unwrap();
    paths.map(|path| fs::read(path).unwrap())
});

/// A folder with only the derived key of [`WINDOW_PAIR`], and that file.
pub fn lone_derived_key() -> (TempDir, PathBuf) {
    let keys = TempDir::new().unwrap();
    let path = keys.path().join(window_key().file_name().unwrap()).with_extension("derived");
    fs::write(&path, &WINDOW_PAIR[1]).unwrap();
    (keys, path)
}

/// A key whose last points in G2 are on the curve, but are each its neighbour's. A single one might
/// meet a scalar of zero.
pub fn with_wrong_points(key: &[u8]) -> Vec<u8> {
    let (mut wrong, first) = (key.to_vec(), key.len() - 64 * 192);
    wrong[first..].rotate_left(192);
    wrong
}

/// Renames a file into place, so that a service sees no part of it.
pub fn replace(path: &Path, bytes: &[u8]) {
    fs::write(path.with_extension("next"), bytes).unwrap();
    fs::rename(path.with_extension("next"), path).unwrap();
}

pub fn window_key_fault(server: &Server) -> Value {
    let keys = server.get("/status").body["keys"].take();
    let is_window = |key: &&Value| key["kind"] == "window_post" && key["sector_size"] == "2KiB";
    keys.as_array().unwrap().iter().find(is_window).unwrap()["fault"].clone()
}
