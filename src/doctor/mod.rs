//! The checks of `proofd doctor`: what this machine can prove, and what to fix.

mod kinds;
mod machine;
mod needs;
mod proofs;
mod report;
mod self_test;

use std::path::Path;

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::ValueEnum;
use rayon::prelude::*;

use self::kinds::Candidate;
pub use self::{
    needs::Needs,
    report::{Check, Report, Verdict},
    self_test::test_here,
};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    hardware::Hardware,
    keys::KeyFolder,
    progress,
    worker::Device,
};

/// What to check, and the settings that the service would have.
pub struct Examination<'a> {
    /// The kinds that the machine must be able to prove. With none, any one will do.
    pub kinds: &'a [Kind],
    pub size: SectorSize,
    pub data_dir: &'a Path,
    pub hardware: &'a Hardware,
    pub dev_params: bool,
    /// Whether a sample of each kind is proved with the folder's keys.
    pub proves: bool,
}

/// Runs each device's self-test, which takes seconds and needs no key, and fails unless all pass.
/// Returns whether the devices are GPUs.
pub fn check_devices(hardware: &Hardware, dev_params: bool, data_dir: &Path) -> Result<bool> {
    let _spinner = progress::spinner("testing each device");
    let (driver, shares) = machine::driver(hardware, dev_params);
    let devices = shares.map(|shares| shares.devices).unwrap_or_default();
    let mut checks = vec![driver];
    checks.extend(machine::devices(&devices, data_dir).0);
    match checks.into_iter().find(|check| check.status == Verdict::Failed) {
        Some(Check { name, detail, fix, .. }) => {
            bail!("{name}: {detail}; {}", fix.unwrap_or_default())
        }
        None => Ok(!matches!(devices[0], Device::Cpu { .. })),
    }
}

impl Examination<'_> {
    pub fn run(&self) -> Result<Report> {
        let keys = KeyFolder::new(self.dev_params);
        let asked = |kind: &&Kind| self.kinds.is_empty() || self.kinds.contains(kind);
        let circuit = |&kind: &Kind| Circuit { kind, size: self.size };
        let circuits: Vec<_> = Kind::value_variants().iter().filter(asked).map(circuit).collect();

        let spinner = progress::spinner("measuring sample jobs");
        let needs: Vec<_> = circuits.par_iter().copied().map(Needs::of).collect::<Result<_>>()?;
        spinner.set_message("testing each device");
        let (driver, shares) = machine::driver(self.hardware, self.dev_params);
        let devices = shares.as_ref().map_or(&[][..], |shares| &shares.devices);
        let (tests, passed) = machine::devices(devices, self.data_dir);

        let (memory, source) = self.hardware.memory()?;
        let job_bytes = shares.map(|shares| shares.job_bytes);
        let share = job_bytes.map(|bytes| format!("; jobs share {}", ByteSize(bytes)));
        let largest = needs.iter().map(|needs| needs.body_bytes).max().expect("there is a kind");
        let mut checks = vec![driver];
        checks.extend(tests);
        checks.extend([
            Check::ok(
                "memory",
                format!("{}, {source}{}", ByteSize(memory), share.unwrap_or_default()),
            ),
            machine::data_folder(self.data_dir, largest),
            machine::key_folder(&keys.dir),
        ]);

        let mut can_prove = Vec::new();
        let otherwise = if self.kinds.is_empty() { Verdict::Warning } else { Verdict::Failed };
        for (circuit, needs) in circuits.into_iter().zip(needs) {
            let (provers, job_bytes) = (&passed[..], job_bytes.unwrap_or(memory));
            let candidate = Candidate { circuit, needs, provers, memory, job_bytes };
            let (provable, check) = candidate.check(&keys, otherwise).unwrap_or_else(|error| {
                let check = Check::ok(circuit.to_string(), format!("{error:#}"));
                (
                    false,
                    check.needing(
                        otherwise,
                        "let this user read the keys, or choose another --params-dir",
                    ),
                )
            });
            can_prove.extend(provable.then_some(circuit.kind));
            checks.push(check);
        }
        if self.proves {
            drop(spinner);
            let trial = proofs::SampleProofs { hardware: self.hardware, keys: &keys };
            can_prove.retain(|&kind| {
                let check = trial.check(Circuit { kind, size: self.size });
                let has_passed = check.status != Verdict::Failed;
                checks.push(check);
                has_passed
            });
        }
        Ok(Report { sector_size: self.size.to_string(), can_prove, checks })
    }
}
