//! A folder of keys under upstream's names: the network's, or development keys, never both.
//!
//! This file gives the keys' paths. `pair.rs` opens the keys for proving, `judge.rs` reports on them,
//! and `writing.rs` makes them.

use std::{
    ffi::OsStr,
    fmt, fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use storage_proofs_core::{
    parameter_cache::{self, parameter_cache_srs_key_path, parameter_id},
    settings::Settings,
};

use super::{Manifest, digests::Digests, recordings::Recordings};
use crate::filecoin::{Circuit, Kind};

const FOLDER_VARIABLE: &str = "FIL_PROOFS_PARAMETER_CACHE";

/// Names one of a circuit's two keys: the public key in upstream's file, or the derived key.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize, Serialize)]
pub struct KeyId {
    pub circuit: Circuit,
    pub derived: bool,
}

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}{}", self.circuit, if self.derived { " (derived)" } else { "" })
    }
}

pub struct KeyFolder {
    pub dir: PathBuf,
    /// Whether keys other than the manifest's are accepted, and missing ones may be made.
    pub is_dev: bool,
    pub manifest: Manifest,
    pub(super) recordings: Recordings,
    pub(super) digests: Digests,
}

/// The `params` command that does `verb` to a circuit's keys in `dir`.
fn params_command(verb: &str, Circuit { kind, size }: Circuit, dir: &Path) -> String {
    let kind = kind.to_possible_value().expect("none is hidden");
    let command = format!("proofd params {verb} --kind {} --sector-size {size}", kind.get_name());
    let dir = dir.to_string_lossy();
    match dir.trim_end_matches('/') == Settings::default().parameter_cache.trim_end_matches('/') {
        true => command,
        false => format!("{command} --params-dir {}", shlex::try_quote(&dir).unwrap_or_default()),
    }
}

/// The command that downloads a circuit's keys to `dir`.
pub fn fetch_command(circuit: Circuit, dir: &Path) -> String {
    params_command("fetch", circuit, dir)
}

/// The command that derives a circuit's key in `dir`.
pub fn derive_command(circuit: Circuit, dir: &Path, is_dev: bool) -> String {
    params_command("derive", circuit, dir) + if is_dev { " --dev-params" } else { "" }
}

/// The share of a proof's time that a derived key saves, as `docs/performance.md` has measured it. A
/// WinningPoSt's is not worth deriving.
pub fn derived_saving(kind: Kind) -> Option<&'static str> {
    match kind {
        Kind::Porep => Some("a third"),
        Kind::Snap => Some("half"),
        Kind::WindowPost => Some("a tenth"),
        Kind::WinningPost => None,
    }
}

/// Says what a circuit loses by having no derived key, or one of version 1.
pub fn derived_shortfall(circuit: Circuit, has_version_1: bool) -> Option<String> {
    let saving = derived_saving(circuit.kind)?;
    Some(match has_version_1 {
        true => format!(
            "the {circuit}'s derived key is of version 1, and a new one is faster and needs no .params file"
        ),
        false => format!(
            "the {circuit} has no derived key, which would save about {saving} of each proof's time"
        ),
    })
}

/// The folder that upstream's settings name. Unlike upstream's own function, it leaves those
/// settings unread, so that [`upstream_variables`] can still change them.
pub fn upstream_folder() -> PathBuf {
    let file = fs::read_to_string("rust-fil-proofs.config.toml").unwrap_or_default();
    let settings: Settings = toml::from_str(&file).unwrap_or_default();
    std::env::var_os(FOLDER_VARIABLE).unwrap_or(settings.parameter_cache.into()).into()
}

/// The environment variables that make upstream's verifier read its keys from `dir` and, with `unchecked`,
/// not check them against its manifest. Upstream has no other setting for either, and reads each once.
pub fn upstream_variables(
    dir: Option<&Path>,
    unchecked: bool,
) -> impl Iterator<Item = (&'static str, &OsStr)> {
    let dir = dir.map(|dir| (FOLDER_VARIABLE, dir.as_os_str()));
    let unchecked = unchecked.then(|| ("FIL_PROOFS_VERIFY_PRODUCTION_PARAMS", OsStr::new("false")));
    dir.into_iter().chain(unchecked)
}

impl KeyFolder {
    /// The folder that upstream's verifier reads, which [`upstream_variables`] choose.
    pub fn new(is_dev: bool) -> Self {
        Self::at(parameter_cache::parameter_cache_dir(), is_dev)
    }

    /// The key folder at `dir`, whose keys are checked against the network's manifest.
    pub fn at(dir: PathBuf, is_dev: bool) -> Self {
        let manifest = Manifest::read(&[]).expect("upstream's manifest is sound");
        Self {
            dir,
            is_dev,
            manifest,
            recordings: Recordings::new(None),
            digests: Digests::new(None),
        }
    }

    pub fn with_manifest(self, manifest: Manifest) -> Self {
        Self { manifest, ..self }
    }

    /// Keeps the keys' digests in `dir`, if one is given, and not beside the keys.
    pub fn with_digests_in(self, dir: Option<PathBuf>) -> Self {
        Self { digests: Digests::new(dir), ..self }
    }

    /// Keeps recorded matrices and the keys' digests under a service's data folder.
    pub fn caching_in(self, dir: &Path) -> Self {
        let recordings = Recordings::new(Some(dir.join("matrices")));
        Self { recordings, ..self }.with_digests_in(Some(dir.join("digests")))
    }

    pub fn params_path(&self, circuit: Circuit) -> Result<PathBuf> {
        Ok(self.dir.join(parameter_id(&circuit.identifier()?)))
    }

    pub fn derived_path(&self, circuit: Circuit) -> Result<PathBuf> {
        Ok(self.params_path(circuit)?.with_extension("derived"))
    }

    pub(super) fn srs_path(&self) -> PathBuf {
        self.dir.join(parameter_cache_srs_key_path("", 0).file_name().unwrap_or_default())
    }
}
