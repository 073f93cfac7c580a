//! For tests: a worker that misbehaves as a faulty GPU might.

use std::{ffi::OsString, fs, path::Path, process, thread, time::Duration};

use anyhow::{Result, ensure};
use blstrs::G1Projective;
use group::Group;
use serde::{Deserialize, Serialize};

use super::Answer;
use crate::keys::KeyId;

/// The file `prover-N` in a folder says how that prover misbehaves, for as long as it is there.
///
/// | Its text | The worker |
/// |---|---|
/// | `wrong` | Gives a wrong point in every answer |
/// | `crash` | Ends at every task |
/// | `crash KEY`, such as `crash 2KiB WindowPoSt` | Ends at every task of that key |
/// | `hang` | Answers no task |
/// | `gone` | Ends at every task, and cannot start |
#[derive(Clone, Deserialize, Serialize)]
pub struct Injected {
    file: Option<OsString>,
    is_always_wrong: bool,
}

impl Injected {
    pub fn new(dir: Option<&Path>, prover: usize, is_always_wrong: bool) -> Self {
        Self { file: dir.map(|dir| dir.join(format!("prover-{prover}")).into()), is_always_wrong }
    }

    fn is(&self, text: &str) -> bool {
        let found = self.file.as_ref().and_then(|path| fs::read_to_string(path).ok());
        found.is_some_and(|found| found.trim() == text)
    }

    pub fn start(&self) -> Result<()> {
        ensure!(!self.is("gone"), "the device is gone");
        Ok(())
    }

    pub fn spoil(&self, key: KeyId, mut answer: Answer) -> Answer {
        while self.is("hang") {
            thread::sleep(Duration::from_millis(20));
        }
        if self.is("crash") || self.is("gone") || self.is(&format!("crash {key}")) {
            process::exit(1);
        }
        let is_wrong = self.is_always_wrong || self.is("wrong");
        match &mut answer {
            Answer::Sums(_, sums) if is_wrong => sums[0].l += G1Projective::generator(),
            Answer::Quotient(h) if is_wrong => *h += G1Projective::generator(),
            _ => {}
        }
        answer
    }
}
