//! Whether a kind can be proved: its keys, and its memory on the host and on the devices.

use anyhow::Result;
use bytesize::ByteSize;

use super::{
    machine::writable,
    needs::Needs,
    report::{Check, Verdict},
    self_test::Passed,
};
use crate::{
    filecoin::Circuit,
    groth16::KeyFile,
    keys::{
        KeyFolder, derive_command, derived_shortfall, fetch_command,
        judge::{FileState, FileType, Item},
    },
    provers::{room_alone, share},
};

/// What the service and a worker take of the host's memory, besides their jobs.
const PROGRAM_BYTES: u64 = 3 << 29;

pub struct Candidate<'a> {
    pub circuit: Circuit,
    pub needs: Needs,
    pub provers: &'a [Passed],
    /// The host's memory limit, which the page cache counts against too.
    pub memory: u64,
    /// The host memory that jobs share.
    pub job_bytes: u64,
}

/// A circuit's files.
struct Files<'a> {
    keys: &'a KeyFolder,
    items: &'a [Item],
    /// The file that a job would be proved with, and its header. A derived key of version 1 has its public
    /// key's, with about as many points.
    used: Option<(&'a Item, KeyFile)>,
}

impl<'a> Files<'a> {
    fn new(keys: &'a KeyFolder, circuit: Circuit, items: &'a [Item]) -> Self {
        // A remembered digest may show damage that no header does.
        let whole = |role: FileType| items.iter().find(|item| item.role == role && item.is_whole());
        let used = keys.usable_keys(circuit).find_map(|(id, header)| {
            let item = whole(if id.derived { FileType::Derived } else { FileType::Params })?;
            (!item.is_version_1 || whole(FileType::Params).is_some()).then_some((item, header))
        });
        Self { keys, items, used }
    }
}

struct Finding {
    /// Whether the finding keeps the kind from being proved.
    fatal: bool,
    detail: String,
    fix: String,
}

