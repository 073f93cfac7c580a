//! `--devices`, `--gpu-memory-limit` and `--kernels`.

use std::{fs, process::Command};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{PARAMS, Server, exits, serve};

const MIB: u64 = 1 << 20;

fn service(flags: &str) -> Command {
    let mut command = serve(&PARAMS, &["--dev-params", "--memory-limit=800MiB"]);
    command.args(flags.split_whitespace());
    for name in ["BACKEND", "DEVICES", "GPU_MEMORY_LIMIT", "KERNELS"] {
        command.env_remove(format!("PROOFD_{name}"));
    }
    command
}

/// What a service says that must not start.
#[track_caller]
fn refusal(code: i32, command: &mut Command) -> String {
    let data = TempDir::new().unwrap();
    exits(code, command.args(["--listen=127.0.0.1:0", "--data-dir"]).arg(data.path()))
}

fn of_provers(server: &Server, field: &str) -> Vec<Value> {
    let status = server.get("/status").body;
    status["provers"].as_array().unwrap().iter().map(|prover| prover[field].clone()).collect()
}

fn capacities(command: &mut Command) -> Vec<u64> {
    let bytes = of_provers(&Server::of(command), "capacity_bytes");
    bytes.iter().map(|bytes| bytes.as_u64().unwrap()).collect()
}

#[test]
fn each_prover_has_its_own_limit_from_a_flag_a_variable_or_the_file() {
    let two = |flags: &str| service(&format!("--backend=cpu --devices=0,gpu-AB {flags}"));
    let mixed = [300 * MIB, 8 * MIB];
    assert_eq!(capacities(&mut two("--gpu-memory-limit=300MiB,8MiB")), mixed);
    assert_eq!(capacities(two("").env("PROOFD_GPU_MEMORY_LIMIT", "300 MiB , 8MiB")), mixed);
    assert_eq!(capacities(&mut two("--gpu-memory-limit=8MiB")), [8 * MIB; 2]);
    // The provers share nine sixteenths of the host's budget.
    assert_eq!(capacities(&mut two("--gpu-memory-limit=1TiB,8MiB")), [442 * MIB, 8 * MIB]);

    let dir = TempDir::new().unwrap();
    let file = dir.path().join("proofd.toml");
    for value in [r#""300MiB,8MiB""#, r#"["300MiB", 8388608]"#] {
        fs::write(&file, format!("gpu_memory_limit = {value}\nkernels = \"consumer\"")).unwrap();
        assert_eq!(capacities(two("").arg("--config").arg(&file)), mixed);
    }
}

