//! The one state of each circuit's key: what its files are, and how proving with it has gone.

use std::{
    collections::HashMap,
    fs, mem,
    path::Path,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Instant,
};

use parking_lot::Mutex;
use tracing::{error, info, warn};

use super::{
    KeyFolder, KeyId, REJECTED,
    digests::FileIdentity,
    pair::{Pair, VerifyingKey},
};
use crate::{
    filecoin::Circuit,
    health::{Dependency, Fault, pause_after_fault},
};

/// The identity of the file at `path`, or `None` if its metadata cannot be read.
fn identity(path: &Path) -> Option<FileIdentity> {
    fs::metadata(path).ok().map(FileIdentity::from)
}

/// The outcome of checking the whole `.params` file against the manifest's digest.
#[derive(Clone)]
pub enum Audit {
    Running,
    /// No damage was found, or there is no digest to go by.
    NothingFound,
    Damaged(String),
}

#[derive(Default)]
struct KeyState {
    params: Option<FileIdentity>,
    derived: Option<FileIdentity>,
    pair: Pair,
    /// The verifying key of the last usable file. It outlasts that file, since a prover may still have
    /// the key loaded.
    verifying_key: Option<VerifyingKey>,
    /// Whether upstream's verifier has been given `verifying_key`, and so takes no other.
    is_with_verifier: bool,
    audit: Option<Audit>,
    derived_is_set_aside: bool,
    /// The version of the last derived key that was usable.
    derived_version: Option<u32>,
    /// Whether provers may still hold a derived key whose version is not `derived_version`.
    has_outdated_copies: bool,
    /// The latest fault in loading or proving with the key, and when the key is to be tried again.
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

    /// Judges a circuit's keys again, unless they were without a flaw and their files are unchanged.
    /// `path` is the `.params` file's. No other method but the audit reads the disk.
    pub fn look(&self, circuit: Circuit, path: &Path) {
        let paths = [path, &path.with_extension("derived")];
        let [params, derived] = paths.map(identity);
        let is_missing = || paths.iter().all(|path| path.try_exists().is_ok_and(|exists| !exists));
        let (old, is_unchanged) = self.with(circuit, |old| {
            (old.pair.clone(), (old.params, old.derived) == (params, derived))
        });
        let holds = is_unchanged && old.flaw().is_none() && (old.is_usable() || is_missing());
        let headers = (!holds).then(|| self.folder.read_headers(circuit));
        self.with(circuit, |state| {
            if (state.params, state.derived) != (params, derived) {
                self.changes.fetch_add(1, Relaxed);
                (state.derived_is_set_aside, state.failed, state.failures_in_a_row) =
                    (false, None, 0);
                state.audit.take_if(|_| state.params != params);
                (state.params, state.derived) = (params, derived);
            }
            let Some(headers) = headers else { return };
            let held = state.verifying_key.as_ref().filter(|_| state.is_with_verifier);
            let (pair, verifying_key) = headers.judge(held);
            state.verifying_key = verifying_key.or(state.verifying_key.take());
            self.log_change(circuit, state, &pair);
            if let Some(version) = pair.derived_version() {
                let old = state.derived_version.replace(version);
                state.has_outdated_copies |= old.is_some_and(|old| old != version);
            }
            state.pair = pair;
        });
    }

    fn log_change(&self, circuit: Circuit, state: &KeyState, new: &Pair) {
        let (old, had_derived) = (&state.pair, state.derived_version.is_some());
        let was_unusable = !old.is_usable() && !old.is_missing();
        if !new.is_usable() {
            if old.is_usable() || old.is_missing() && !new.is_missing() {
                error!("{}", new.fault(&self.folder, circuit, had_derived).unwrap_or_default());
            }
            return;
        }
        if was_unusable {
            info!("the {circuit} key is usable again");
        }
        let [old_advice, advice] = [old, new].map(|pair| pair.advice(&self.folder, circuit));
        if let Some(advice) = advice.filter(|advice| Some(advice) != old_advice.as_ref()) {
            warn!("{advice}");
        }
        let used = if new.public.is_usable() { "public" } else { "derived" };
        match new.flaw() {
            Some(flaw) if was_unusable || old.flaw().is_none() => {
                warn!("{flaw}. Jobs go on with the {used} key")
            }
            None if old.public.is_usable() && !new.public.is_usable() => {
                info!("the {circuit} key's .params file is gone. Jobs go on with the derived key")
            }
            _ => {}
        }
    }

    /// Counts the changes of files that [`Self::look`] has seen.
    pub fn changes(&self) -> u64 {
        self.changes.load(Relaxed)
    }

    /// The version of the circuit's derived key, or of the last one that was usable.
    pub fn derived_version(&self, circuit: Circuit) -> Option<u32> {
        self.with(circuit, |state| state.derived_version)
    }

    /// The derived keys whose files have been replaced by another version since the last call. Their
    /// loaded copies must go: the versions split a proof differently, so their answers do not add up.
    pub fn take_outdated(&self) -> Vec<KeyId> {
        let take = |(&circuit, state): (&Circuit, &mut KeyState)| {
            mem::take(&mut state.has_outdated_copies).then_some(KeyId { circuit, derived: true })
        };
        self.states.lock().iter_mut().filter_map(take).collect()
    }