impl Candidate<'_> {
    fn key_finding(&self, item: &Item, files: &Files) -> Option<Finding> {
        let Files { keys, items, used } = files;
        let fetch = format!("run `{}`", fetch_command(self.circuit, &keys.dir));
        let can_write = writable(&keys.dir).is_ok();
        let derived = item.sibling(FileType::Derived, items);
        let delete = format!("delete {}", item.path.display());
        let damaged = format!("damaged ({})", item.damage.as_deref().unwrap_or_default());
        let (state, fix) = match (item.state, item.role) {
            (FileState::Sound | FileState::Present, _) => return None,
            // The service takes the verifying key from the start of a key's file.
            (_, FileType::Vk) => return None,
            (FileState::Missing, FileType::Params) if derived.is_some_and(|it| it.is_version_1) => {
                (
                    "missing, and its derived key of version 1 needs it".into(),
                    if keys.is_dev { "put its .params file back".into() } else { fetch },
                )
            }
            // The derived key is either enough, or has a finding of its own.
            (FileState::Missing, FileType::Params) if derived.is_some() => return None,
            // With `--dev-params`, the service generates a missing key itself.
            (FileState::Missing, _) if can_write && keys.is_dev => return None,
            (FileState::Development, _) if keys.is_dev => return None,
            (FileState::Missing, _) => ("missing".into(), fetch),
            (FileState::Development, _) => (
                "not the network's".into(),
                format!("{fetch} with another --params-dir, or give --dev-params"),
            ),
            (FileState::Damaged, FileType::Derived) if used.is_some() => {
                (damaged, format!("{delete}, and run `proofd params derive`"))
            }
            (FileState::Damaged, _) if keys.is_dev => (damaged, delete),
            (FileState::Damaged, FileType::Derived) => (damaged, keys.lone_remedy(self.circuit)),
            (FileState::Damaged, _) => (damaged, fetch),
        };
        let (fatal, only) = match item.role {
            FileType::Srs => (false, ", which only a non-interactive PoRep needs,"),
            _ if used.is_some() => (false, ", which its jobs can do without,"),
            _ => (true, ""),
        };
        Some(Finding { fatal, detail: format!("the {item}{only} is {state}"), fix })
    }

    fn room(&self, prover: &Passed) -> u64 {
        share(prover.memory.capacity, self.circuit.kind)
    }

    fn memory_findings(&self) -> Vec<Finding> {
        let mut findings = Vec::new();
        let short = |needed: u64, of: &str, has: u64| {
            format!("it needs about {} of {of}, which has {}", ByteSize(needed), ByteSize(has))
        };
        if self.needs.job_bytes > self.job_bytes {
            let detail = short(self.needs.job_bytes, "the host's memory for jobs", self.job_bytes);
            findings.push(Finding {
                fatal: true,
                detail,
                fix: "raise the host's memory limit".into(),
            });
        }
        let least = self.needs.of_prover.least_bytes();
        let largest = self.provers.iter().max_by_key(|prover| prover.memory.capacity);
        if let Some(prover) = largest.filter(|prover| self.room(prover) < least) {
            let detail = short(least, &format!("the memory of {}", prover.name), self.room(prover));
            let fix = format!("give {} more memory, or prove on another device", prover.name);
            findings.push(Finding { fatal: true, detail, fix });
        }
        findings
    }

    /// How many bytes of the key a prover reads from the file in each proof. `None` if there is no key,
    /// or the prover has no room for the circuit.
    fn streamed_bytes(&self, files: &Files, prover: &Passed) -> Option<u64> {
        let ((_, key), need) = (files.used.as_ref()?, self.needs.of_prover);
        let room = room_alone(prover.memory, self.circuit.kind, need.least_bytes());
        need.streamed_bytes(key.point_bytes(), room)
    }

    /// Warns if the page cache has no room for the `streamed` bytes of the key, beside the service.
    fn cache_finding(&self, streamed: u64) -> Option<Finding> {
        let provers = self.provers.len() as u64;
        let own = (provers + 2) * self.needs.job_bytes + provers * PROGRAM_BYTES;
        (streamed > 0 && own + streamed > self.memory).then(|| Finding {
            fatal: false,
            detail: format!(
                "the page cache has only about {} beside the service, so every proof waits for the disk",
                ByteSize(self.memory.saturating_sub(own))
            ),
            fix: format!("give the service {} of memory, or a larger card", ByteSize(own + streamed)),
        })
    }

    /// Says what a derived key would save, if there is none of the latest version.
    fn derived_finding(&self, Files { keys, items, used }: &Files) -> Option<Finding> {
        let derived = items.iter().find(|item| item.role == FileType::Derived);
        used.as_ref().filter(|_| derived.is_none_or(|derived| derived.is_version_1))?;
        Some(Finding {
            fatal: false,
            detail: derived_shortfall(self.circuit, derived.is_some())?,
            fix: format!("run `{}`", derive_command(self.circuit, &keys.dir, keys.is_dev)),
        })
    }

    /// Describes a provable circuit: its key, a job's host memory, and how each prover holds the key.
    fn outlook(&self, files: &Files) -> String {
        let params =
            files.items.iter().find(|item| item.role == FileType::Params).expect("it has a key");
        let derived =
            files.used.as_ref().map(|(item, _)| item).filter(|item| item.role == FileType::Derived);
        let version_2 = derived.filter(|derived| !derived.is_version_1);
        let mut words = vec![String::from(match (version_2.map(|it| it.state), params.state) {
            (Some(FileState::Development), _) => "a derived development key",
            (Some(_), _) => "a derived key, with the network's verifying key",
            (None, FileState::Sound) => "the network's key, verified",
            (None, FileState::Present) => {
                "the network's key, which `proofd params verify` has yet to read"
            }
            (None, FileState::Missing) => "a development key, to be generated",
            (None, _) => "a development key",
        })];
        words.push(format!("a job takes about {} of host memory", ByteSize(self.needs.job_bytes)));
        words.extend(self.provers.iter().map(|prover| {
            let (name, least) = (&prover.name, self.needs.of_prover.least_bytes());
            let room = room_alone(prover.memory, self.circuit.kind, least);
            match self.streamed_bytes(files, prover) {
                _ if self.room(prover) < least => format!("{name} is too small for it"),
                _ if room < least => format!("it waits until other programs free memory on {name}"),
                None => format!("{name} proves it"),
                Some(0) => format!("{name} holds the whole key"),
                Some(streamed) => format!(
                    "{name} streams {} of the key through the page cache",
                    ByteSize(streamed)
                ),
            }
        }));
        words.join("; ")
    }

    /// Returns whether the circuit can be proved, and the check that says why. `otherwise` is the
    /// verdict if it cannot.
    pub fn check(&self, keys: &KeyFolder, otherwise: Verdict) -> Result<(bool, Check)> {
        let items = keys.survey(&[self.circuit.kind], self.circuit.size)?;
        let files = &Files::new(keys, self.circuit, &items);
        let mut findings: Vec<_> =
            items.iter().filter_map(|item| self.key_finding(item, files)).collect();
        findings.extend(self.memory_findings());
        findings.extend(self.derived_finding(files));
        let streamed = self.provers.iter().filter_map(|prover| self.streamed_bytes(files, prover));
        findings.extend(streamed.max().and_then(|streamed| self.cache_finding(streamed)));
        if self.provers.is_empty() {
            let (detail, fix) = ("no device works".into(), "see the checks above".into());
            findings.push(Finding { fatal: true, detail, fix });
        }
        let provable = findings.iter().all(|finding| !finding.fatal);
        let (details, mut fixes): (Vec<_>, Vec<_>) =
            findings.into_iter().map(|finding| (finding.detail, finding.fix)).unzip();
        let details: Vec<_> =
            provable.then(|| self.outlook(files)).into_iter().chain(details).collect();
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
    use crate::{
        backend::Memory,
        filecoin::{Kind, SectorSize},
    };

    #[test]
    fn the_page_cache_counts_against_the_memory_limit() {
        const GIB: u64 = 1 << 30;
        let circuit = Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 };
        let needs = Needs { job_bytes: GIB / 2, ..Needs::of(circuit).unwrap() };
        let memory = Memory::private(23 * GIB);
        let provers = &[Passed { methods: None, name: "GPU 0".into(), memory, seconds: 1.0 }];
        let fix = |memory: u64, streamed: u64| {
            let candidate = Candidate { circuit, needs, provers, memory, job_bytes: GIB };
            candidate.cache_finding(streamed).map(|finding| finding.fix)
        };
        assert_eq!([fix(32 * GIB, 29 * GIB), fix(GIB, 0)], [None, None]);
        assert!(fix(32 * GIB, 30 * GIB).unwrap().starts_with("give the service 33.0 GiB"));
    }

    #[test]
    fn one_prover_that_holds_a_circuit_is_enough() {
        let (dir, circuit) = (
            tempfile::tempdir().unwrap(),
            Circuit { kind: Kind::WindowPost, size: SectorSize::KiB2 },
        );
        let needs = Needs::of(circuit).unwrap();
        let check = |capacities: [u64; 2], dev_params: bool| {
            let provers = &[0, 1].map(|index| Passed {
                methods: None,
                name: format!("GPU {index}"),
                memory: Memory::private(capacities[index]),
                seconds: 1.0,
            });
            let (memory, job_bytes) = (u64::MAX, needs.job_bytes);
            let candidate = Candidate { circuit, needs, provers, memory, job_bytes };
            let keys = KeyFolder::at(dir.path().into(), dev_params);
            let (provable, check) = candidate.check(&keys, Verdict::Failed).unwrap();
            assert_eq!(provable, check.status == Verdict::Ok);
            (provable, check.detail)
        };
        let (provable, detail) = check([80, 1 << 30], true);
        assert!(
            provable && detail.ends_with("GPU 0 is too small for it; GPU 1 proves it"),
            "{detail}"
        );
        let (provable, detail) = check([80, 8], true);
        assert!(
            !provable && detail.ends_with("of the memory of GPU 0, which has 70 B"),
            "{detail}"
        );
        assert_eq!(
            check([1 << 30; 2], false),
            (false, "the 2KiB WindowPoSt key is missing".into())
        );
    }
}
