//! The one state of each circuit's key: what its files are, and how proving with it has gone.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use tracing::{error, info, warn};

use super::{
    KeyFolder, KeyId,
    digests::{FileIdentity, digest},
};
use crate::{
    filecoin::{Circuit, Kind},
    health::{Dependency, Fault},
};

/// A key that has failed in use is tried again, since the fault may have been its disk's. The pause
/// doubles with each failure in a row: to about a minute for a PoSt's key, and 9 for another.
const FIRST_PAUSE: Duration = Duration::from_secs(1);
const POST_DOUBLINGS: u32 = 6;
const SEALING_DOUBLINGS: u32 = 9;

/// `None` if there is no file to be seen.
fn identity(path: &Path) -> Option<FileIdentity> {
    fs::metadata(path).ok().map(FileIdentity::from)
}

/// What the judge last said of the `.params` file.
#[derive(Clone, Default, PartialEq)]
enum Verdict {
    #[default]
    Missing,
    Usable,
    Unusable(String),
}

/// What the whole digest of the `.params` file says.
#[derive(Clone)]
pub enum Audit {
    Running,
    /// Or there is no digest to go by.
    NothingFound,
    Damaged(String),
}

#[derive(Clone)]
pub(super) struct VerifyingKey {
    pub bytes: Arc<[u8]>,
    digest: String,
}

#[derive(Default)]
struct KeyState {
    params: Option<FileIdentity>,
    derived: Option<FileIdentity>,
    verdict: Verdict,
    /// From the last file that was usable. It outlasts that file, for a key that is still loaded.
    verifying_key: Option<VerifyingKey>,
    /// Whether upstream's verifier has that verifying key, and so takes no other.
    is_with_verifier: bool,
    audit: Option<Audit>,
    derived_is_set_aside: bool,
    /// What went wrong in use, and when the key is to be tried again.
    failed: Option<(Fault, Instant)>,
    failures_in_a_row: u32,
}

impl KeyState {
    fn fault_in_use(&self) -> Option<Fault> {
        self.failed.clone().filter(|(_, retry)| Instant::now() < *retry).map(|(fault, _)| fault)
    }
}

pub struct KeyStates {
    pub folder: KeyFolder,
    states: Mutex<HashMap<Circuit, KeyState>>,
    changes: AtomicU64,
}

impl KeyStates {
    pub fn new(folder: KeyFolder) -> Self {
        Self { folder, states: Mutex::default(), changes: AtomicU64::new(0) }
    }

    fn with<T>(&self, circuit: Circuit, use_state: impl FnOnce(&mut KeyState) -> T) -> T {
        use_state(self.states.lock().entry(circuit).or_default())
    }

    /// Judges a circuit's key again, unless it was usable and its file is unchanged. `path` is that
    /// file's. No other method reads the disk.
    pub fn look(&self, circuit: Circuit, path: &Path) {
        let (params, derived) = (identity(path), identity(&path.with_extension("derived")));
        let is_missing = params.is_none() && path.try_exists().is_ok_and(|exists| !exists);
        let holds = self.with(circuit, |old| match old.verdict {
            Verdict::Usable => old.params == params,
            Verdict::Missing => is_missing,
            Verdict::Unusable(_) => false,
        });
        let judged = (!holds).then(|| self.read_verifying_key(circuit));
        self.with(circuit, |state| {
            if (state.params, state.derived) != (params, derived) {
                self.changes.fetch_add(1, Relaxed);
                (state.derived_is_set_aside, state.failed, state.failures_in_a_row) = (false, None, 0);
                state.audit.take_if(|_| state.params != params);
                (state.params, state.derived) = (params, derived);
            }
            let held = state.verifying_key.as_ref().filter(|_| state.is_with_verifier);
            let verdict = match judged {
                None => return,
                Some(Ok(None)) => Verdict::Missing,
                Some(Ok(Some(found))) if held.is_some_and(|held| held.digest != found.digest) => {
                    Verdict::Unusable(format!(
                        "the {circuit} key is now from another setup, and upstream's verifier keeps the first until a restart"
                    ))
                }
                Some(Ok(found)) => {
                    state.verifying_key = found;
                    Verdict::Usable
                }
                Some(Err(error)) => Verdict::Unusable(format!("{error:#}")),
            };
            match (std::mem::replace(&mut state.verdict, verdict.clone()), verdict) {
                (Verdict::Usable | Verdict::Missing, Verdict::Unusable(why)) => error!("{why}"),
                (Verdict::Usable, Verdict::Missing) => error!("{}", self.folder.missing(circuit)),
                (Verdict::Unusable(_), Verdict::Usable) => info!("the {circuit} key is usable again"),
                _ => {}
            }
        });
    }

    fn read_verifying_key(&self, circuit: Circuit) -> Result<Option<VerifyingKey>> {
        let Some(file) = self.folder.open(circuit)? else { return Ok(None) };
        let digest = digest(&file.verifying_key[..])?;
        Ok(Some(VerifyingKey { bytes: file.verifying_key.into(), digest }))
    }

