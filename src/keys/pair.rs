//! A circuit's public key and its derived key: opening each, and deciding which of them may prove.

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result, ensure};

use super::{KeyFolder, KeyId, derive_command, derived_shortfall, digests::digest, fetch_command};
use crate::{
    filecoin::Circuit,
    groth16::{DerivedFile, KeyFile, Plan},
};

pub(super) const FOR_TESTING: &str = "or use --dev-params to make forgeable keys for testing";
pub(super) const NOT_THEIRS: &str =
    "get the network's into another folder with `proofd params fetch`, or use --dev-params";

#[derive(Clone)]
pub(super) struct VerifyingKey {
    pub bytes: Arc<[u8]>,
    pub digest: String,
    is_networks: bool,
}

/// Whether a key can be loaded, as far as its header tells.
#[derive(Clone, Default)]
pub(super) enum Verdict {
    #[default]
    Missing,
    Usable,
    Unusable(String),
}

impl Verdict {
    pub fn is_usable(&self) -> bool {
        matches!(self, Self::Usable)
    }

    pub fn why_unusable(&self) -> Option<&str> {
        match self {
            Self::Unusable(why) => Some(why),
            Self::Missing | Self::Usable => None,
        }
    }
}

/// The verifying keys that a circuit's two files have. `None` is a file that is missing.
pub(super) struct Headers {
    circuit: Circuit,
    public: Result<Option<VerifyingKey>>,
    derived: Result<Option<VerifyingKey>>,
    is_version_1: bool,
}

/// Which of a circuit's two keys may prove. If both may, they have the same verifying key.
#[derive(Clone, Default)]
pub(super) struct Pair {
    pub public: Verdict,
    pub derived: Verdict,
    /// Whether the derived key is of version 1, and so reads the `.params` file too.
    pub is_version_1: bool,
}

impl Headers {
    /// Decides which of the two keys may prove. Also returns the verifying key of those that may.
    ///
    /// Of two keys from different setups, only one is usable: the one whose verifying key upstream's
    /// verifier has `held` already, or else the network's, or else the public one.
    pub fn judge(self, held: Option<&VerifyingKey>) -> (Pair, Option<VerifyingKey>) {
        let Self { circuit, public, derived, is_version_1 } = self;
        let found = || [&public, &derived].into_iter().flatten().flatten();
        let chosen = match held {
            Some(held) => found().find(|key| key.digest == held.digest),
            None => found().find(|key| key.is_networks).or(found().next()),
        };
        let verdict = |derived: bool, header: &Result<Option<VerifyingKey>>| {
            let id = KeyId { circuit, derived };
            match (header, chosen) {
                (Ok(None), _) => Verdict::Missing,
                (Ok(Some(key)), Some(chosen)) if key.digest == chosen.digest => Verdict::Usable,
                (Ok(Some(_)), Some(_)) => Verdict::Unusable(format!(
                    "the {circuit} key's .params and .derived files are from different setups: delete the one that is not wanted"
                )),
                (Ok(Some(_)), None) => Verdict::Unusable(format!(
                    "the {id} key is now from another setup, and upstream's verifier keeps the first until a restart"
                )),
                (Err(error), _) => Verdict::Unusable(format!("{error:#}")),
            }
        };
        let (public, derived) = (verdict(false, &public), verdict(true, &derived));
        (Pair { public, derived, is_version_1 }, chosen.cloned())
    }
}

impl Pair {
    pub fn is_usable(&self) -> bool {
        self.public.is_usable() || self.derived.is_usable()
    }

    pub fn is_missing(&self) -> bool {
        matches!((&self.public, &self.derived), (Verdict::Missing, Verdict::Missing))
    }

    /// `None` unless the derived key is usable.
    pub fn derived_version(&self) -> Option<u32> {
        self.derived.is_usable().then_some(if self.is_version_1 { 1 } else { 2 })
    }

    /// Says what deriving would save, and how to do it, if the public key is usable and there is no
    /// derived key of the latest version.
    pub fn advice(&self, folder: &KeyFolder, circuit: Circuit) -> Option<String> {
        let is_due = self.is_version_1 || matches!(self.derived, Verdict::Missing);
        let shortfall = derived_shortfall(circuit, self.is_version_1);
        let shortfall = shortfall.filter(|_| is_due && self.public.is_usable())?;
        Some(format!("{shortfall}: run `{}`", derive_command(circuit, &folder.dir, folder.is_dev)))
    }

    /// Why one of the two files is present but unusable, even if the other is usable.
    pub fn flaw(&self) -> Option<&str> {
        self.public.why_unusable().or(self.derived.why_unusable())
    }

    /// Says why neither key is usable, and what to do about it. `had_derived` is whether the folder has
    /// had a usable derived key, which may have been the circuit's only key.
    pub fn fault(&self, folder: &KeyFolder, circuit: Circuit, had_derived: bool) -> Option<String> {
        use Verdict::{Missing, Unusable, Usable};
        Some(match (&self.public, &self.derived) {
            (Usable, _) | (_, Usable) => return None,
            (Missing, Missing) if had_derived => format!(
                "the derived key {} is missing; {}",
                folder.derived_path(circuit).unwrap_or_default().display(),
                folder.lone_remedy(circuit)
            ),
            (Missing, Missing) => folder.missing(circuit),
            (Unusable(why), Missing) => why.clone(),
            (Missing, Unusable(why)) => format!("{why}; {}", folder.lone_remedy(circuit)),
            (Unusable(public), Unusable(derived)) => format!("{public}; {derived}"),
        })
    }
}

