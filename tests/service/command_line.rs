//! The commands, and where settings come from.

use std::{fs, io, path::PathBuf, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{
    PARAMS, Server, complaint, decode, encode, exits, json_of, proofd, sample, stdout,
};

#[test]
fn the_demo_prints_a_proof() {
    let for_the_real_service = [("PROOFD_TLS_CERT", "missing"), ("PROOFD_PRELOAD", "porep:32GiB")];
    assert_eq!(
        decode(&stdout(proofd().arg("demo").envs(for_the_real_service)).trim().into()).len(),
        192
    );
}

#[test]
fn prove_prints_the_proof_or_the_problem() {
    let server = Server::start(&[]);
    let file = server.data.path().join("request.json");
    let mut prove = proofd();
    prove.args(["prove", "--url", &server.url]).arg(&file);
    fs::write(&file, sample("--kind window_post").to_string()).unwrap();
    assert_eq!(decode(&stdout(&mut prove).trim().into()).len(), 192);
    let porep = sample("--registered-proof StackedDrg2KiBV1_1_Feat_SyntheticPoRep");
    let c1 = serde_json::json!({"SectorNum": porep["sector_number"], "Phase1Out": porep["vanilla_proof"], "SectorSize": 2048});
    fs::write(&file, c1.to_string()).unwrap();
    assert_eq!(decode(&stdout(&mut prove).trim().into()).len(), 192);
    assert!(complaint(prove.arg("--miner-id=f01001")).contains("replica id"));
    fs::write(&file, "{").unwrap();
    assert!(complaint(&mut prove).contains("ends early"));
}

#[test]
fn prove_prints_the_services_warnings() {
    let (server, mut request) = (Server::start(&[]), sample("--kind window_post"));
    let file = server.data.path().join("request.json");
    request["priorty"] = "low".into();
    fs::write(&file, request.to_string()).unwrap();
    let said = exits(0, proofd().args(["prove", "--url", &server.url]).arg(&file));
    assert!(said.contains("priorty is unknown, and was ignored; did you mean priority?"), "{said}");
}

#[test]
fn the_exit_code_says_what_went_wrong() {
    let (keys, server) = (TempDir::new().unwrap(), Server::start(&[]));
    let (keyless, guarded) = (Server::with_keys(keys.path(), &[]), Server::start(&["--token=a"]));
    let file = server.data.path().join("request.json");
    let run = |name: &str, url: &str, bytes: &[u8]| {
        let mut command = proofd();
        fs::write(&file, bytes).unwrap();
        command.args([name, "--url", url]).arg(&file);
        command
    };
    // A bare C1 output that gets as far as its key has passed every check of the request.
    let bare = decode(&sample("--kind porep")["vanilla_proof"]);
    for name in ["prove", "bench"] {
        let said = exits(4, &mut run(name, &keyless.url, &bare));
        let advice = "`proofd params fetch --kind porep --sector-size 2KiB --params-dir";
        assert!(said.contains(&format!("{advice} {}`", keys.path().display())), "{said}");
    }
    assert!(exits(3, &mut run("prove", &server.url, b"")).contains("request.json is empty"));
    exits(2, run("prove", &server.url, &bare).arg("--miner-id=someone"));

    let mut request = sample("--kind window_post");
    let mut vanilla = decode(&request["vanilla_proofs"][0]);
    vanilla[200] ^= 1;
    request["vanilla_proofs"][0] = encode(vanilla);
    let request = request.to_string().into_bytes();
    let (code, job) = json_of(&mut run("prove", &server.url, &request));
    assert_eq!((code, &job["error"]["code"]), (3, &"bad_sectors".into()));
    exits(6, &mut run("prove", &guarded.url, &request));
    exits(7, &mut run("prove", &Server::start(&["--memory-limit=64KiB"]).url, &request));
    let gone = guarded.url.clone();
    drop(guarded);
    assert!(exits(5, &mut run("prove", &gone, &request)).contains("cannot reach"));
}

#[test]
fn a_closed_pipe_ends_a_command_quietly() {
    for words in ["sample --kind=window_post", "completions zsh", "params list --params-dir=none"] {
        let (_, closed) = io::pipe().unwrap();
        assert_eq!(exits(141, proofd().args(words.split(' ')).stdout(closed)), "");
    }
}

#[test]
fn bash_completes_commands_and_values() {
    let complete = |words: &str| {
        let script = format!(
            "source <(\"$0\" completions bash); COMP_WORDS=(proofd {words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
             _proofd proofd \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo ${{COMPREPLY[@]}}"
        );
        stdout(Command::new("bash").args(["-c", &script, env!("CARGO_BIN_EXE_proofd")]))
    };
    assert_eq!(complete("s"), "setup serve status sample\n");
    assert_eq!(complete("params fetch --sector-size 3"), "32GiB\n");
}

#[test]
fn bench_reports_each_concurrency() {
    let flags =
        ["bench", "--kind=window_post", "--count=2", "--concurrency=1,2", "--json", "--params-dir"];
    let report: Value = serde_json::from_str(&stdout(proofd().args(flags).arg(&*PARAMS))).unwrap();
    for (run, concurrency) in [(&report["runs"][0], 1), (&report["runs"][1], 2)] {
        assert!(run["concurrency"] == concurrency && run["proofs"] == 2, "{run}");
        assert!(
            run["seconds_per_proof"].as_f64() > Some(0.0)
                && run["get_p99_ms"].as_f64() > Some(0.0)
                && run["peak_host_bytes"].as_u64() > Some(0)
        );
    }
}

#[test]
fn only_poreps_and_updates_have_empty_sectors() {
    let of_zeros = "fc7e928296e516faade986b28f92d44a4f24b935485223376a799027bc18f833";
    assert_eq!(sample("--kind snap --empty")["comm_d_new"], of_zeros);
    assert_ne!(sample("--kind snap")["comm_d_new"], of_zeros);
    for name in ["sample", "bench"] {
        let said = exits(2, proofd().args([name, "--kind=window_post", "--empty"]));
        assert!(said.contains("--empty is for --kind porep or snap"), "{said}");
    }
    assert!(exits(2, proofd().args(["bench", "--empty", "c1.json"])).contains("--empty"));
}

#[test]
#[ignore = "three updates take minutes of one core: run it on a GPU"]
fn bench_reports_empty_sectors_beside_those_of_data() {
    let flags = ["bench", "--kind=snap", "--empty", "--count=1", "--concurrency=1", "--params-dir"];
    let (code, report) = json_of(proofd().args(flags).arg(&*PARAMS));
    assert_eq!(code, 0, "{report}");
    for sort in ["runs", "empty_runs"] {
        let [run] = &report[sort].as_array().unwrap()[..] else { panic!("{report}") };
        assert!(run["proofs"] == 1 && run["end_seconds"][0] == run["seconds_per_proof"], "{run}");
    }
}

#[test]
fn bench_reports_each_kind_of_a_mixed_workload() {
    let server = Server::start(&[]);
    let bench = |flags: &str| {
        let mut command = proofd();
        command.args(["bench", "--url", &server.url]).args(flags.split(' '));
        command
    };
    // On a busy CPU, WinningPoSts at a shorter interval would leave the WindowPoSts hardly any time.
    let (code, report) =
        json_of(&mut bench("--kind=window_post --count=2 --concurrency=1 --also=winning_post:8s"));
    let run = &report["runs"][0];
    let [main, further] = &run["kinds"].as_array().unwrap()[..] else { panic!("{run}") };
    assert!(code == 0 && main["kind"] == "window_post" && main["proofs"] == 2, "{run}");
    assert_eq!(main["latency_max_seconds"], run["latency_max_seconds"]);
    let [median, worst] = ["p50", "max"].map(|name| &further[format!("latency_{name}_seconds")]);
    assert!(Some(0.0) < median.as_f64() && median.as_f64() <= worst.as_f64(), "{run}");

    // Every WinningPoSt that was posted is in the report, so none was a warm-up or left running.
    let jobs = server.get("/proofs").body["jobs"].take();
    let winning = jobs.as_array().unwrap().iter().filter(|job| job["kind"] == "winning_post");
    assert!(further["kind"] == "winning_post" && further["proofs"] == winning.count(), "{run}");

    // A file gives the sector size, and the run does not wait for an interval to pass.
    let file = server.data.path().join("request.json");
    fs::write(&file, sample("--kind window_post").to_string()).unwrap();
    let table = stdout(bench("--count=1 --also=winning_post:1h").arg(&file));
    let row = table.lines().find_map(|line| line.strip_prefix("WinningPoSt proofs"));
    assert_eq!(row.map(str::trim), Some("1"), "{table}");

    for wrong in ["porep", "snap,snap:1s", "snap:soon", "post:1s"] {
        assert!(exits(2, bench("--also").arg(wrong)).contains("--also"));
    }
}

#[test]
fn generate_makes_a_derived_key_only_with_its_public_one() {
    let dir = TempDir::new().unwrap();
    let params = |words: &str| {
        let mut command = proofd();
        command.arg("params").args(words.split(' '));
        command.args(["--kind=window_post", "--sector-size=2KiB", "--params-dir"]).arg(dir.path());
        command
    };
    let printed = stdout(&mut params("generate --derived"));
    let [public, derived] = &printed.lines().map(PathBuf::from).collect::<Vec<_>>()[..] else {
        panic!("{printed}")
    };
    let direct = fs::read(derived).unwrap();
    assert_eq!(stdout(&mut params("generate --derived")), printed);
    assert!(fs::read(derived).unwrap() == direct);

    fs::remove_file(derived).unwrap();
    assert!(exits(4, &mut params("generate --derived")).contains("`proofd params derive"));

    // A derived key that is alone is kept, whether or not it is sound.
    fs::write(derived, &direct).unwrap();
    fs::remove_file(public).unwrap();
    for words in ["generate", "generate --derived"] {
        assert_eq!(stdout(&mut params(words)).trim(), derived.to_str().unwrap());
    }
    assert!(fs::read(derived).unwrap() == direct);
    stdout(&mut params("verify --dev-params"));
    fs::write(derived, &direct[..direct.len() - 1]).unwrap();
    assert!(exits(4, &mut params("generate --derived")).contains("it is truncated"));
    assert!(!public.exists());
}

#[test]
fn a_flag_beats_a_variable_which_beats_the_file() {
    let dir = TempDir::new().unwrap();
    let file = dir.path().join("proofd.toml");
    let serve = || {
        let mut command = proofd();
        command.args(["serve", "--backend=cpu", "--config"]).arg(&file);
        command
    };
    // On the CPU, jobs get a quarter.
    let limit_mib = |command: &mut Command| {
        Server::of(command).get("/status").body["job_budget_bytes"].as_u64().unwrap() >> 18
    };
    fs::write(&file, "\u{feff}memory_limit = \"800MiB\"\r\ndev-params = true\r\n").unwrap();
    assert_eq!(limit_mib(&mut serve()), 800);
    assert_eq!(limit_mib(serve().env("PROOFD_MEMORY_LIMIT", "400MiB")), 400);
    assert_eq!(
        limit_mib(serve().env("PROOFD_MEMORY_LIMIT", "400MiB").arg("--memory-limit=200MiB")),
        200
    );

    fs::write(&file, "memory_limt = 1").unwrap();
    assert!(complaint(&mut serve()).contains("\"memory_limt\" is not a setting"));
}

#[test]
fn the_service_refuses_a_missing_gpu_and_a_busy_folder_and_stops_on_sigterm() {
    let mut server = Server::start(&[]);
    let serve = |data_dir: &std::path::Path, flags: &[&str]| {
        complaint(proofd().arg("serve").arg("--data-dir").arg(data_dir).args(flags))
    };
    assert!(serve(server.data.path(), &[]).contains("another proofd is using it"));
    assert!(
        serve(
            TempDir::new().unwrap().path(),
            &["--listen=127.0.0.1:0", "--backend=cuda", "--devices=99"]
        )
        .contains("no GPU")
    );

    server.signal("TERM");
    assert!(server.process.wait().unwrap().success());
}
