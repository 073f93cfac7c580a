//! `proofd status`

use anyhow::Result;
use bytesize::ByteSize;
use serde::Serialize;

use super::{client::Remote, output};
use crate::{
    pipeline::{KeyStatus, Replica, Status},
    provers::ProverStatus,
};

#[derive(clap::Args)]
pub struct Args {
    /// Print what GET /status gives, with a fleet's `replicas`, in place of tables
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    remote: Remote,
}

#[derive(Serialize)]
struct Report {
    #[serde(flatten)]
    status: Status,
    /// A fleet's replicas, or null if the database cannot say.
    replicas: Option<Vec<Replica>>,
}

fn prover_rows<'a>(
    replica: Option<&'a str>,
    provers: &'a [ProverStatus],
) -> impl Iterator<Item = [String; 5]> + 'a {
    provers.iter().enumerate().map(move |(index, prover)| {
        let replica = replica.map(|name| format!("{name}, ")).unwrap_or_default();
        [
            format!("{replica}{index}: {}", prover.name),
            output::name(prover.state),
            format!("{} of {}", ByteSize(prover.reserved_bytes), ByteSize(prover.capacity_bytes)),
            prover.resident_keys.join(", "),
            prover.canary_fault.clone().or(prover.last_fault.clone()).unwrap_or_default(),
        ]
    })
}

fn key_row(key: &KeyStatus) -> [String; 3] {
    let state = match (&key.fault, key.derived) {
        (Some(_), _) => "unusable",
        (None, true) => "derived",
        (None, false) => "usable",
    };
    let note = key.fault.clone().or(key.advice.clone()).unwrap_or_default();
    [format!("{} {}", key.sector_size, key.kind), state.into(), note]
}

impl Report {
    /// What needs an operator's attention.
    fn warnings(&self) -> Vec<String> {
        let Status { faults, stranded, volatile_posts, denials, .. } = &self.status;
        let flags = [
            (self.status.dev_params, "it runs with --dev-params, and the network accepts no proof made with a development key".into()),
            (self.status.sealing_paused, "sealing is paused".into()),
            (*volatile_posts > 0, format!("{volatile_posts} PoSts are only in memory")),
        ];
        let mut warnings: Vec<String> =
            flags.into_iter().filter_map(|(holds, text)| holds.then_some(text)).collect();
        warnings.extend(faults.iter().map(ToString::to_string));
        warnings.extend(stranded.iter().map(|(key, count)| {
            format!("{count} jobs wait for {key}, and no prover can take them")
        }));
        warnings.extend(denials.iter().map(|denial| {
            format!(
                "{} calls were denied, the last at {:.0}: {}",
                denial.count, denial.at, denial.detail
            )
        }));
        warnings
    }

    fn print(&self) -> Result<()> {
        let Status { version, backend, running, queued, proofs_last_hour, .. } = &self.status;
        let summary = format!(
            "proofd {version} on {backend}: {running} jobs running, {queued} waiting, {proofs_last_hour} proved in the last hour"
        );
        let warnings = self.warnings().into_iter().map(|warning| format!("warning: {warning}"));
        output::table(
            &[summary].into_iter().chain(warnings).map(|line| [line]).collect::<Vec<_>>(),
        )?;

        let mut provers = vec![["PROVER", "STATE", "MEMORY", "KEYS", "LAST FAULT"].map(Into::into)];
        provers.extend(prover_rows(self.status.replica.as_deref(), &self.status.provers));
        for other in self.replicas.iter().flatten().filter(|replica| !replica.is_this) {
            provers.extend(prover_rows(Some(&other.name), &other.provers));
        }
        output::line("")?;
        output::table(&provers)?;

        output::line("")?;
        if self.status.keys.is_empty() {
            return output::line("It has no keys: run `proofd setup`.");
        }
        let mut keys = vec![["KEY", "STATE", "NOTE"].map(Into::into)];
        keys.extend(self.status.keys.iter().map(key_row));
        output::table(&keys)
    }
}

impl Args {
    pub fn run(self) -> Result<()> {
        let client = self.remote.client()?;
        let report = Report { status: client.status()?, replicas: client.replicas().ok() };
        if self.json { output::json(&report) } else { report.print() }
    }
}
