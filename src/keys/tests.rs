//! Tests which of a circuit's keys may prove. A toy circuit's keys serve, since only their headers are
//! judged.

use std::{fs, path::PathBuf, sync::LazyLock};

use serde_json::json;
use tempfile::{NamedTempFile, TempDir};

use super::{KeyFolder, KeyId, KeyStates, Manifest, digests::digest};
use crate::{
    backend::{cpu::Cpu, suite::rng},
    filecoin::{Circuit, Kind, SectorSize},
    groth16::{KeyFile, Plan, generate},
    r1cs::{record, reference::Mixer},
};

const CIRCUIT: Circuit = Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 };
const VERSION_1: &[u8] = include_bytes!("../../tests/released/cc52efa/toy.derived");

/// A file's bytes, or `None` for no file.
type Contents<'a> = Option<&'a [u8]>;

/// The files of one setup.
struct Setup {
    public: Vec<u8>,
    derived: Vec<u8>,
    digest: String,
}

/// Two setups: the one that the manifest lists, and a development one.
static SETUPS: LazyLock<[Setup; 2]> = LazyLock::new(|| {
    let (cpu, rng, toy) = (Cpu::new(u64::MAX).unwrap(), &mut rng(), Mixer { seed: 11, blocks: 1 });
    [(); 2].map(|()| {
        let [public, derived] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let matrices = record(toy, 1).unwrap();
        let trapdoor = generate(&cpu, &matrices, &mut *rng, &mut public.as_file()).unwrap();
        let file = KeyFile::open(public.path()).unwrap();
        let digest = digest(&file.verifying_key[..]).unwrap();
        let plan = Plan::new(file, matrices.into()).unwrap();
        trapdoor.write_derived(&cpu, &plan, toy.hints(), derived.as_file()).unwrap();
        Setup { public: fs::read(public).unwrap(), derived: fs::read(derived).unwrap(), digest }
    })
});

struct Folder {
    states: KeyStates,
    params: PathBuf,
    _dir: TempDir,
}

impl Folder {
    fn new(is_dev: bool) -> Self {
        let dir = TempDir::new().unwrap();
        let folder = KeyFolder::at(dir.path().into(), is_dev);
        let (params, manifest) =
            (folder.params_path(CIRCUIT).unwrap(), dir.path().join("manifest"));
        let vk = params.with_extension("vk");
        let name = vk.file_name().unwrap().to_str().unwrap();
        let listed = json!({name: {"cid": "", "digest": SETUPS[0].digest}});
        fs::write(&manifest, listed.to_string()).unwrap();
        let folder = folder.with_manifest(Manifest::read(&[manifest]).unwrap());
        Self { states: KeyStates::new(folder), params, _dir: dir }
    }

    /// Makes these the circuit's files, and returns the keys that a job would try, or else its fault.
    fn with(&self, public: Contents, derived: Contents) -> String {
        for (extension, bytes) in [("params", public), ("derived", derived)] {
            let (path, next) =
                (self.params.with_extension(extension), self.params.with_extension("next"));
            match bytes {
                Some(bytes) => {
                    fs::write(&next, bytes).and_then(|()| fs::rename(next, path)).unwrap()
                }
                None => drop(fs::remove_file(path)),
            }
        }
        self.states.look(CIRCUIT, &self.params);
        let fault = self.states.file_fault(CIRCUIT);
        assert_eq!(fault.is_some(), self.states.has_file_fault(CIRCUIT));
        let name = |key: &KeyId| if key.derived { "derived" } else { "public" };
        let choices =
            || self.states.choices(CIRCUIT).iter().map(name).collect::<Vec<_>>().join(", ");
        fault.map_or_else(choices, |fault| fault.detail)
    }

    fn verifies_with(&self, setup: &Setup) -> bool {
        self.states.verifying_digest(CIRCUIT).as_ref() == Some(&setup.digest)
    }
}

