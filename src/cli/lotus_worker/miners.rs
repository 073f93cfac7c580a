//! The miners that a worker serves, and what it takes from each. No error here quotes a token.

use anyhow::{Context, Result, bail, ensure};
use clap::{ArgAction, builder::BoolishValueParser};
use toml::{Table, Value};

use crate::{
    hosts::lotus::{ApiInfo, Scheduler, UNNAMED_MINER},
    secrets::is_name,
    values,
};

const MOST_NAME_BYTES: usize = 64;

/// A flag that takes `=true` or `=false`, or stands alone for true, as those of Lotus's own worker do.
fn switch(arg: clap::Arg) -> clap::Arg {
    if !Scheduler::ALL.iter().any(|scheduler| arg.get_id() == scheduler.name()) {
        return arg;
    }
    arg.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .hide_possible_values(true)
        .value_parser(BoolishValueParser::new())
}

#[derive(clap::Args)]
#[command(mut_args(switch))]
pub struct Miners {
    /// The miner's admin token and address, as `lotus-miner auth api-info --perm admin` prints them
    #[arg(
        long,
        env = "MINER_API_INFO",
        value_name = "TOKEN:ADDRESS",
        hide_env_values = true,
        hide_default_value = true
    )]
    miner_api_info: Option<String>,

    /// Further miners, each with a name and its api_info, as a TOML table; in the file, sections
    #[arg(
        long,
        env = "PROOFD_MINERS",
        value_name = "TABLE",
        hide_env_values = true,
        hide_default_value = true
    )]
    miners: Option<String>,

    /// Take Commit2 and ProveReplicaUpdate2; turn that off with =false
    #[arg(long, env = "PROOFD_SEALING", default_value = "true")]
    sealing: bool,

    /// Take WindowPoSts
    #[arg(long, env = "PROOFD_WINDOWPOST", default_value = "false")]
    windowpost: bool,

    /// Take WinningPoSts
    #[arg(long, env = "PROOFD_WINNINGPOST", default_value = "false")]
    winningpost: bool,
}

pub struct Miner {
    /// The NAME of the miner's `[miners.NAME]`, or `None` for the miner of `MINER_API_INFO`.
    pub section: Option<String>,
    pub api: ApiInfo,
    pub schedulers: Vec<Scheduler>,
}

impl Miners {
    /// Reads the miners from `MINER_API_INFO` and the `[miners.NAME]` sections. Fails if there is none.
    pub fn read(&self) -> Result<Vec<Miner>> {
        let mut miners = Vec::new();
        if let Some(text) = &self.miner_api_info {
            let api = text.parse().context("MINER_API_INFO is not TOKEN:ADDRESS")?;
            miners.push(Miner {
                section: None,
                api,
                schedulers: self.schedulers(&mut Table::new())?,
            });
        }
        for (name, entry) in self.sections()? {
            // Until these checks have passed, the name may be a token in the wrong place.
            let Value::Table(entry) = entry else {
                bail!("an entry of miners is not a table: give each miner a section [miners.NAME]");
            };
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
            ensure!(
                (1..=MOST_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain),
                "in miners, a name has 1 to {MOST_NAME_BYTES} letters, digits, hyphens and underscores"
            );
            let miner = self.read_section(&name, entry, &miners);
            miners.push(miner.with_context(|| format!("in [miners.{name}]"))?);
        }
        ensure!(
            !miners.is_empty(),
            "set MINER_API_INFO to what `lotus-miner auth api-info --perm admin` prints after the =, or give the settings file a section [miners.NAME] with that as its api_info"
        );
        Ok(miners)
    }

    fn sections(&self) -> Result<Table> {
        match self.miners.as_deref().map(str::parse) {
            None => Ok(Table::new()),
            Some(Ok(Value::Table(sections))) => Ok(sections),
            Some(_) => {
                bail!(
                    r#"miners is not a TOML table such as {{f01000 = {{api_info = "TOKEN:ADDRESS"}}}}"#
                )
            }
        }
    }

    fn read_section(&self, name: &str, mut entry: Table, earlier: &[Miner]) -> Result<Miner> {
        let (api_info, schedulers) = (entry.remove("api_info"), self.schedulers(&mut entry)?);
        if let Some(field) = entry.keys().next() {
            let field = if is_name(field) { format!(" `{field}`") } else { String::new() };
            bail!(
                "it has an unknown field{field}: it takes api_info, sealing, windowpost and winningpost, and other settings go above the first section"
            );
        }
        let Some(Value::String(text)) = api_info else { bail!("it needs api_info, in quotes") };
        let api = values::text(&text).and_then(|text| text.parse::<ApiInfo>());
        let api = api.context("its api_info is not TOKEN:ADDRESS")?;
        for other in earlier {
            let other_name = other.section.as_deref().unwrap_or("MINER_API_INFO");
            ensure!(!api.has_address_of(&other.api), "its address is that of {other_name} too");
            ensure!(
                other.section.is_some() || name != UNNAMED_MINER,
                "its name stands for the miner of MINER_API_INFO"
            );
        }
        Ok(Miner { section: Some(name.into()), api, schedulers })
    }

    /// The schedulers to join for a miner, by the switches that this takes out of its section. The
    /// flags stand in for any switch that the section lacks.
    fn schedulers(&self, entry: &mut Table) -> Result<Vec<Scheduler>> {
        let (flags, mut joined) = ([self.sealing, self.windowpost, self.winningpost], Vec::new());
        for (scheduler, flag) in Scheduler::ALL.into_iter().zip(flags) {
            let is_on = entry.remove(scheduler.name()).map_or(Some(flag), |value| value.as_bool());
            let is_on =
                is_on.with_context(|| format!("its {} is not true or false", scheduler.name()))?;
            joined.extend(is_on.then_some(scheduler));
        }
        ensure!(!joined.is_empty(), "with sealing off, turn on windowpost or winningpost");
        Ok(joined)
    }
}
