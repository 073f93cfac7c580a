//! `proofd doctor`

mod kinds;
mod machine;
mod needs;
mod report;
mod self_test;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use clap::{ValueEnum, builder::BoolishValueParser};
use rayon::prelude::*;

pub use self::self_test::SelfTest;
use self::{
    kinds::Candidate,
    needs::Needs,
    report::{Check, Report, Verdict},
};
use super::{hardware::Hardware, output, params::ParamsDir};
use crate::{
    filecoin::{Circuit, Kind, SectorSize},
    keys::KeyFolder,
    progress,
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

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    hardware: Hardware,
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
            let candidate =
                Candidate { circuit, needs, provers, job_bytes, dev_params: self.dev_params };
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
