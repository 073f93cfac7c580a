//! Key folders: upstream's files, and missing, foreign or damaged ones.

use std::{fs, os::unix::fs::MetadataExt};

use bellperson::groth16::generate_random_parameters;
use blstrs::Bls12;
use filecoin_proofs::{SectorShape2KiB, parameters::window_post_public_params};
use filecoin_proofs_api::RegisteredPoStProof;
use storage_proofs_core::{compound_proof::CompoundProof, parameter_cache::parameter_id};
use storage_proofs_post::fallback::FallbackPoStCompound;
use tempfile::TempDir;

use crate::support::{
    Server, complaint, exits, own_window_key, proofd, replace, sample, serve, stalled_keys, until,
};

#[test]
fn we_prove_with_a_key_that_upstream_generated() {
    let (dir, post) = (TempDir::new().unwrap(), RegisteredPoStProof::StackedDrgWindow2KiBV1_2);
    let params = window_post_public_params::<SectorShape2KiB>(&post.as_v1_config()).unwrap();
    let circuit = FallbackPoStCompound::<SectorShape2KiB>::blank_circuit(&params);
    let key = generate_random_parameters::<Bls12, _, _>(circuit, &mut rand::thread_rng()).unwrap();
    let path = dir.path().join(parameter_id(&post.circuit_identifier().unwrap()));
    let mut bytes = Vec::new();
    key.write(&mut bytes).unwrap();
    // Upstream reads no further than the last point, so a ceremony's transcript may follow it.
    fs::write(&path, [bytes, vec![7; 68]].concat()).unwrap();
    key.vk.write(fs::File::create(path.with_extension("vk")).unwrap()).unwrap();

    assert_eq!(
        Server::with_keys(dir.path(), &["--dev-params"]).prove(sample("--kind window_post")).len(),
        192
    );
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 2);
}

#[test]
fn without_dev_params_only_the_networks_keys_are_used() {
    let (dir, path) = own_window_key();
    let server = Server::with_keys(dir.path(), &[]);
    let foreign = format!("{} is not the network's", path.display());
    server.waits_for_key(&server.post(sample("--kind window_post")), &foreign);
    server.waits_for_key(&server.post(sample("--kind winning_post")), ".params is missing");
    assert!(complaint(proofd().args(["params", "generate"])).contains("--params-dir"));
}

#[test]
fn a_damaged_key_is_named_and_never_yields_a_proof() {
    let ((dir, path), request) = (own_window_key(), sample("--kind window_post"));
    let (whole, name) = (fs::read(&path).unwrap(), path.display().to_string());
    let replace = |bytes: &[u8]| replace(&path, bytes);
    replace(&[]);
    let server = Server::with_keys(dir.path(), &["--dev-params", "--devices=0"]);
    let job = server.post(&request);
    for length in [0, 500, whole.len() / 2, whole.len() - 1] {
        replace(&whole[..length]);
        server.waits_for_key(
            &job,
            &format!("{name} is unusable: it is truncated: its {length} bytes"),
        );
    }

    let (mut damaged, last) = (whole.clone(), whole.len() - 192);
    damaged[last + 9] ^= 1;
    replace(&damaged);
    server.waits_for_key(&job, &format!("{name}: the point at byte {last} is not on the curve"));

    // Only the verifier can tell that a point on the curve is the wrong one.
    damaged.copy_within(last - 192..last, last);
    replace(&damaged);
    assert!(server.waits(&job, "prover").contains("verifier rejected"));

    // The service reads no .vk file, and writes none.
    fs::write(path.with_extension("vk"), "partial").unwrap();
    replace(&whole);
    assert_eq!(server.ended(&job)["status"], "succeeded");
    assert_eq!(fs::read(path.with_extension("vk")).unwrap(), b"partial");
}

