//! A full-size sample of a kind, proved by a service of its own with the keys that are in the folder.

use std::time::Duration;

use anyhow::{Result, ensure};
use tracing::info;

use super::report::{Check, Verdict};
use crate::{
    child_service::ChildService,
    client::succeeded,
    filecoin::{Circuit, ProofType, sample::Sample},
    hardware::Hardware,
    keys::{KeyFolder, derive_command},
};

/// How long a job may wait for a prover, which may be starting, or short of memory for a moment.
const PATIENCE: Duration = Duration::from_secs(90);

pub struct SampleProofs<'a> {
    pub hardware: &'a Hardware,
    pub keys: &'a KeyFolder,
}

/// A proof that upstream's verifier has accepted.
struct Verified {
    by_derived_key: bool,
    prove_ms: u64,
    total_ms: u64,
}

impl SampleProofs<'_> {
    fn prove(&self, circuit: Circuit) -> Result<Verified> {
        // With `--dev-params`, the service would generate a missing key.
        let has_key =
            self.keys.params_path(circuit)?.exists() || self.keys.derived_path(circuit)?.exists();
        ensure!(has_key, "there is no key to prove with");
        let service = ChildService::for_trial(self.hardware, &self.keys.dir, self.keys.is_dev)?;
        let request = Sample::new(ProofType::current(circuit), rand::random()).request()?;
        let client = service.client()?;
        let timings = succeeded(client.follow_once(&request, PATIENCE, |_| ())?)?.timings;
        let by_derived_key = client.status()?.keys.iter().any(|key| {
            key.derived && key.kind == circuit.kind && key.sector_size == circuit.size.to_string()
        });
        Ok(Verified { by_derived_key, prove_ms: timings.prove_ms, total_ms: timings.total_ms })
    }

    pub fn check(&self, circuit: Circuit) -> Check {
        info!("proving a sample {circuit}");
        let name = format!("{circuit} proof");
        let Verified { by_derived_key, prove_ms, total_ms } = match self.prove(circuit) {
            Ok(verified) => verified,
            Err(error) => {
                let fix = "mend what it names; `proofd params verify` checks the keys";
                return Check::ok(name, format!("{error:#}")).needing(Verdict::Failed, fix);
            }
        };
        let detail = format!(
            "upstream's verifier accepted it, with the {} key: {:.2} s on the provers, and {:.1} s with the key's load",
            if by_derived_key { "derived" } else { "public" },
            prove_ms as f64 / 1e3,
            total_ms as f64 / 1e3
        );
        match self.keys.derived_path(circuit).ok().filter(|path| path.exists() && !by_derived_key) {
            None => Check::ok(name, detail),
            Some(path) => {
                let derive = derive_command(circuit, &self.keys.dir, self.keys.is_dev);
                let fix = format!("delete {}, and run `{derive}`", path.display());
                Check::ok(name, format!("the derived key gave no valid proof; {detail}"))
                    .needing(Verdict::Failed, fix)
            }
        }
    }
}
