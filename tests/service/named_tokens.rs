//! Tokens with names, roles and miners.

use std::{fs, thread};

use serde_json::{Value, json};
use tempfile::TempDir;
use tonic::Code;

use crate::{
    grpc::submission,
    grpc_client::{Client, Wire},
    support::{Answer, PARAMS, Server, Stall, encode, exits, sample, serve, stalled_keys, until},
};

const SETTINGS: &str = r#"
token = "old-secret"
grpc_insecure = false

[named_tokens.viewer]
token = "viewer-secret"
role = "read"

[named_tokens.all]
token = "all-secret"
role = "submit"

[named_tokens.seven]
token = "seven-secret"
role = "submit"
miners = ["f07", 70]
"#;

struct Setup {
    server: Server,
    dir: TempDir,
    _stalled: (TempDir, Stall),
}

impl Setup {
    fn start() -> Self {
        let (stalled, dir) = (stalled_keys(), TempDir::new().unwrap());
        fs::write(dir.path().join("settings"), SETTINGS).unwrap();
        let grpc = format!("--grpc-listen=unix:{}", dir.path().join("grpc").display());
        let mut command = serve(stalled.0.path(), &["--dev-params", &grpc]);
        command.env("PROOFD_CONFIG", dir.path().join("settings")).env("PROOFD_LOG", "info");
        let server = Server::of(command.stderr(fs::File::create(dir.path().join("log")).unwrap()));
        Self { server, dir, _stalled: stalled }
    }

    fn call(&self, who: &str, method: &str, path: &str) -> Answer {
        let token = format!("Bearer {who}-secret");
        self.server.call(method, path, &[("Authorization", &token)], &[]).into()
    }

    /// Every request has one idempotency key.
    fn post(&self, who: &str, request: &Value) -> Answer {
        let token = format!("Bearer {who}-secret");
        let headers = [("Authorization", &*token), ("Idempotency-Key", "same")];
        self.server.post_with(&headers, request.to_string())
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap()
    }
}

fn of_miner(miner: u64) -> Value {
    let mut request = sample("--kind window_post");
    request["miner_id"] = miner.into();
    request
}