#[test]
fn a_truncated_or_short_aggregation_key_is_named() {
    let (dir, request) = (TempDir::new().unwrap(), sample("--registered-proof 15"));
    let server = Server::with_keys(dir.path(), &["--dev-params"]);
    let lists = |counts: [u32; 4]| -> Vec<u8> {
        let list = |(count, bytes): (u32, usize)| {
            [&count.to_be_bytes()[..], &vec![0; count as usize * bytes]].concat()
        };
        counts.into_iter().zip([48, 48, 96, 96]).flat_map(list).collect()
    };
    for (bytes, cause) in [
        (vec![0, 0, 1, 0, 7], "it is truncated"),
        (lists([0; 4]), "its lists have [0, 0, 0, 0] points"),
        (lists([512, 512, 256, 512]), "its lists have [512, 512, 256, 512] points"),
    ] {
        fs::write(dir.path().join("v28-fil-inner-product-v1.srs"), bytes).unwrap();
        let job = server.post(&request);
        server.waits_for_key(&job, &format!(".srs is unusable: {cause}"));
        server.call("DELETE", job.location(), &[], &[]);
    }
}

fn resident_keys(server: &Server) -> String {
    server.prover(0)["resident_keys"].to_string()
}

#[test]
fn recorded_matrices_are_the_same_every_time_and_replaced_when_damaged() {
    let request = sample("--kind window_post");
    let only_file = |server: &Server| {
        let mut files = fs::read_dir(server.data.path().join("matrices")).unwrap();
        files.next().unwrap().unwrap().path()
    };
    let first = Server::start(&[]);
    first.prove(&request);
    let (path, mut damaged) = (only_file(&first), fs::read(only_file(&first)).unwrap());
    let whole = damaged.clone();
    assert!(whole.starts_with(b"proofd matrices 1\n"));
    damaged[whole.len() / 2] ^= 1;

    for bytes in [&whole[..], &damaged, &whole[..30], b"proofd matrices 2\n"] {
        let server = Server::start(&[]);
        let copy = server.data.path().join("matrices").join(path.file_name().unwrap());
        fs::create_dir(copy.parent().unwrap()).unwrap();
        fs::write(&copy, bytes).unwrap();
        let inode = fs::metadata(&copy).unwrap().ino();
        server.prove(&request);
        assert!(fs::read(&copy).unwrap() == whole);
        assert_eq!(fs::metadata(&copy).unwrap().ino() == inode, bytes == whole);
    }
}

#[test]
fn the_service_is_ready_once_it_has_preloaded_and_keeps_only_those_keys() {
    let ((keys, stall), request) = (stalled_keys(), sample("--kind window_post"));
    let start = |flag: &str| {
        Server::with_keys(keys.path(), &["--dev-params", "--key-idle-timeout=100ms", flag])
    };
    let preloading = start("--preload=window_post:2kib");
    assert_eq!(preloading.get("/readyz").refusal(), (503, "not_ready"));
    drop(stall);
    until(|| preloading.call("GET", "/readyz", &[], &[]).status() == 200);

    let other = start("--devices=0");
    for _ in 0..2 {
        other.prove(&request);
        until(|| resident_keys(&other) == "[]");
    }
    assert_eq!(resident_keys(&preloading), r#"["2KiB WindowPoSt"]"#);
    assert_eq!(preloading.ended(&preloading.post(&request))["timings"]["key_ms"], 0);

    let keyless = Server::with_keys(keys.path(), &["--preload=snap:32GiB"]);
    until(|| keyless.prover(0)["state"] == "ready");
    let detail = keyless.get("/readyz").body["detail"].take();
    assert!(detail.as_str().unwrap().starts_with("the 32GiB SnapDeals key"), "{detail}");

    let refusal = |code: i32, flag: &str| {
        let mut command = serve(keys.path(), &["--listen=127.0.0.1:0", flag, "--data-dir"]);
        exits(code, command.arg(keys.path()))
    };
    assert!(refusal(2, "--preload=snap").contains("a colon, and a sector size"));
}
