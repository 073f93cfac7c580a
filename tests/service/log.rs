//! The log of a process that a test has started.

use std::{fs, process::Command};

use tempfile::NamedTempFile;

use crate::support::until;

pub struct Log(NamedTempFile);

impl Log {
    pub fn of(command: &mut Command) -> Self {
        let file = NamedTempFile::new().unwrap();
        command.env("PROOFD_LOG", "info").stderr(file.reopen().unwrap());
        Self(file)
    }

    pub fn text(&self) -> String {
        fs::read_to_string(&self.0).unwrap()
    }

    #[track_caller]
    pub fn await_words(&self, words: &str) {
        until(|| self.text().contains(words));
    }
}
