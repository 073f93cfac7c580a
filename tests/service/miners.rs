//! What a service shows of each miner, and a fleet of each replica.

use serde_json::{Value, json};

use crate::{
    cluster::Cluster,
    fleet::replica,
    operating::against,
    support::{PARAMS, Server, sample, stdout, until},
};

fn proved(server: &Server, miner: u64) -> Value {
    let mut request = sample("--kind window_post");
    request["miner_id"] = miner.into();
    let job = server.ended(&server.post(request));
    assert_eq!(job["status"], "succeeded", "{job}");
    job
}

fn the_page_has_each_miners_last_post(server: &Server) -> [Value; 3] {
    let jobs = [1000, 2000, 1000].map(|miner| proved(server, miner));
    let page = server.text("/");
    let table = page.split_once("<h2>Miners</h2>").unwrap().1.split_once("</table>").unwrap().0;
    let is_shown = |job: &Value| table.contains(job["id"].as_str().unwrap());
    assert_eq!(jobs.each_ref().map(is_shown), [false, true, true], "{table}");
    assert_eq!(table.matches("<td>none</td>").count(), 2, "{table}");
    jobs
}

#[test]
fn each_miner_has_its_last_posts_and_its_counts() {
    let server = Server::start(&[]);
    let jobs = the_page_has_each_miners_last_post(&server);
    assert!(jobs[0].get("replica").unwrap().is_null());
    let labels = |job: &Value| format!(r#"{{miner="f0{}",kind="window_post"}}"#, job["miner_id"]);
    let proofs = |job: &Value| server.metric(&format!("proofd_miner_proofs_total{}", labels(job)));
    until(|| [proofs(&jobs[0]), proofs(&jobs[1])] == [2, 1]);
    let name = format!("proofd_miner_prover_seconds_total{} ", labels(&jobs[1]));
    let metrics = server.text("/metrics");
    let seconds: f64 =
        metrics.lines().find_map(|line| line.strip_prefix(&name)).unwrap().parse().unwrap();
    assert_eq!((seconds * 1e3).round(), jobs[1]["timings"]["prove_ms"].as_f64().unwrap());
}

#[test]
#[ignore = "needs PostgreSQL's programs"]
fn postgres_shows_every_replicas_provers_and_who_proved_a_job() {
    let cluster = Cluster::start();
    let [front, back] = ["front", "back<"]
        .map(|name| replica(&cluster.url(), &PARAMS, &["--replica-name", name, "--lease=6s"]));
    stdout(&mut against(&front, "pause prover 0"));
    let jobs = the_page_has_each_miners_last_post(&front);
    assert!(jobs.iter().all(|job| job["replica"] == "back<"), "{jobs:?}");

    let replicas = || -> Value {
        let summary = |it: &Value| json!([it["name"], it["is_this"], it["provers"][0]["state"]]);
        front.get("/replicas").body.as_array().unwrap().iter().map(summary).collect()
    };
    until(|| replicas() == json!([["back<", false, "ready"], ["front", true, "paused"]]));
    until(|| front.text("/").contains("<td>back&lt;</td><td>0: "));
    until(|| stdout(&mut against(&front, "status")).contains("back<, 0: "));
    drop(back);
    until(|| replicas() == json!([["front", true, "paused"]]));
}
