//! `proofd doctor`

mod kinds;
mod machine;
mod needs;
mod proofs;
mod report;
mod self_test;

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;
use clap::{ValueEnum, builder::BoolishValueParser};
use rayon::prelude::*;

use self::{
    kinds::Candidate,
    report::{Check, Report, Verdict},
};
pub use self::{needs::Needs, self_test::SelfTest};
use super::{hardware::Hardware, output, params::ParamsDir};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    keys::KeyFolder,
    progress,
    worker::Device,
};

#[derive(clap::Args)]
pub struct Args {
    /// The kinds that this machine must be able to prove [default: any one]
    #[arg(long, value_enum, value_delimiter = ',')]
    kind: Vec<Kind>,

    #[arg(long, value_enum, ignore_case = true, default_value = "32GiB")]
    sector_size: SectorSize,

    /// The service's folder for jobs
    #[arg(long, env = "PROOFD_DATA_DIR", default_value = "proofd-data", value_name = "DIR")]
    data_dir: PathBuf,

    #[command(flatten)]
    pub params_dir: ParamsDir,

    /// Accept keys that are not the network's, and count on missing ones being generated
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    dev_params: bool,

    /// Also prove a sample of each kind, at the sector size, with the keys that the service would use
    #[arg(long)]
    prove: bool,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hardware: Hardware,
}

/// Fails unless every device proves, which takes seconds and no key. It returns whether they are GPUs.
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

impl Args {
    fn examine(&self) -> Result<Report> {
        let keys = KeyFolder::new(false);
        let asked = |kind: &&Kind| self.kind.is_empty() || self.kind.contains(kind);
        let circuit = |&kind: &Kind| Circuit { kind, size: self.sector_size };
        let circuits: Vec<_> = Kind::value_variants().iter().filter(asked).map(circuit).collect();

        let spinner = progress::spinner("measuring sample jobs");
        let needs: Vec<_> = circuits.par_iter().copied().map(Needs::of).collect::<Result<_>>()?;
        spinner.set_message("testing each device");
        let (driver, shares) = machine::driver(&self.hardware, self.dev_params);
        let devices = shares.as_ref().map_or(&[][..], |shares| &shares.devices);
        let (tests, passed) = machine::devices(devices, &self.data_dir);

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
            machine::data_folder(&self.data_dir, largest),
            machine::key_folder(&keys.dir),
        ]);

        let mut can_prove = Vec::new();
        let otherwise = if self.kind.is_empty() { Verdict::Warning } else { Verdict::Failed };
        for (circuit, needs) in circuits.into_iter().zip(needs) {
            let (provers, job_bytes) = (&passed[..], job_bytes.unwrap_or(memory));
            let dev_params = self.dev_params;
            let candidate = Candidate { circuit, needs, provers, memory, job_bytes, dev_params };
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
        if self.prove {
            drop(spinner);
            let trial = proofs::Trial {
                hardware: &self.hardware,
                keys: &keys,
                dev_params: self.dev_params,
            };
            can_prove.retain(|&kind| {
                let check = trial.check(Circuit { kind, size: self.sector_size });
                let has_passed = check.status != Verdict::Failed;
                checks.push(check);
                has_passed
            });
        }
        Ok(Report { sector_size: self.sector_size.to_string(), can_prove, checks })
    }

    pub fn run(self) -> Result<()> {
        let report = self.examine()?;
        if self.json { output::json(&report) } else { report.print() }?;
        let failed = report.checks.iter().filter(|check| check.status == Verdict::Failed);
        let failed: Vec<_> = failed.map(|check| &*check.name).collect();
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        ensure!(!report.can_prove.is_empty(), "no kind can be proved until the fixes are made");
        Ok(())
    }
}