#[test]
fn the_limits_do_not_bind_a_cpu_that_stands_in_for_gpus() {
    let without_gpus = |flags| capacities(service(flags).env("CUDA_VISIBLE_DEVICES", ""));
    assert_eq!(without_gpus("--devices=0,1 --gpu-memory-limit=8MiB,9MiB"), [225 * MIB; 2]);
    assert_eq!(without_gpus("--gpu-memory-limit=8MiB,9MiB"), [450 * MIB]);
    let metrics = Server::of(service("").env("CUDA_VISIBLE_DEVICES", "")).text("/metrics");
    assert!(metrics.contains(r#"proofd_backend_info{backend="cpu"} 1"#), "{metrics}");
}

#[test]
fn wrong_settings_are_usage_errors() {
    for (flags, words) in [
        ("--devices=0,0,0 --gpu-memory-limit=1GiB,2GiB", "2 sizes for 3 provers"),
        ("--backend=cpu --gpu-memory-limit=1GiB,2GiB", "2 sizes for 1 prover:"),
        ("--gpu-memory-limit=1GiB,much", "invalid value 'much'"),
        ("--gpu-memory-limit=23", "no unit"),
        ("--devices=0,first", "a number or a UUID"),
        ("--kernels=turing", "auto, consumer, chains, xyzz"),
    ] {
        let said = refusal(2, &mut service(flags));
        assert!(said.contains(words), "{said}");
    }
}

/// These describe their GPUs to the emulated driver, which they use even on a machine with a GPU.
#[cfg(feature = "cuda")]
mod emulated {
    use std::sync::Arc;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::{
        emulator::emulate,
        support::{json_of, proofd, signal, until},
    };

    /// The fastest is first, as the driver lists them. Their UUIDs start with c1, 17 and 1b.
    const MIXED: &str = "193:90,23:86,27:75";

    fn on(gpus: &str, flags: &str) -> Command {
        let mut command = service(flags);
        emulate(gpus, &mut command);
        command
    }

    /// Each prover's name, and the start of the UUID that its worker is confined to.
    fn workers(command: &mut Command) -> Vec<String> {
        let server = Server::of(command);
        let describe = |(name, pid): (Value, Value)| {
            let variables = fs::read(format!("/proc/{pid}/environ")).unwrap();
            let variables = String::from_utf8_lossy(&variables);
            let uuid = variables.split_once("CUDA_VISIBLE_DEVICES=GPU-").unwrap().1;
            format!("{} {}", name.as_str().unwrap().replace(" (emulated)", ""), &uuid[..2])
        };
        let names = of_provers(&server, "name");
        names.into_iter().zip(of_provers(&server, "pid")).map(describe).collect()
    }

    #[test]
    fn numbers_follow_the_bus_or_else_the_visible_devices() {
        assert_eq!(workers(&mut on(MIXED, "")), ["GPU 0 17", "GPU 1 1b", "GPU 2 c1"]);
        let named = workers(on(MIXED, "").env("PROOFD_DEVICES", " gpu-C , 0"));
        assert_eq!(named, ["GPU 2 c1", "GPU 0 17"]);
        let listed = workers(on(MIXED, "--devices=1,GPU-c").env("CUDA_VISIBLE_DEVICES", "0,2"));
        assert_eq!(listed, ["GPU 1 1b", "GPU 0 c1"]);

        for (flags, words) in [("--devices=3", "no GPU 3"), ("--devices=GPU-1", "several GPUs")] {
            let said = refusal(1, &mut on(MIXED, flags));
            assert!(said.contains(words) && said.contains("GPU 2 (emulated, GPU-c1"), "{said}");
        }
    }

    #[test]
    fn a_gpu_that_cannot_be_used_is_left_out_unless_it_is_the_only_one() {
        let gpus = "23:90,0:90,27:90,29:61";
        assert_eq!(workers(&mut on(gpus, "")), ["GPU 0 17", "GPU 2 1b"]);
        let limited = "--devices=3,2,1 --gpu-memory-limit=1GiB,2GiB,3GiB";
        assert_eq!(capacities(&mut on(gpus, limited)), [(2048 - 800) * MIB]);
        assert!(refusal(1, &mut on(gpus, "--devices=1")).contains("cannot be queried"));
        assert!(refusal(1, &mut on(gpus, "--devices=3")).contains("need 7.5 (Turing) or later"));
    }

    #[test]
    fn a_gpu_that_loads_no_kernels_stops_the_service_only_if_it_is_the_only_one() {
        let server = Server::of(&mut on("1:90,255:90", ""));
        until(|| of_provers(&server, "state") == ["ready", "set_aside"]);
        let fault = server.prover(1)["last_fault"].to_string();
        assert!(fault.contains("kernels"), "{fault}");
        assert_eq!(server.call("GET", "/readyz", &[], &[]).status(), 200);
        assert!(refusal(1, &mut on("255:90", "")).contains("no prover can start"));
    }

    #[test]
    fn every_card_from_turing_on_loads_kernels() {
        assert_eq!(workers(&mut on("1:75,2:80,3:89,4:103,5:110,6:121,7:130", "")).len(), 7);
        let consumer = workers(on("1:90", "").env("PROOFD_KERNELS", "consumer"));
        assert_eq!(consumer, ["GPU 0 (emulated, consumer kernels) 01"]);
    }

    /// Chains are the faster in G1, and the slower in G2.
    const TIMES: &str = "add_chains_g1:150,accumulate_g1:200,add_chains_g2:300,accumulate_g2:200";

    /// A service, and a function that gives the methods which each of its workers has logged.
    fn choosing(
        command: &mut Command,
        data: &Arc<TempDir>,
    ) -> (Server, impl Fn() -> Vec<String> + use<>) {
        let log = NamedTempFile::new().unwrap();
        command.env("PROOFD_LOG", "proofd=info").stderr(log.reopen().unwrap());
        let server = Server::in_folder(command, data.clone());
        let choices = move || {
            let choice = |line: &str| Some(line.split_once("adds points by ")?.1.to_owned());
            fs::read_to_string(&log).unwrap().lines().filter_map(choice).collect::<Vec<_>>()
        };
        until(|| !choices().is_empty());
        (server, choices)
    }

    #[track_caller]
    fn chooses(command: &mut Command, data: &Arc<TempDir>, start: &str) {
        let choice = choosing(command, data).1().remove(0);
        assert!(choice.starts_with(start), "{choice}");
    }

    #[test]
    fn a_card_is_timed_at_its_first_start_and_never_at_a_workers_restart() {
        let data = Arc::new(TempDir::new().unwrap());
        let (server, choices) = choosing(on("1:90", "").env("EMULATED_TIMES", TIMES), &data);
        let timed = "chains in G1 and xyzz in G2 (timed: chains take 0.75 and 1.50";
        assert!(choices()[0].starts_with(timed), "{:?}", choices());
        let record = data.path().join("methods/GPU-01000000-0000-0000-0000-000000000000.json");
        until(|| record.exists());

        let aside = data.path().join("aside");
        fs::rename(&record, &aside).unwrap();
        signal("KILL", server.prover(0)["pid"].as_u64().unwrap());
        until(|| choices().len() == 2);
        assert!(choices()[1].starts_with("xyzz in G1 and xyzz in G2 (the default, until"));
        assert!(!record.exists());
        drop(server);
        fs::rename(&aside, &record).unwrap();

        let remembered = "chains in G1 and xyzz in G2 (timed at an earlier start)";
        chooses(&mut on("1:90", ""), &data, remembered);
        let default = "xyzz in G1 and xyzz in G2 (the default";
        chooses(&mut on("2:90", ""), &data, default);
        chooses(on("1:90", "").env("EMULATED_CUDA", "13100"), &data, default);
        for (kernels, method) in [("chains", "chains"), ("xyzz", "xyzz"), ("consumer", "xyzz")] {
            let forced = format!("{method} in G1 and {method} in G2 (set by --kernels)");
            chooses(&mut on("1:90", &format!("--kernels={kernels}")), &data, &forced);
        }

        let mut doctor = proofd();
        emulate("1:90", &mut doctor);
        doctor.args(["doctor", "--sector-size=2KiB", "--kind=window_post", "--backend=cuda"]);
        doctor.arg("--data-dir").arg(data.path()).arg("--params-dir").arg(&*PARAMS);
        let (_, report) = json_of(&mut doctor);
        assert!(
            report["checks"][1]["detail"].as_str().unwrap().ends_with(remembered),
            "{report:#}"
        );
    }

    #[test]
    fn a_card_that_cannot_be_timed_gets_a_default_that_is_not_remembered() {
        let data = Arc::new(TempDir::new().unwrap());
        let default = |why: &str| format!("xyzz in G1 and xyzz in G2 (the default, since {why}");
        chooses(&mut on("1:90", ""), &data, &default("the driver measures no time"));
        // That leaves 4 MiB beside the context and the slack.
        let mut full = on("1:90", "--gpu-memory-limit=804MiB");
        chooses(full.env("EMULATED_TIMES", TIMES), &data, &default("a timing needs"));
        assert!(!data.path().join("methods").exists());
    }

    #[test]
    fn provers_on_one_card_get_their_own_limits_while_they_fit() {
        // The card has 8 GiB. A prover's context and slack are 800 MiB.
        let limited = |sizes: &str| {
            let flags = format!("--devices=0,GPU-17 --gpu-memory-limit={sizes}");
            let bytes = capacities(&mut on(MIXED, &flags));
            bytes.iter().map(|bytes| bytes / MIB + 800).collect::<Vec<_>>()
        };
        assert_eq!(limited("6GiB,2GiB"), [6144, 2048]);
        assert_eq!(limited("2GiB,60GiB"), [2048, 6144]);
        assert_eq!(limited("auto,all"), [4096, 4096]);
        let said = refusal(2, &mut on(MIXED, "--gpu-memory-limit=6GiB,2GiB"));
        assert!(said.contains("2 sizes for 3 provers"), "{said}");
    }

    #[test]
    fn a_driver_that_does_not_start_is_named_with_its_fix_and_the_cpu_does_not_stand_in() {
        for (variable, code, words) in [
            ("EMULATED_START_ERROR", "803", "reboot"),
            ("EMULATED_START_ERROR", "804", "reboot"),
            ("EMULATED_START_ERROR", "999", "does not start"),
            ("EMULATED_START_ERROR", "12345", "does not start"),
            ("EMULATED_OPEN_ERROR", "46", "has the GPU to itself"),
        ] {
            let said = refusal(1, on("1:90", "").env(variable, code));
            assert!(
                said.contains(&format!("CUDA error {code} ")) && said.contains(words),
                "{said}"
            );
        }
    }

    #[test]
    fn a_driver_that_is_too_old_is_named_and_the_cpu_does_not_stand_in() {
        let said = refusal(1, on("1:90", "").env("EMULATED_CUDA", "11080"));
        let (problem, advice) = said.trim().rsplit_once("; ").unwrap();
        assert!(problem.contains("it runs CUDA 11.8, and this build needs CUDA 1"), "{said}");

        let mut doctor = proofd();
        emulate("1:90", &mut doctor);
        doctor.args(["doctor", "--sector-size=2KiB", "--kind=window_post", "--backend=auto"]);
        doctor.env("PROOFD_DATA_DIR", env!("CARGO_TARGET_TMPDIR"));
        doctor.arg("--params-dir").arg(&*PARAMS).env("EMULATED_CUDA", "11080");
        let (code, report) = json_of(&mut doctor);
        assert_eq!((code, report["checks"][0]["fix"].as_str()), (1, Some(advice)), "{report:#}");
    }
}