#[test]
fn either_of_the_networks_files_proves_without_the_other() {
    let [Setup { public, derived, .. }, other] = &*SETUPS;
    let cut = |bytes: &'static [u8]| &bytes[..bytes.len() - 1];
    let cases: [(Contents, Contents, &str); 9] = [
        (Some(public), Some(derived), "derived, public"),
        (None, Some(derived), "derived"),
        (Some(cut(public)), Some(derived), "derived"),
        (Some(&other.public), Some(derived), "derived"),
        (Some(public), None, "public"),
        (Some(public), Some(cut(derived)), "public"),
        (Some(public), Some(&other.derived), "public"),
        (Some(public), Some(b""), "public"),
        (Some(public), Some(VERSION_1), "derived, public"),
    ];
    for (case, (public, derived, choices)) in cases.into_iter().enumerate() {
        for folder in [false, true].map(Folder::new) {
            assert_eq!(folder.with(public, derived), choices, "case {case}");
            assert!(folder.verifies_with(&SETUPS[0]), "case {case}");
        }
    }
}

#[test]
fn a_lone_derived_key_that_is_unusable_is_named_with_its_remedy() {
    let ([networks, other], folder) = (&*SETUPS, Folder::new(false));
    let name = folder.params.with_extension("derived").display().to_string();
    for (bytes, cause) in [
        (&networks.derived[..1000], "it is truncated"),
        (&other.derived, "it is not the network's"),
        (VERSION_1, "it is of version 1, which needs its .params file"),
    ] {
        let fault = folder.with(None, Some(bytes));
        assert!(fault.contains(&format!("{name} is unusable: {cause}")), "{fault}");
        assert!(fault.contains("`proofd params fetch --kind window_post"), "{fault}");
        assert_eq!(folder.states.verifying_digest(CIRCUIT), None);
    }
    let fault = folder.with(Some(&networks.public[..1000]), Some(b""));
    assert!(fault.contains(".params is unusable") && fault.contains(".derived is unusable"));
}

#[test]
fn of_two_setups_the_one_that_the_verifier_has_goes_on() {
    let ([networks, other], folder) = (&*SETUPS, Folder::new(true));
    assert_eq!(folder.with(None, Some(&other.derived)), "derived");
    folder.states.give_to_verifier(CIRCUIT).unwrap();
    assert_eq!(folder.with(Some(&networks.public), Some(&other.derived)), "derived");
    assert!(folder.with(None, Some(&networks.derived)).contains("is now from another setup"));
    assert!(folder.verifies_with(other));
}

#[test]
fn of_two_development_setups_the_public_key_is_used() {
    let ([first, second], dir) = (&*SETUPS, TempDir::new().unwrap());
    let states = KeyStates::new(KeyFolder::at(dir.path().into(), true));
    let folder = Folder { params: states.folder.params_path(CIRCUIT).unwrap(), states, _dir: dir };
    assert_eq!(folder.with(Some(&second.public), Some(&first.derived)), "public");
    assert!(folder.verifies_with(second));
}

#[test]
fn no_development_key_joins_the_networks_derived_key_or_replaces_a_lone_one() {
    let (cpu, folder) = (Cpu::new(u64::MAX).unwrap(), Folder::new(true));
    let keys = &folder.states.folder;
    for derived in [&SETUPS[1].derived[..], VERSION_1, b"", &SETUPS[0].derived] {
        folder.with(None, Some(derived));
        assert!(keys.generate(CIRCUIT, &cpu).unwrap().is_none() && !folder.params.exists());
    }
    let another = Circuit { kind: Kind::WinningPost, ..CIRCUIT };
    for error in [keys.generate(another, &cpu).err(), keys.generate_srs().err()] {
        assert!(error.unwrap().to_string().contains(".derived is the network's"));
    }
}

#[test]
fn loaded_copies_are_outdated_only_by_another_version() {
    let ([Setup { public, derived, .. }, _], folder) = (&*SETUPS, Folder::new(false));
    let outdated = |derived: Contents| {
        folder.with(Some(public), derived);
        folder.states.take_outdated().len()
    };
    let files = [Some(VERSION_1), None, Some(VERSION_1), Some(derived), Some(derived), None];
    assert_eq!(files.map(outdated), [0, 0, 0, 1, 0, 0]);
}
