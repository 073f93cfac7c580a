//! `params fetch`, `list` and `verify`. A development key stands in for the network's, under a manifest
//! of its own. Every fetch names a gateway on loopback.

use std::{
    fs,
    ops::Range,
    os::unix::fs::symlink,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{
        Barrier, LazyLock,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use rustix::fs::{FlockOperation, fcntl_lock};
use serde_json::{Value, json};
use storage_proofs_core::parameter_cache::{PARAMETERS, SRS_PARAMETERS};
use tempfile::TempDir;

use crate::{
    gateway::{Asked, Conduct, Files, Gateway},
    support::{WINDOW_PAIR, exits, json_of, proofd, stdout, until, window_key},
};

static KEY: LazyLock<PathBuf> = LazyLock::new(window_key);

/// Each one's CID is its extension.
pub static FILES: LazyLock<Files> = LazyLock::new(|| {
    ["params", "vk"].map(|cid| (cid.into(), fs::read(KEY.with_extension(cid)).unwrap())).into()
});

fn name(extension: &str) -> String {
    KEY.with_extension(extension).file_name().unwrap().to_str().unwrap().into()
}

pub struct Folder(pub TempDir);

impl Folder {
    pub fn new() -> Self {
        Self::listing(&FILES)
    }

    /// Its manifest lists these files.
    fn listing(files: &Files) -> Self {
        let entry = |(cid, bytes): (&String, &Vec<u8>)| {
            (name(cid), json!({"cid": cid, "digest": blake2b_simd::blake2b(bytes).to_hex()[..32]}))
        };
        let (dir, manifest) = (TempDir::new().unwrap(), Value::from_iter(files.iter().map(entry)));
        fs::write(dir.path().join("manifest.json"), manifest.to_string()).unwrap();
        Self(dir)
    }

    pub fn path(&self, extension: &str) -> PathBuf {
        self.0.path().join("keys").join(name(extension))
    }

    /// Against upstream's manifest.
    fn networks(&self, words: &str) -> Command {
        self.command(&format!("params {words}"))
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = proofd();
        command.args(words.split(' ')).current_dir(&self.0);
        for proxy in ["all_proxy", "http_proxy", "https_proxy"] {
            command.env_remove(proxy).env_remove(proxy.to_uppercase());
        }
        command
            .env("PROOFD_PARAMS_DIR", "keys")
            .env_remove("PROOFD_GATEWAY")
            .env_remove("IPFS_GATEWAY");
        command
    }

    fn params(&self, words: &str) -> Command {
        self.networks(&format!("{words} --manifest=manifest.json"))
    }

    fn fetch(&self, gateway: &Gateway) -> Command {
        let mut command = self.params("fetch --kind=window_post --sector-size=2KiB");
        command.env("PROOFD_GATEWAY", &gateway.url);
        command
    }

    fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(self.0.path().join("keys")).unwrap();
        let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
        names.filter(|name| name != ".proofd").collect()
    }

    #[track_caller]
    fn assert_whole(&self) {
        assert!(FILES.iter().all(|(cid, bytes)| fs::read(self.path(cid)).unwrap() == *bytes));
        assert_eq!(self.names().len(), 2);
    }
}

fn is_piece(asked: &Asked) -> bool {
    asked.path.ends_with("params") && asked.range != (0..1)
}

fn pieces(gateway: &Gateway) -> Vec<Range<usize>> {
    gateway.asked().into_iter().filter(is_piece).map(|asked| asked.range).collect()
}

fn bytes_asked(gateway: &Gateway) -> usize {
    pieces(gateway).iter().map(Range::len).sum()
}

/// The exit code, and the states of the WindowPoSt's files.
fn states(command: &mut Command) -> (i32, String) {
    let (code, report) = json_of(command);
    let files =
        report["files"].as_array().unwrap().iter().filter(|file| file["kind"] == "window_post");
    (code, files.map(|file| file["state"].as_str().unwrap()).collect::<Vec<_>>().join(" "))
}

#[test]
fn pieces_arrive_side_by_side_through_stalls_and_cuts_and_are_not_fetched_twice() {
    let (folder, together) = (Folder::new(), Barrier::new(4));
    let gateway = Gateway::start(&FILES, move |asked, turn| {
        if is_piece(asked) && turn < 4 {
            together.wait();
        }
        let stopped = Conduct { stops_after: Some(1000), ..Conduct::default() };
        match turn {
            0 if is_piece(asked) => Conduct { stalls: true, ..stopped },
            1 if is_piece(asked) => stopped,
            2 => Conduct { refuses: Some("503 Service Unavailable"), ..Conduct::default() },
            _ => Conduct::default(),
        }
    });
    let log = exits(0, folder.fetch(&gateway).arg("--stall-timeout=3s"));
    assert!(log.contains("fetching the 2KiB WindowPoSt key") && log.contains("timed out"), "{log}");
    folder.assert_whole();
    let asked = pieces(&gateway);
    for cut in &asked[..2] {
        assert!(asked.contains(&(cut.start + 1000..cut.end)), "{cut:?} in {asked:?}");
    }

    let requests = gateway.asked().len();
    assert_eq!(states(&mut folder.fetch(&gateway)), (0, "sound sound".into()));
    assert_eq!(states(&mut folder.params("list")), (0, "sound sound".into()));
    assert_eq!(gateway.asked().len(), requests);
}

#[test]
fn a_killed_fetch_leaves_no_key_and_the_next_resumes() {
    let folder = Folder::new();
    let stalling = Gateway::start(&FILES, |_, turn| Conduct {
        stops_after: (turn == 5).then_some(10),
        stalls: turn == 5,
        ..Conduct::default()
    });
    let mut first =
        folder.fetch(&stalling).arg("--connections=1").stderr(Stdio::null()).spawn().unwrap();
    until(|| pieces(&stalling).len() == 6);
    first.kill().and_then(|()| first.wait()).unwrap();
    assert_eq!(folder.names(), [name("params.download")]);

    // Nor does a gateway that has gone bad cost what has arrived.
    let cutting =
        Gateway::start(&FILES, |_, _| Conduct { stops_after: Some(0), ..Conduct::default() });
    assert!(exits(5, folder.fetch(&cutting).arg("--retries=1")).contains(&cutting.url));

    // The range outlasts a redirect.
    let gateway = Gateway::sound(&FILES);
    let url = gateway.url.replace("/ipfs/", "");
    let moved = Gateway::start(&FILES, move |asked, _| Conduct {
        refuses: Some(format!("302 Found\r\nLocation: {url}{}", asked.path).leak()),
        ..Conduct::default()
    });
    stdout(&mut folder.fetch(&moved));
    folder.assert_whole();
    assert_eq!(bytes_asked(&gateway), FILES["params"].len() - pieces(&stalling)[5].start);
}

#[test]
fn it_waits_for_lotus_and_goes_on_from_the_part_that_lotus_has_left() {
    let (folder, gateway, key) = (Folder::new(), Gateway::sound(&FILES), &FILES["params"]);
    let (dir, log) = (folder.0.path().join("keys"), folder.0.path().join("log"));
    fs::create_dir(&dir).unwrap();
    let lock = fs::File::create(dir.join("fetch.lock")).unwrap();
    fcntl_lock(&lock, FlockOperation::LockExclusive).unwrap();
    let mut fetch = folder.fetch(&gateway);
    let mut fetch =
        fetch.stdout(Stdio::null()).stderr(fs::File::create(&log).unwrap()).spawn().unwrap();
    until(|| fs::read_to_string(&log).unwrap().contains("waiting for Lotus's fetch"));
    fs::write(folder.path("params"), &key[..key.len() / 16 * 12 + 1]).unwrap();
    fs::remove_file(dir.join("fetch.lock")).unwrap();
    drop(lock);
    assert!(fetch.wait().unwrap().success());
    folder.assert_whole();
    assert_eq!(bytes_asked(&gateway), key.len() - key.len() / 16 * 12);

    // A crash just before the rename leaves the whole file, with no trailer.
    fs::rename(folder.path("params"), folder.path("params.download")).unwrap();
    let before = bytes_asked(&gateway);
    stdout(&mut folder.fetch(&gateway));
    folder.assert_whole();
    assert_eq!(bytes_asked(&gateway), before);

    // Lotus also saves an error's text, and then appends to it.
    fs::write(folder.path("params"), [b"Bad gateway", &key[11..key.len() / 2]].concat()).unwrap();
    assert!(exits(0, &mut folder.fetch(&gateway)).contains("starting over"));
    folder.assert_whole();
}

#[test]
fn each_gateway_states_its_own_size_and_a_wrong_one_costs_no_piece() {
    let folder = Folder::new();
    let failing = Gateway::start(&FILES, |asked, turn| Conduct {
        refuses: (is_piece(asked) && turn >= 5).then_some("403 Forbidden"),
        ..Conduct::default()
    });
    let excuses = FILES.keys().map(|cid| (cid.clone(), b"try again later".to_vec())).collect();
    let (excusing, sound) = (Gateway::sound(&excuses), Gateway::sound(&FILES));
    let fetch = |folder: &Folder, gateways: &[&Gateway]| {
        let urls: Vec<_> = gateways.iter().map(|gateway| &*gateway.url).collect();
        stdout(folder.fetch(&sound).args(["--connections=1", "--gateway", &urls.join(",")]));
        folder.assert_whole();
    };
    fetch(&folder, &[&failing, &excusing, &sound]);
    assert_eq!(bytes_asked(&sound), FILES["params"].len() - pieces(&failing)[5].start);
    fetch(&Folder::new(), &[&excusing, &sound]);
}

#[test]
fn a_key_is_written_where_its_link_points() {
    let (folder, gateway) = (Folder::new(), Gateway::sound(&FILES));
    for dir in ["keys", "disk"] {
        fs::create_dir(folder.0.path().join(dir)).unwrap();
    }
    symlink("../disk/large", folder.path("params")).unwrap();
    let target = folder.0.path().join("disk/large");
    for _missing_and_then_damaged in 0..2 {
        assert_eq!(states(&mut folder.fetch(&gateway)), (0, "sound sound".into()));
        folder.assert_whole();
        assert!(folder.path("params").is_symlink());
        assert_eq!(fs::read_dir(target.parent().unwrap()).unwrap().count(), 1);
        fs::write(&target, "cut").unwrap();
    }
}

#[test]
fn digests_can_be_remembered_away_from_the_keys_and_spare_a_second_reading() {
    let folder = Folder::new();
    fs::create_dir(folder.0.path().join("keys")).unwrap();
    FILES.iter().for_each(|(cid, bytes)| fs::write(folder.path(cid), bytes).unwrap());
    let verify =
        |flags: &str| states(&mut folder.params(&format!("verify --digest-dir=digests{flags}")));
    assert_eq!(verify(" --changed"), (0, "sound sound".into()));
    assert!(!folder.0.path().join("keys/.proofd").exists());

    // Only a command that does not hash the key believes a wrong record.
    let record = folder.0.path().join("digests").join(name("digest"));
    let line = fs::read_to_string(&record).unwrap();
    fs::write(&record, line[..line.len() - 32].to_owned() + &"0".repeat(32)).unwrap();
    assert_eq!(verify(" --changed"), (4, "damaged sound".into()));
    assert_eq!(verify(""), (0, "sound sound".into()));
}

#[test]
fn wrong_bytes_never_become_a_key() {
    let corrupting = |always: bool| {
        Gateway::start(&FILES, move |_, turn| Conduct {
            corrupts: always || turn == 3,
            ..Conduct::default()
        })
    };
    let (folder, always) = (Folder::new(), corrupting(true));
    assert!(exits(4, &mut folder.fetch(&always)).contains("sent is wrong: its digest is"));
    assert!(folder.names().is_empty());

    let (absent, once) = (Gateway::sound(&Files::new()), corrupting(false));
    let all = [&*absent.url, &always.url, &once.url].join(",");
    stdout(folder.fetch(&always).env("PROOFD_GATEWAY", "").env("IPFS_GATEWAY", all));
    folder.assert_whole();
    assert_eq!((absent.asked().len(), bytes_asked(&once)), (1, 2 * FILES["params"].len()));
}

#[test]
fn a_gateway_may_ignore_ranges_and_hide_sizes() {
    for hides_size in [false, true] {
        let (folder, cut) = (Folder::new(), AtomicBool::new(false));
        let gateway = Gateway::start(&FILES, move |asked, _| {
            let whole = asked.range.len() >= FILES["params"].len();
            let stops_after = (whole && !cut.swap(true, Relaxed)).then_some(5000);
            Conduct { ignores_range: true, hides_size, stops_after, ..Conduct::default() }
        });
        let log = exits(0, &mut folder.fetch(&gateway));
        assert!(log.contains(if hides_size { "starting over" } else { "from byte 5000" }), "{log}");
        folder.assert_whole();
    }
}

#[test]
fn two_fetches_into_one_folder_get_each_byte_once() {
    static OPEN: AtomicBool = AtomicBool::new(false);
    let folder = Folder::new();
    let gateway = Gateway::start(&FILES, |_, _| {
        until(|| OPEN.load(Relaxed));
        Conduct::default()
    });
    let log = folder.0.path().join("log");
    let both = [(); 2].map(|()| {
        let log = fs::File::options().create(true).append(true).open(&log).unwrap();
        folder.fetch(&gateway).stdout(Stdio::null()).stderr(log).spawn().unwrap()
    });
    until(|| fs::read_to_string(&log).unwrap().contains("waiting for another fetch"));
    OPEN.store(true, Relaxed);
    assert_eq!(both.map(|mut fetch| fetch.wait().unwrap().code()), [Some(0); 2]);
    folder.assert_whole();
    assert_eq!(bytes_asked(&gateway), FILES["params"].len());
}

#[test]
fn what_cannot_work_is_refused_before_any_piece() {
    let folder = Folder::new();
    let cases = [
        (Conduct { claims_size: Some(1 << 60), ..Conduct::default() }, 1, "free: make room"),
        (
            Conduct { refuses: Some("200 OK\r\nContent-Type: text/html"), ..Conduct::default() },
            5,
            "a web page",
        ),
        (Conduct { refuses: Some("403 Forbidden"), ..Conduct::default() }, 5, "403 Forbidden"),
    ];
    for (conduct, code, cause) in cases {
        let gateway = Gateway::start(&FILES, move |_, _| conduct);
        let url = gateway.url.replace("//", "//user:secret@");
        let said = exits(code, folder.fetch(&gateway).args(["--gateway", &url]));
        assert!(said.contains(cause) && !said.contains("secret"), "{said}");
        assert!(pieces(&gateway).is_empty() && folder.names().is_empty());
    }
    let gateway = Gateway::sound(&FILES);
    assert!(exits(2, folder.fetch(&gateway).arg("--gateway=/ipfs")).contains("not an http"));
    assert!(
        exits(2, folder.fetch(&gateway).arg("--kind=snap"))
            .contains("does not list the 2KiB SnapDeals")
    );
}

#[test]
fn the_networks_keys_are_asked_for_by_cid_and_never_join_a_development_key() {
    let listed = PARAMETERS.values().chain(SRS_PARAMETERS.values());
    let forged = listed.map(|listed| (listed.cid.clone(), FILES["vk"].clone())).collect();
    let (folder, gateway) = (Folder::new(), Gateway::sound(&forged));
    let fetch = |flags: &str| folder.networks(&format!("fetch --gateway={} {flags}", gateway.url));
    let said = exits(4, &mut fetch("--kind=porep,window_post --sector-size=2KiB"));
    assert!(said.contains("the manifest has 434fb1338ecfaf0f59256f30dde4968f"), "{said}");
    let mut paths: Vec<_> = gateway.asked().into_iter().map(|asked| asked.path).collect();
    paths.truncate(5);
    let srs = SRS_PARAMETERS.values().next().unwrap();
    let expected = [srs, &PARAMETERS[&name("params")], &PARAMETERS[&name("vk")]];
    assert_eq!(paths[2..], expected.map(|listed| format!("/ipfs/{}", listed.cid)));
    assert!(folder.names().is_empty());

    FILES.iter().for_each(|(cid, bytes)| fs::write(folder.path(cid), bytes).unwrap());
    for flags in ["--kind=window_post --sector-size=2KiB", "--kind=snap --sector-size=32GiB"] {
        assert!(
            exits(4, &mut fetch(flags))
                .contains(&format!("{} is a development key", name("params")))
        );
    }
    folder.assert_whole();
    assert_eq!(states(&mut folder.networks("verify")), (4, "development development".into()));
    assert_eq!(states(&mut folder.networks("verify --dev-params")).0, 0);
}

#[test]
fn verify_finds_damage_and_fetch_mends_only_that() {
    let (folder, gateway) = (Folder::new(), Gateway::sound(&FILES));
    assert_eq!(states(&mut folder.params("list")), (0, "missing missing".into()));
    assert!(
        exits(4, &mut folder.params("verify"))
            .contains("params fetch --kind porep --sector-size 32GiB")
    );

    fs::create_dir(folder.0.path().join("keys")).unwrap();
    FILES.iter().for_each(|(cid, bytes)| fs::write(folder.path(cid), bytes).unwrap());
    assert_eq!(states(&mut folder.params("list")), (0, "present sound".into()));
    assert_eq!(states(&mut folder.params("verify")), (0, "sound sound".into()));
    assert!(
        exits(4, &mut folder.params("verify --kind=snap --sector-size=2KiB"))
            .contains("is missing")
    );

    let mut flipped = FILES["params"].clone();
    *flipped.last_mut().unwrap() ^= 1;
    for (bytes, at_a_glance) in
        [(&flipped[..], "present sound"), (&flipped[..9999], "damaged sound")]
    {
        fs::write(folder.path("params"), bytes).unwrap();
        assert_eq!(states(&mut folder.params("list")).1, at_a_glance);
        assert_eq!(states(&mut folder.params("verify")), (4, "damaged sound".into()));
        assert!(stdout(&mut folder.params("list")).contains(&name("params")));
        assert!(exits(0, &mut folder.fetch(&gateway)).contains("replacing"));
        folder.assert_whole();
    }
    assert!(gateway.asked().iter().all(|asked| asked.path.ends_with("params")));

    fs::write(folder.path("derived"), "cut").unwrap();
    assert_eq!(states(&mut folder.params("list")).1, "sound sound damaged");
    assert!(exits(4, &mut folder.params("verify")).contains("derive it again"));
}

#[test]
fn a_lone_derived_key_is_held_against_the_manifest_and_spares_no_fetch() {
    let [public, derived] = &*WINDOW_PAIR;
    let verifying_key = public[..FILES["vk"].len()].to_vec();
    let files = Files::from([("params".into(), public.clone()), ("vk".into(), verifying_key)]);
    let (listed, unlisted, gateway) =
        (Folder::listing(&files), Folder::new(), Gateway::sound(&files));
    for folder in [&listed, &unlisted] {
        fs::create_dir(folder.0.path().join("keys")).unwrap();
        fs::write(folder.path("derived"), derived).unwrap();
    }
    let verify = "verify --kind=window_post --sector-size=2KiB";
    assert_eq!(states(&mut listed.params(verify)), (0, "missing missing present".into()));
    assert_eq!(states(&mut listed.fetch(&gateway)), (0, "sound sound present".into()));

    assert_eq!(states(&mut unlisted.params(verify)), (4, "missing missing development".into()));
    assert!(exits(4, &mut unlisted.fetch(&gateway)).contains(".derived is a development key"));
}
