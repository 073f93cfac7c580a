//! One `proofd lotus-worker` for several miners.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::{
    log::Log,
    lotus::{sector, stored_calls},
    lotus_miner::{Miner, WORKERS_TOKEN, Worker},
    lotus_posts::{Scene, WINDOW},
    lotus_storage::{Post, Storage},
    support::{exits, proofd, until},
};

#[test]
fn each_miner_has_its_own_sessions_and_one_that_refuses_stops_no_other() {
    let (scene, [sealer, prover, refuser]) = (Scene::new(), [(); 3].map(|()| Miner::start()));
    let file = scene.data.path().join("settings.toml");
    let settings = format!(
        "windowpost = true\nsealing = false\n\
         [miners.sealer]\napi_info = {:?}\nsealing = true\nwindowpost = false\n\
         [miners.prover]\napi_info = {:?}\n\
         [miners.refuser]\napi_info = {:?}\n",
        sealer.api_info(WORKERS_TOKEN),
        prover.api_info(WORKERS_TOKEN),
        refuser.api_info("forged"),
    );
    fs::write(&file, settings).unwrap();
    let mut command = scene.miner.worker_command(&scene.url, scene.data.path());
    let log = Log::of(command.arg("--config").arg(&file));
    let worker = Worker::start(&mut command);
    log.await_words("the worker cannot join without another token");
    let sessions = [
        (&scene.miner, worker.at("/windowpost")),
        (&sealer, worker.at("/miners/sealer")),
        (&prover, worker.at("/miners/prover/windowpost")),
    ];
    for (miner, session) in &sessions {
        until(|| miner.joins_of(session) > 0);
        assert!(miner.state.lock().joins.iter().all(|url| *url == session.url));
    }

    let post = Post::sample("--kind window_post", &Storage::of(&prover));
    assert_eq!(sessions[2].1.call(WINDOW, post.partition(0))["PoStProofs"]["ProofBytes"], "Bw==");
    assert_eq!(scene.storage.reads(), 0);

    // A call is in its own miner's folder, and is finished even once sealing has been turned off.
    scene.service.lock().is_held = true;
    let call = sessions[1].1.call("SealCommit2", json!([sector(), "Bw=="]));
    let files = || fs::read_dir(scene.data.path().join("lotus-calls-sealer")).unwrap().flatten();
    until(|| files().any(|file| file.path().extension().unwrap() == "json"));
    assert_eq!(stored_calls(&scene.data), 0);
    drop(worker);
    let settings = fs::read_to_string(&file).unwrap();
    fs::write(&file, settings.replace("sealing = true\nwindowpost = false\n", "")).unwrap();
    scene.service.lock().is_held = false;
    let _next = Worker::start(&mut command);
    assert_eq!(sealer.result_of(&call).1, json!([call, "Bw==", null]));
    assert!(!log.text().contains(WORKERS_TOKEN) && !log.text().contains("forged"));
}

#[test]
fn a_wrong_section_stops_it_with_the_cause_and_without_the_token() {
    let dir = TempDir::new().unwrap();
    let sound = "api_info = 'S3CRET:/ip4/127.0.0.1/tcp/1'";
    let cases = [
        ("[miners.a]".into(), "in [miners.a]: it needs api_info"),
        ("[miners.a]\napi_info = 'S3CRET'".into(), "its api_info is not TOKEN:ADDRESS"),
        ("[miners.a]\napi_info = 'MINER_API_INFO=S3CRET:/'".into(), "name was left in"),
        (format!("[miners]\n{sound}"), "give each miner a section"),
        (format!("[miners.'a/b']\n{sound}"), "a name has 1 to 64 letters"),
        (format!("[miners.a]\n{sound}\nurl = 'x'"), "unknown field `url`"),
        (format!("[miners.a]\n{sound}\nwindowpost = 'yes'"), "its windowpost is not true or false"),
        (format!("[miners.a]\n{sound}\nsealing = false"), "turn on windowpost or winningpost"),
        (format!("[miners.a]\n{sound}\n[miners.b]\n{sound}"), "its address is that of a too"),
    ];
    for (text, cause) in cases {
        let (file, text): (_, String) = (dir.path().join("settings.toml"), text);
        fs::write(&file, text).unwrap();
        let mut command = proofd();
        command.args(["lotus-worker", "--config"]).arg(file).env_remove("MINER_API_INFO");
        let said = exits(2, &mut command);
        assert!(said.contains(cause) && !said.contains("S3CRET"), "{said}");
    }
}