    /// Whether the circuit has a key here, has had one, or would have one generated.
    pub fn is_known(&self, circuit: Circuit) -> bool {
        self.folder.is_dev
            || self.with(circuit, |state| !state.pair.is_missing() || state.verifying_key.is_some())
    }

    /// A development key that has vanished may come back, so only one that was never here is made.
    pub fn may_generate(&self, circuit: Circuit) -> bool {
        self.folder.is_dev && self.with(circuit, |state| state.verifying_key.is_none())
    }

    /// Whether the circuit has neither a usable key nor one that is yet to be generated.
    pub fn has_file_fault(&self, circuit: Circuit) -> bool {
        let (is_usable, is_missing) =
            self.with(circuit, |state| (state.pair.is_usable(), state.pair.is_missing()));
        !(is_usable || is_missing && self.may_generate(circuit))
    }

    /// Why neither of the circuit's keys can be loaded. A copy that is already loaded is not affected.
    pub fn file_fault(&self, circuit: Circuit) -> Option<Fault> {
        let pair = self.with(circuit, |state| state.pair.clone());
        if pair.is_missing() && self.may_generate(circuit) {
            return None;
        }
        let had_derived = self.derived_version(circuit).is_some();
        pair.fault(&self.folder, circuit, had_derived).map(|why| Dependency::Key.fault(why))
    }

    /// Says what deriving the circuit's key would save, and how to do it, unless the key is derived already.
    pub fn advice(&self, circuit: Circuit) -> Option<String> {
        self.with(circuit, |state| state.pair.advice(&self.folder, circuit))
    }

    /// Whether the circuit has a usable derived key, and no usable public key to fall back on.
    pub fn is_derived_alone(&self, circuit: Circuit) -> bool {
        self.with(circuit, |state| state.pair.derived.is_usable() && !state.pair.public.is_usable())
    }

    /// Adds the remedy to a key's fault in use, if the circuit has only its derived key.
    pub fn with_remedy(&self, circuit: Circuit, fault: Fault) -> Fault {
        match fault.dependency == Dependency::Key && self.is_derived_alone(circuit) {
            true => Dependency::Key.fault(format_args!(
                "{}; {}",
                fault.detail,
                self.folder.lone_remedy(circuit)
            )),
            false => fault,
        }
    }

    /// The error message for when none of the circuit's keys gives a proof that the verifier accepts.
    pub fn rejection(&self, circuit: Circuit) -> String {
        if !self.is_derived_alone(circuit) {
            return REJECTED.into();
        }
        format!(
            "upstream's verifier rejected the proof, so either the derived key {} is damaged or the GPU's memory is faulty; {}",
            self.folder.derived_path(circuit).unwrap_or_default().display(),
            self.folder.lone_remedy(circuit)
        )
    }

    /// Why the key is not to be used for now, whether or not it is loaded.
    pub fn fault_in_use(&self, circuit: Circuit) -> Option<Fault> {
        self.with(circuit, |state| state.fault_in_use())
    }

    /// Notes a fault that only loading or proving shows.
    pub fn note_fault(&self, circuit: Circuit, fault: &Fault) {
        self.with(circuit, |state| {
            if state.fault_in_use().is_none() {
                // The key is tried again, since the fault may have been its disk's.
                let pause = pause_after_fault(circuit.kind, state.failures_in_a_row);
                error!("no {circuit} is proved here for {pause:?}: {fault}");
                state.failed = Some((fault.clone(), Instant::now() + pause));
                state.failures_in_a_row += 1;
            }
        });
    }

    /// The keys to try for a proof, in order: the derived one, if it is usable and not set aside, and
    /// then the public one. A derived key that is alone is the only choice.
    pub fn choices(&self, circuit: Circuit) -> Vec<KeyId> {
        let derived: &[bool] = self.with(circuit, |state| match &state.pair {
            pair if !pair.derived.is_usable() => &[false][..],
            pair if !pair.public.is_usable() => &[true],
            _ if state.derived_is_set_aside => &[false],
            _ => &[true, false],
        });
        derived.iter().map(|&derived| KeyId { circuit, derived }).collect()
    }

    /// Notes a verified proof. If the derived key failed first, with `derived_fault`, stops using that
    /// key until its file changes.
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

    /// Returns the circuit's verifying key, and from now on lets this process use no other for the circuit.
    pub(super) fn give_to_verifier(&self, circuit: Circuit) -> Option<VerifyingKey> {
        self.with(circuit, |state| {
            state.is_with_verifier = state.verifying_key.is_some();
            state.verifying_key.clone()
        })
    }

    pub fn audit(&self, circuit: Circuit) -> Audit {
        self.with(circuit, |state| state.audit.clone().unwrap_or(Audit::NothingFound))
    }

    /// Checks the whole of a network's `.params` file against the manifest, once for each file, if the
    /// key that was loaded reads it. Blocks while it hashes.
    pub(super) fn run_audit(&self, KeyId { circuit, derived }: KeyId) {
        let begin = |state: &mut KeyState| {
            let is_read = !derived || state.pair.is_version_1;
            let is_due = is_read && state.audit.is_none() && !self.folder.is_dev;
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
