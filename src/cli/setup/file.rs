//! Changes a settings file, and keeps its comments, its other settings, its owner and its mode.

use std::{
    fs::{self, Permissions},
    io::{ErrorKind, Write},
    os::unix::fs::{MetadataExt, PermissionsExt, fchown},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow};
use tempfile::NamedTempFile;
use toml_edit::{DocumentMut, Item, Value};

use crate::keys::space::link_target;

/// The text that a new settings file starts with. The package installs it too.
const TEMPLATE: &str = include_str!("proofd.toml");

pub struct Draft {
    path: PathBuf,
    /// The file's text as it was read, or `None` if the file is missing.
    saved: Option<String>,
    document: DocumentMut,
}

/// A draft that has been written to a temporary file beside the real one.
pub struct Staged<'a> {
    draft: &'a Draft,
    file: NamedTempFile,
}

impl Draft {
    pub fn of(path: &Path) -> Result<Self> {
        let saved = match fs::read_to_string(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            read => Some(read.with_context(|| format!("cannot read {}", path.display()))?),
        };
        // The parser's own error would quote a line, which may hold a secret.
        let document = saved.as_deref().unwrap_or(TEMPLATE).parse();
        let mut document: DocumentMut =
            document.map_err(|_| anyhow!("{} is not TOML", path.display()))?;
        // In a file that has only comments, toml_edit would put new settings above them.
        if document.is_empty() {
            let comments = format!("{}\n", document.trailing().as_str().unwrap_or_default());
            document.set_trailing("");
            document.decor_mut().set_prefix(comments);
        }
        Ok(Self { path: link_target(path), saved, document })
    }

    /// A setting's key as the file spells it, since a hyphen may stand for an underscore.
    fn key(&self, setting: &str) -> String {
        let hyphenated = setting.replace('_', "-");
        if self.document.contains_key(&hyphenated) { hyphenated } else { setting.into() }
    }

    pub fn has(&self, setting: &str) -> bool {
        self.document.contains_key(&self.key(setting))
    }

    /// A setting's value, or the first of its list.
    pub fn text(&self, setting: &str) -> Option<&str> {
        let item = self.document.get(&self.key(setting))?;
        item.as_str().or_else(|| item.as_array()?.get(0)?.as_str())
    }

    pub fn set(&mut self, setting: &str, mut value: Value) {
        let key = self.key(setting);
        if let Some(old) = self.document.get_mut(&key).and_then(Item::as_value_mut) {
            *value.decor_mut() = old.decor().clone();
            *old = value;
        } else {
            self.document.insert(&key, value.into());
        }
    }

    pub fn set_path(&mut self, setting: &str, path: &Path) -> Result<()> {
        let text = path.to_str().with_context(|| format!("{} is not UTF-8", path.display()))?;
        self.set(setting, text.into());
        Ok(())
    }

    /// Writes the draft to a temporary file, with the real file's owner and mode. A new settings file
    /// is closed to other users, since it may come to hold tokens, but `group` can read it.
    pub fn stage(&self, group: Option<u32>) -> Result<Staged<'_>> {
        let write = || {
            let dir = self.path.parent().context("it names no file")?;
            let mut file = tempfile::Builder::new().prefix(".proofd-setup-").tempfile_in(dir)?;
            let (user, group, mode) = match fs::metadata(&self.path) {
                Ok(old) => (Some(old.uid()), Some(old.gid()), old.mode()),
                Err(_) => (None, group, if group.is_some() { 0o640 } else { 0o600 }),
            };
            fchown(&file, user, group)?;
            file.as_file().set_permissions(Permissions::from_mode(mode))?;
            file.write_all(self.document.to_string().as_bytes())?;
            file.as_file().sync_all()?;
            anyhow::Ok(file)
        };
        let file = write().with_context(|| format!("cannot write {}", self.path.display()))?;
        Ok(Staged { draft: self, file })
    }
}

impl Staged<'_> {
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Replaces the real file with the staged one, unless that would change nothing.
    pub fn commit(self) -> Result<()> {
        let Draft { path, saved, document } = self.draft;
        if saved.as_ref() != Some(&document.to_string()) {
            self.file.persist(path).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
