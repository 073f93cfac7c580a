//! `proofd processor`

use std::time::Duration;

use anyhow::Result;

use super::client::Remote;
use crate::{
    api::raise_file_limit,
    exit::Exit,
    filecoin,
    hosts::{
        damocles::{Processor, Stage, check_upstream_settings},
        readers::default_read_timeout,
    },
    values::duration,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum)]
    stage: Stage,

    /// How long a task waits for a service that is down, full or unable to prove [default: 20s for winning_post, 40m for window_post, else no limit]
    #[arg(long, env = "PROOFD_RETRY_TIMEOUT", value_name = "TIME", value_parser = duration)]
    retry_timeout: Option<Duration>,

    /// How long a PoSt waits for sectors whose storage gives no answer, before they are faulty [default: --retry-timeout, but from 10s to 2m]
    #[arg(long, env = "PROOFD_READ_TIMEOUT", value_name = "TIME", value_parser = duration)]
    read_timeout: Option<Duration>,

    /// For snap_prove, whose tasks name no miner: the one that its jobs are listed under. A token that is limited to some miners needs it
    #[arg(long, value_name = "ID", value_parser = |text: &str| filecoin::miner_id(&text.into()))]
    miner_id: Option<u64>,

    #[command(flatten)]
    remote: Remote,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let Self { stage, retry_timeout, read_timeout, miner_id, remote } = self;
        let retry_timeout = retry_timeout.unwrap_or(match stage {
            // A WinningPoSt's epoch lasts 30 s.
            Stage::WinningPost => Duration::from_secs(20),
            // A WindowPoSt's challenge is drawn 10 minutes before its deadline, which stays open for 30.
            Stage::WindowPost => Duration::from_mins(40),
            Stage::C2 | Stage::SnapProve => Duration::MAX,
        });
        let read_timeout = read_timeout.unwrap_or_else(|| default_read_timeout(retry_timeout));
        if matches!(stage, Stage::WindowPost | Stage::WinningPost) {
            check_upstream_settings().map_err(|error| Exit::Usage.with(error))?;
        }
        raise_file_limit()?;
        let client = remote.client()?;
        Processor { stage, client, retry_timeout, read_timeout, snap_miner_id: miner_id }.run()
    }
}