    /// Counts the changes of files that [`Self::look`] has seen.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// Whether the circuit has a key here, has had one, or would have one generated.
    pub fn is_known(&self, circuit: Circuit) -> bool {
        self.folder.is_dev
            || self.with(circuit, |state| {
                state.verdict != Verdict::Missing || state.verifying_key.is_some()
            })
    }

    /// A development key that has vanished may come back, so only one that was never here is made.
    pub fn may_generate(&self, circuit: Circuit) -> bool {
        self.folder.is_dev && self.with(circuit, |state| state.verifying_key.is_none())
    }

    /// Whether the key's file is neither usable nor yet to be generated.
    pub fn has_file_fault(&self, circuit: Circuit) -> bool {
        match self.with(circuit, |state| state.verdict.clone()) {
            Verdict::Usable => false,
            Verdict::Missing => !self.may_generate(circuit),
            Verdict::Unusable(_) => true,
        }
    }

    /// Why the key's file cannot be loaded. A copy that is loaded already is none the worse.
    pub fn file_fault(&self, circuit: Circuit) -> Option<Fault> {
        let why = match self.with(circuit, |state| state.verdict.clone()) {
            Verdict::Unusable(why) => why,
            Verdict::Missing if !self.may_generate(circuit) => self.folder.missing(circuit),
            Verdict::Missing | Verdict::Usable => return None,
        };
        Some(Dependency::Key.fault(why))
    }

    /// Why the key is not to be used for now, whether or not it is loaded.
    pub fn fault_in_use(&self, circuit: Circuit) -> Option<Fault> {
        self.with(circuit, |state| state.fault_in_use())
    }

    /// Notes a fault that only loading or proving shows.
    pub fn note_fault(&self, circuit: Circuit, fault: &Fault) {
        self.with(circuit, |state| {
            if state.fault_in_use().is_none() {
                let is_post = matches!(circuit.kind, Kind::WindowPost | Kind::WinningPost);
                let most = if is_post { POST_DOUBLINGS } else { SEALING_DOUBLINGS };
                let pause = FIRST_PAUSE * (1 << state.failures_in_a_row.min(most));
                error!("no {circuit} is proved here for {pause:?}: {fault}");
                state.failed = Some((fault.clone(), Instant::now() + pause));
                state.failures_in_a_row += 1;
            }
        });
    }

    /// The keys to try for a proof, in order: the derived one, if it is here and not set aside, and
    /// then the public one.
    pub fn choices(&self, circuit: Circuit) -> Vec<KeyId> {
        let has_derived =
            self.with(circuit, |state| state.derived.is_some() && !state.derived_is_set_aside);
        let choices = [true, false].into_iter().filter(|&derived| has_derived || !derived);
        choices.map(|derived| KeyId { circuit, derived }).collect()
    }

    /// Notes a verified proof. If the derived key failed before it, with `derived_fault`, that is
    /// not chosen again until its file changes.
    pub fn note_proof(&self, circuit: Circuit, derived_fault: Option<&Fault>) {
        self.with(circuit, |state| {
            (state.failed, state.failures_in_a_row) = (None, 0);
            if let Some(fault) = derived_fault {
                warn!("the derived {circuit} key is set aside until its file changes: {fault}");
                state.derived_is_set_aside = true;
            }
        });
    }

    /// The digest of the verifying key that judges this circuit's proofs here, if that is known.
    pub fn verifying_digest(&self, circuit: Circuit) -> Option<String> {
        self.with(circuit, |state| Some(state.verifying_key.as_ref()?.digest.clone()))
    }

    /// The verifying key, which from now on is this process's only one for the circuit.
    pub(super) fn give_to_verifier(&self, circuit: Circuit) -> Option<VerifyingKey> {
        self.with(circuit, |state| {
            state.is_with_verifier = state.verifying_key.is_some();
            state.verifying_key.clone()
        })
    }

    pub fn audit(&self, circuit: Circuit) -> Audit {
        self.with(circuit, |state| state.audit.clone().unwrap_or(Audit::NothingFound))
    }

    /// Holds the whole of a network's key against the manifest, once for each file. It blocks.
    pub(super) fn run_audit(&self, circuit: Circuit) {
        let begin = |state: &mut KeyState| {
            let is_due = state.audit.is_none() && !self.folder.is_dev;
            is_due.then(|| state.audit = Some(Audit::Running)).map(|()| state.params)
        };
        let Some(file) = self.with(circuit, begin) else { return };
        let found = self.folder.audit(circuit).inspect_err(|error| warn!("{error:#}")).ok();
        found.iter().flatten().for_each(|damage| error!("{damage}"));
        self.with(circuit, |state| {
            if state.params == file {
                state.audit =
                    found.map(|damage| damage.map_or(Audit::NothingFound, Audit::Damaged));
            }
        });
    }
}