#[test]
fn a_token_has_its_role_its_miners_and_its_own_idempotency_keys() {
    let (setup, [seventh, eighth]) = (Setup::start(), [7, 8].map(of_miner));
    let jobs = [("seven", &seventh), ("all", &eighth), ("old", &eighth)];
    let [own, other, unnamed] = jobs.map(|(who, request)| setup.post(who, request));
    assert_ne!(other.location(), unnamed.location());
    assert_eq!(setup.post("seven", &seventh).location(), own.location());
    assert_eq!(
        json!([&own, &other, &unnamed].map(|job| &job.body["caller"])),
        json!(["seven", "all", null])
    );

    assert_eq!(setup.post("viewer", &seventh).refusal(), (403, "forbidden"));
    assert_eq!(setup.call("viewer", "DELETE", own.location()).refusal(), (403, "forbidden"));
    assert_eq!(setup.call("viewer", "GET", other.location()).status, 200);

    let mut snap = sample("--kind snap");
    snap["miner_id"] = Value::Null;
    for (request, cause) in [(&eighth, "not for miner f08"), (&snap, "give miner_id")] {
        let refused = setup
            .server
            .post_with(&[("Authorization", "Bearer seven-secret")], request.to_string());
        assert!(refused.status == 403 && refused.body["detail"].as_str().unwrap().contains(cause));
    }
    for (method, end) in [("GET", "?wait=1000"), ("GET", "/events"), ("DELETE", "")] {
        let path = format!("{}{end}", other.location());
        assert_eq!(setup.call("seven", method, &path).refusal(), (404, "job_not_found"));
    }
    let listed = |who: &str, path: &str, field: &str| {
        setup.call(who, "GET", path).body[field].as_array().unwrap().len()
    };
    assert_eq!(["viewer", "seven"].map(|who| listed(who, "/proofs", "jobs")), [3, 1]);
    assert_eq!(["viewer", "seven"].map(|who| listed(who, "/proofs?miner_id=8", "jobs")), [2, 0]);
    assert_eq!(["viewer", "seven"].map(|who| listed(who, "/status", "refusals")), [2, 0]);
    assert_eq!(setup.call("seven", "GET", "/timeline").status, 403);
    let login = format!("Basic {}", encode("x:seven-secret").as_str().unwrap());
    let page = setup.server.call("GET", "/", &[("Authorization", &login)], &[]);
    let page = page.into_body().read_to_string().unwrap();
    assert_eq!(
        [&own, &other].map(|job| page.contains(&job.body["id"].as_str().unwrap()[..8])),
        [true, false]
    );

    assert_eq!(setup.call("seven", "DELETE", own.location()).body["status"], "cancelled");
    until(|| setup.log().contains(r#"caller="seven""#) && setup.log().contains("cancelling"));
    for (event, caller) in
        [("accepted", "all"), ("refused", "seven"), ("denied", "viewer"), ("cancelling", "seven")]
    {
        let names_it =
            |line: &str| line.contains(event) && line.contains(&format!("caller={caller:?}"));
        assert!(setup.log().lines().any(names_it), "{event}: {}", setup.log());
    }
    assert!(!setup.log().contains("secret"));

    fs::write(setup.dir.path().join("settings"), SETTINGS.replace(r#"["f07", 70]"#, "'f08'"))
        .unwrap();
    setup.server.signal("HUP");
    until(|| setup.call("seven", "GET", other.location()).status == 200);
    assert_eq!(setup.post("seven", &seventh).refusal(), (403, "forbidden"));
}

#[test]
fn grpc_has_the_same_roles_and_miners() {
    let setup = Setup::start();
    let [viewer, all, seven, old] = ["viewer-secret", "all-secret", "seven-secret", "old-secret"]
        .map(|token| {
            let mut client = Client::unix(&setup.dir.path().join("grpc"));
            client.token = token;
            client
        });
    let [seventh, eighth] = [7, 8].map(|miner| submission(&of_miner(miner), "same"));
    let ids = [&seven, &seven, &all].map(|client| client.call("SubmitProof", &seventh).text(1));
    assert!(ids[0] == ids[1] && ids[0] != ids[2]);
    seven.refuses("SubmitProof", &eighth, Code::PermissionDenied, "not for miner f08");
    let other = Wire::default().with(1, all.call("SubmitProof", &eighth).text(1));
    for method in ["AwaitProof", "CancelProof"] {
        seven.refuses(method, &other, Code::NotFound, "job_not_found");
    }
    for method in ["SubmitProof", "Prove", "CancelProof"] {
        viewer.refuses(method, &other, Code::PermissionDenied, "needs the role submit");
    }
    let key = Wire::default().with(1, "snap-2k");
    for method in ["PreloadSRS", "EvictSRS"] {
        all.refuses(method, &key, Code::PermissionDenied, "needs the role admin");
    }
    assert_eq!(old.call("EvictSRS", &key).number(1), 0);
    let current_job = |client: &Client| client.call("GetStatus", &Wire::default()).get(1).text(5);
    until(|| !current_job(&viewer).is_empty());
    assert_eq!(current_job(&seven), "");
    let metrics = viewer.call("GetMetrics", &Wire::default()).text(1);
    assert!(
        metrics.contains("proofd_calls_denied_total{protocol=\"grpc\",reason=\"role\"} 5\n"),
        "{metrics}"
    );
}

#[test]
fn revoking_a_token_ends_its_streams_and_waits_and_no_others() {
    let Setup { server, dir, _stalled: (_keys, stall) } = Setup::start();
    let call = |who: &str, path: &str| {
        server.call("GET", path, &[("Authorization", &format!("Bearer {who}-secret"))], &[])
    };
    let token = [("Authorization", "Bearer old-secret")];
    let job = server.post_with(&token, of_miner(7).to_string());
    let [revoked, narrowed, kept] =
        ["viewer", "seven", "old"].map(|who| call(who, &format!("{}/events", job.location())));
    let mut grpc = Client::unix(&dir.path().join("grpc"));
    grpc.token = "all-secret";
    let status = |job: &str| Answer::from(call("old", job)).body;

    let held = Wire::default().with(1, submission(&of_miner(7), "held").0);
    thread::scope(|scope| {
        let wait = scope.spawn(|| call("viewer", &format!("{}?wait=1000", job.location())));
        let prove = scope.spawn(|| grpc.raw("Prove", held.framed()));
        until(|| status("/proofs")["jobs"].as_array().unwrap().len() == 2);
        let settings = SETTINGS.replace("viewer-secret", "next-secret").replace(r#""f07", "#, "");
        fs::write(dir.path().join("settings"), settings.replace("all-secret", "new-secret"))
            .unwrap();
        server.signal("HUP");
        assert_eq!(Answer::from(wait.join().unwrap()).refusal(), (401, "unauthorized"));
        assert_eq!(prove.join().unwrap().unwrap_err().0, Code::Unauthenticated);
    });
    drop(stall);
    let got_proof = [revoked, narrowed, kept]
        .map(|stream| stream.into_body().read_to_string().unwrap().contains("succeeded"));
    assert_eq!(got_proof, [false, false, true]);
}

#[test]
fn a_wrong_entry_is_named_and_its_token_is_not() {
    let data = TempDir::new().unwrap();
    for (table, cause) in [
        ("{a = {token = '1234', role = 'reed'}}", "\"a\": its role is not read, submit or admin"),
        ("{a = {token = '1234'}}", "its role is not"),
        ("{a = {token = '1234', role = 'read', miner = [7]}}", "unknown field `miner`"),
        ("{a = {token = '1234', role = 'read', miners = ['f3']}}", "not a number or an ID address"),
        ("{a = {token = '1234', role = 'read', miners = []}}", "its miners are empty"),
        ("{a = {token = 1234, role = 'read'}}", "not in quotes"),
        ("{a = {token = 'full', role = 'read'}}", "the same as another"),
        ("{'a b' = {token = '1234', role = 'read'}}", "a name has 1 to 64"),
        ("{a = {token = 'read', role = '1234'}}", "its role is not"),
        ("{a = {token = 'b', role = 'read', miners = '1234x'}}", "one of its miners"),
        ("{a = {token = 'b', role = 'read', 1234 = 1}}", "unknown field"),
        ("{a = {token = '$A1234', role = 'read'}}", "placeholder"),
        ("{1234 = {role = 'read'}}", "not a table of token"),
        ("{a = '1234'}", "not a table of token"),
        ("{a = {token = '1234'", "not a TOML table"),
    ] {
        let mut command = serve(&PARAMS, &["--listen=127.0.0.1:0", "--token=full", "--data-dir"]);
        command.arg(data.path()).env("PROOFD_NAMED_TOKENS", table).env("PROOFD_LOG", "error");
        let said = exits(2, &mut command);
        assert!(said.contains(cause) && !said.contains("1234"), "{said}");
    }
    let only_named = "--named-tokens={a = {token = 'b', role = 'read'}}";
    assert_eq!(Server::start(&[only_named]).get("/status").status, 401);
}
