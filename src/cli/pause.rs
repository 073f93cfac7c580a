//! `proofd pause` and `proofd resume`

use std::{thread, time::Duration};

use anyhow::{Context, Result, bail};

use super::{client::Remote, output};
use crate::{
    client::Client,
    pipeline::Status,
    provers::{ProverState, ProverStatus},
};

const LOOK_PERIOD: Duration = Duration::from_millis(100);

#[derive(clap::Subcommand)]
pub enum Target {
    /// PoReps and SnapDeals; while they are paused they wait, and PoSts go on
    Sealing(Remote),
    /// One GPU; the command returns once it is free, or back in service
    Prover {
        /// Its place in --devices, from 0
        index: usize,

        #[command(flatten)]
        remote: Remote,
    },
}

impl Target {
    pub fn set_paused(self, paused: bool) -> Result<()> {
        match self {
            Self::Sealing(remote) => {
                let _: Status = remote.client()?.set_paused("/sealing", paused)?;
                output::line(if paused { "sealing is paused" } else { "sealing goes on" })
            }
            Self::Prover { index, remote } => set_prover(&remote.client()?, index, paused),
        }
    }
}

fn set_prover(client: &Client, index: usize, paused: bool) -> Result<()> {
    let mut prover: ProverStatus = client.set_paused(&format!("/provers/{index}"), paused)?;
    loop {
        let name = format!("prover {index} ({})", prover.name);
        match (paused, prover.state) {
            (true, ProverState::Paused) => return output::line(format_args!("{name} is paused")),
            (false, ProverState::Ready | ProverState::Preloading) => {
                return output::line(format_args!("{name} is in service"));
            }
            (false, ProverState::SetAside) => {
                bail!("{name} is set aside: {}", prover.last_fault.unwrap_or_default())
            }
            (false, ProverState::AwaitingMemory) => {
                return output::line(format_args!(
                    "{name} starts once other programs have freed its GPU's memory"
                ));
            }
            (true, ProverState::Pausing) | (false, ProverState::Restarting) => {}
            (true, _) => bail!("{name} has been resumed meanwhile, or the service has restarted"),
            (false, _) => bail!("{name} has been paused meanwhile"),
        }
        thread::sleep(LOOK_PERIOD);
        prover = client.status()?.provers.into_iter().nth(index).context("the prover is gone")?;
    }
}