/// Whether there is a derived key at `path` that says it is of version 1.
pub(super) fn is_version_1(path: &Path) -> bool {
    matches!(DerivedFile::open(path), Ok(None))
}

impl KeyFolder {
    /// Returns a key file's verifying key. It decides which proofs are accepted, so its digest is what tells
    /// the manifest's keys from others. A damaged point elsewhere in the file can only get a proof rejected.
    pub(super) fn verifying_key(&self, file: &KeyFile) -> VerifyingKey {
        let digest = digest(&file.verifying_key[..]).expect("a slice can be read");
        let is_networks = self.manifest.lists(&file.h.path.with_extension("vk"), &digest);
        VerifyingKey { bytes: file.verifying_key[..].into(), digest, is_networks }
    }

    pub(super) fn is_networks(&self, file: &KeyFile) -> bool {
        self.verifying_key(file).is_networks
    }

    /// Opens a circuit's public key, which must be whole and accepted by this folder. `None` if it is
    /// missing.
    pub fn open(&self, circuit: Circuit) -> Result<Option<KeyFile>> {
        let path = self.params_path(circuit)?;
        let unusable = || format!("the {circuit} key {} is unusable", path.display());
        if !path.try_exists().with_context(unusable)? {
            return Ok(None);
        }
        let file = KeyFile::open(&path).with_context(unusable)?;
        ensure!(
            self.is_dev || self.is_networks(&file),
            "{} is not the network's {circuit} key: {NOT_THEIRS}",
            path.display()
        );
        Ok(Some(file))
    }

    /// As [`Self::open`], for the circuit's derived key. A file of version 1 has no verifying key, so
    /// for such a file this returns the public key.
    pub(super) fn open_derived(&self, circuit: Circuit) -> Result<Option<KeyFile>> {
        let path = self.derived_path(circuit)?;
        let open = || {
            if !path.try_exists()? {
                return Ok(None);
            }
            let Some(DerivedFile { key, .. }) = DerivedFile::open(&path)? else {
                let public = self.open(circuit).ok().flatten();
                return public
                    .context("it is of version 1, which needs its .params file")
                    .map(Some);
            };
            ensure!(
                self.is_dev || self.is_networks(&key),
                "it is not the network's, so it is damaged or needs --dev-params"
            );
            Ok(Some(key))
        };
        open().with_context(|| format!("the derived key {} is unusable", path.display()))
    }

    /// As [`Self::open`] or [`Self::open_derived`], but a missing file is an error.
    pub(super) fn require(&self, KeyId { circuit, derived }: KeyId) -> Result<KeyFile> {
        if !derived {
            return self.open(circuit)?.with_context(|| self.missing(circuit));
        }
        let path = self.derived_path(circuit)?;
        let file = self.open_derived(circuit)?;
        file.with_context(|| format!("the derived key {} is missing", path.display()))
    }

    /// A key and its circuit's matrices, ready to load. A derived key of version 2 reads no other file.
    ///
    /// The key's dimensions must be the circuit's, and a derived key's tables must match their digest.
    /// Its points are checked to be on the curve as they load.
    pub fn plan(&self, id: KeyId) -> Result<Plan> {
        let (file, matrices) = (self.require(id)?, self.recordings.get(id.circuit)?);
        match id.derived {
            true => Plan::derived(&self.derived_path(id.circuit)?, Some(file), matrices),
            false => Plan::new(file, matrices),
        }
    }

    /// The public key that the derived key at `path` must come from. There is none if the `.params`
    /// file is missing or damaged, or if only the derived key is the network's.
    pub(super) fn source_of(&self, path: &Path) -> Option<KeyFile> {
        let public = KeyFile::open(&path.with_extension("params")).ok()?;
        let derived = DerivedFile::open(path).ok().flatten();
        let derived_is_networks = derived.is_some_and(|derived| self.is_networks(&derived.key));
        (!derived_is_networks || self.is_networks(&public)).then_some(public)
    }

    pub(super) fn read_headers(&self, circuit: Circuit) -> Headers {
        let [public, derived] = [self.open(circuit), self.open_derived(circuit)]
            .map(|file| Ok(file?.map(|file| self.verifying_key(&file))));
        let is_version_1 = self.derived_path(circuit).is_ok_and(|path| is_version_1(&path));
        Headers { circuit, public, derived, is_version_1 }
    }

    /// The keys that a new service would prove with, as far as their headers tell, from the one that it prefers.
    pub fn usable_keys(&self, circuit: Circuit) -> impl Iterator<Item = (KeyId, KeyFile)> {
        let (Pair { public, derived, .. }, _) = self.read_headers(circuit).judge(None);
        let ids = [(true, derived), (false, public)].into_iter().filter(|(_, it)| it.is_usable());
        ids.filter_map(move |(derived, _)| {
            let id = KeyId { circuit, derived };
            Some((id, self.require(id).ok()?))
        })
    }

    /// The error message for a circuit that has neither a public nor a derived key.
    pub fn missing(&self, circuit: Circuit) -> String {
        let path = self.params_path(circuit).unwrap_or_default();
        let missing = format!("the {circuit} key {} is missing", path.display());
        match self.is_dev {
            true => missing,
            false => format!(
                "{missing}: get it with `{}`, {FOR_TESTING}",
                fetch_command(circuit, &self.dir)
            ),
        }
    }

    /// What to do about a derived key that is unusable, when no public key can stand in.
    pub fn lone_remedy(&self, circuit: Circuit) -> String {
        let public = match self.is_dev {
            true => "its .params file in that folder".into(),
            false => format!("get the public key with `{}`", fetch_command(circuit, &self.dir)),
        };
        format!("put a sound derived key of version 2 there, or {public}")
    }
}
