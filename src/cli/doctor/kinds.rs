//! Whether a kind can be proved: its keys, and its memory on the host and on the devices.

use anyhow::Result;
use bytesize::ByteSize;

use super::{
    machine::writable,
    needs::Needs,
    report::{Check, Verdict},
    self_test::Working,
};
use crate::{
    filecoin::{
        Circuit,
        inventory::{Inventory, Item, Role, State, fetch_command},
    },
    groth16::KeyFile,
};

/// A device that has passed, as one circuit finds it.
pub struct Prover<'a> {
    pub name: &'a str,
    pub capacity_bytes: u64,
    pub working: &'a Working,
}

pub struct Candidate<'a> {
    pub circuit: Circuit,
    pub needs: Needs,
    pub provers: Vec<Prover<'a>>,
    /// What the host has for jobs.
    pub job_bytes: u64,
    pub dev_params: bool,
}

struct Trouble {
    /// Whether it stops the kind's proofs.
    fatal: bool,
    detail: String,
    fix: String,
}

impl Candidate<'_> {
    fn key_trouble(&self, item: &Item, inventory: &Inventory) -> Option<Trouble> {
        let fetch = format!("run `{}`", fetch_command(&[self.circuit.kind], self.circuit.size));
        let can_write = writable(&inventory.dir).is_ok();
        let (state, fix) = match (item.state, item.role) {
            (State::Sound | State::Present, _) => return None,
            // The service makes these itself.
            (State::Missing, role) if can_write && (self.dev_params || role == Role::Vk) => {
                return None;
            }
            (State::Development, role) if self.dev_params || role == Role::Vk => return None,
            (State::Missing, _) => ("missing".into(), fetch),
            (State::Development, _) => (
                "not the network's".into(),
                format!("{fetch} with another --params-dir, or give --dev-params"),
            ),
            (State::Damaged, _) => (
                format!("damaged ({})", item.damage.as_deref().unwrap_or_default()),
                if self.dev_params { format!("delete {}", item.path.display()) } else { fetch },
            ),
        };
        let fatal = item.role != Role::Srs;
        let only = if fatal { "" } else { ", which only a non-interactive PoRep needs," };
        Some(Trouble { fatal, detail: format!("the {item}{only} is {state}"), fix })
    }

    fn memory_troubles(&self) -> Vec<Trouble> {
        let mut troubles = Vec::new();
        let short = |needed: u64, of: &str, has: u64| {
            format!("it needs about {} of {of}, which has {}", ByteSize(needed), ByteSize(has))
        };
        if self.needs.job_bytes > self.job_bytes {
            let detail = short(self.needs.job_bytes, "the host's memory for jobs", self.job_bytes);
            troubles.push(Trouble {
                fatal: true,
                detail,
                fix: "raise the host's memory limit".into(),
            });
        }
        // Any prover may be handed any task.
        for Prover { name, capacity_bytes, working } in &self.provers {
            if working.streamed_bytes > *capacity_bytes {
                let detail = short(
                    working.streamed_bytes,
                    &format!("the memory of {name}"),
                    *capacity_bytes,
                );
                let fix = format!("give {name} more memory, or prove on another device");
                troubles.push(Trouble { fatal: true, detail, fix });
            }
        }
        troubles
    }

    /// What its key is, and where it does not fit.
    fn outlook(&self, items: &[Item]) -> String {
        let params = items.iter().find(|item| item.role == Role::Params).expect("it has a key");
        let mut words = vec![String::from(match params.state {
            State::Sound => "the network's key, verified",
            State::Present => "the network's key, which `proofd params verify` has yet to read",
            State::Missing => "a development key, to be generated",
            _ => "a development key",
        })];
        words.extend(
            items.iter().filter(|item| item.role == Role::Derived).map(|_| "a derived key".into()),
        );
        words.push(format!("a job takes about {} of host memory", ByteSize(self.needs.job_bytes)));
        if let Ok(points) = KeyFile::open(&params.path).map(|key| key.point_bytes()) {
            let tight =
                |prover: &&Prover| prover.working.resident_bytes + points > prover.capacity_bytes;
            let streamed =
                |prover: &Prover| format!("part of the key is streamed to {}", prover.name);
            words.extend(self.provers.iter().filter(tight).map(streamed));
        }
        words.join("; ")
    }

    /// Whether it can be proved, and why. `otherwise` is the verdict if it cannot.
    pub fn check(&self, inventory: &Inventory, otherwise: Verdict) -> Result<(bool, Check)> {
        let items = inventory.survey(&[self.circuit.kind], self.circuit.size)?;
        let mut troubles: Vec<_> =
            items.iter().filter_map(|item| self.key_trouble(item, inventory)).collect();
        troubles.extend(self.memory_troubles());
        if self.provers.is_empty() {
            let (detail, fix) = ("no device works".into(), "see the checks above".into());
            troubles.push(Trouble { fatal: true, detail, fix });
        }
        let provable = troubles.iter().all(|trouble| !trouble.fatal);
        let (details, mut fixes): (Vec<_>, Vec<_>) =
            troubles.into_iter().map(|trouble| (trouble.detail, trouble.fix)).unzip();
        let details: Vec<_> =
            provable.then(|| self.outlook(&items)).into_iter().chain(details).collect();
        fixes.dedup();
        let check = Check::ok(self.circuit.to_string(), details.join("; "));
        let verdict = if provable { Verdict::Warning } else { otherwise };
        Ok((
            provable,
            if fixes.is_empty() { check } else { check.needing(verdict, fixes.join("; ")) },
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::filecoin::{Kind, Manifest, SectorSize};

    #[test]
    fn every_prover_must_hold_a_circuits_working_memory() {
        let (dir, circuit) = (
            tempfile::tempdir().unwrap(),
            Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 },
        );
        let inventory =
            Inventory { dir: dir.path().into(), manifest: Manifest::read(&[]).unwrap() };
        let (needs, working) =
            (Needs::of(circuit).unwrap(), &Working { resident_bytes: 90, streamed_bytes: 100 });
        let check = |capacity_bytes: u64, dev_params: bool| {
            let provers = vec![
                Prover { name: "GPU 0", capacity_bytes: 999, working },
                Prover { name: "GPU 1", capacity_bytes, working },
            ];
            let candidate =
                Candidate { circuit, needs, provers, job_bytes: needs.job_bytes, dev_params };
            let (provable, check) = candidate.check(&inventory, Verdict::Failed).unwrap();
            assert_eq!(provable, check.status == Verdict::Ok);
            (!provable).then_some(check.detail)
        };
        assert_eq!(check(100, true), None);
        assert_eq!(
            check(99, true).unwrap(),
            "it needs about 100 B of the memory of GPU 1, which has 99 B"
        );
        assert_eq!(check(100, false).unwrap(), "the 2KiB WindowPoSt key is missing");
    }
}
