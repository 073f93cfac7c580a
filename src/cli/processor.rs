//! `proofd processor`

use std::time::Duration;

use anyhow::Result;

use super::{client::Remote, serve::duration};
use crate::{
    filecoin,
    hosts::damocles::{Processor, Stage},
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum)]
    stage: Stage,

    /// How long a task waits for a service that is down or full [default: 20s for winning_post, else 10m]
    #[arg(long, env = "PROOFD_RETRY_TIMEOUT", value_name = "TIME", value_parser = duration)]
    retry_timeout: Option<Duration>,

    /// For snap_prove, whose tasks name no miner: the one that its jobs are listed under. A token that is limited to some miners needs it
    #[arg(long, value_name = "ID", value_parser = |text: &str| filecoin::miner_id(&text.into()))]
    miner_id: Option<u64>,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let retry_timeout = self.retry_timeout.unwrap_or(match self.stage {
            // Its epoch lasts 30 s.
            Stage::WinningPost => Duration::from_secs(20),
            _ => Duration::from_mins(10),
        });
        let service = self.remote.client()?.into();
        Processor { stage: self.stage, service, retry_timeout, snap_miner_id: self.miner_id }.run()
    }
}
