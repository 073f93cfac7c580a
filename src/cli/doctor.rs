//! `proofd doctor`

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::builder::BoolishValueParser;

use super::{output, params::ParamsDir};
use crate::{
    doctor::{self, Check, Examination, Report, Verdict},
    filecoin::{Kind, SectorSize},
    hardware::Hardware,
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

fn print(report: &Report) -> Result<()> {
    let mut rows = Vec::new();
    for Check { name, status, detail, fix } in &report.checks {
        rows.push([output::name(status), name.clone(), detail.clone()]);
        rows.extend(fix.iter().map(|fix| [String::new(), String::new(), format!("fix: {fix}")]));
    }
    output::table(&rows)?;
    let kinds: Vec<_> = report.can_prove.iter().map(Kind::to_string).collect();
    let kinds = if kinds.is_empty() { "nothing".into() } else { kinds.join(", ") };
    output::line(format_args!("\nAt {}, this machine can prove: {kinds}", report.sector_size))
}

impl Args {
    pub fn run(self) -> Result<()> {
        let examination = Examination {
            kinds: &self.kind,
            size: self.sector_size,
            data_dir: &self.data_dir,
            hardware: &self.hardware,
            dev_params: self.dev_params,
            proves: self.prove,
        };
        let report = examination.run()?;
        if self.json { output::json(&report) } else { print(&report) }?;
        let failed = report.checks.iter().filter(|check| check.status == Verdict::Failed);
        let failed: Vec<_> = failed.map(|check| &*check.name).collect();
        ensure!(failed.is_empty(), "these checks failed: {}", failed.join(", "));
        ensure!(!report.can_prove.is_empty(), "no kind can be proved until the fixes are made");
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct SelfTest {
    /// As JSON
    device: String,
    /// The service's folder, which is only read
    data_dir: PathBuf,
}

impl SelfTest {
    pub fn run(self) -> Result<()> {
        output::json(&doctor::test_here(serde_json::from_str(&self.device)?, &self.data_dir)?)
    }
}
