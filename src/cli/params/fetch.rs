//! `proofd params fetch`

use std::{env, time::Duration};

use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;

use super::{folder::Folder, list};
use crate::{
    exit::Exit,
    filecoin::{Kind, SectorSize},
    keys::{
        KeyFolder,
        fetch::{self, Estimate, Gateway, Patience},
        judge::{FileState, FileType, Item},
        space::check_room,
    },
    values::duration,
};

/// The gateways of go-paramfetch, which Lotus uses, in its order.
const PUBLIC_GATEWAYS: &str =
    "https://filecoin-proofs.chainsafe.dev/ipfs/,https://vault.ezpdpz.net/ipfs/";

#[derive(clap::Args)]
pub struct Args {
    /// The kinds to get keys for; `porep` also gets the key for aggregation
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = super::EVERY_KIND
    )]
    kind: Vec<Kind>,

    #[arg(long, value_enum, ignore_case = true)]
    sector_size: SectorSize,

    #[command(flatten)]
    pub source: Source,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

/// Where keys come from, and where they go.
#[derive(clap::Args)]
pub struct Source {
    /// Where each file is at URL/CID; of several, the next stands in for one that fails [default: IPFS_GATEWAY, else Filecoin's public ones]
    #[arg(
        long,
        env = "PROOFD_GATEWAY",
        value_delimiter = ',',
        value_name = "URL,...",
        hide_env_values = true
    )]
    gateway: Vec<String>,

    /// How many parts of a file arrive at once
    #[arg(long, default_value_t = 8, value_name = "N", value_parser = clap::value_parser!(u8).range(1..))]
    connections: u8,

    /// How long a connection may be silent before it is made again
    #[arg(long, default_value = "30s", value_name = "TIME", value_parser = duration)]
    stall_timeout: Duration,

    /// How often a connection may fail without getting further; each pause is twice the last
    #[arg(long, default_value_t = 8, value_name = "N")]
    retries: u32,

    #[command(flatten)]
    pub folder: Folder,
}

/// The URLs in the first of these lists that has any. An empty list is passed over, since a template
/// often sets a variable to nothing.
fn first_named(lists: [&str; 3]) -> Vec<&str> {
    let urls = lists.map(|list| list.split(',').map(str::trim).filter(|url| !url.is_empty()));
    urls.into_iter().map(Vec::from_iter).find(|urls| !urls.is_empty()).unwrap_or_default()
}

/// Fails if the folder holds a key that the manifest does not list. Other programs read this folder
/// too, and take all its keys for one set.
fn refuse_mixing(keys: &KeyFolder) -> Result<()> {
    for &size in SectorSize::value_variants() {
        let items = keys.survey(Kind::value_variants(), size)?;
        if let Some(item) = items.iter().find(|item| item.state == FileState::Development) {
            return Err(Exit::Keys.with(anyhow!(
                "{} is a development key, or another that the manifest does not list, so nothing is fetched into its folder: choose another --params-dir, or delete it",
                item.path.display()
            )));
        }
    }
    Ok(())
}

impl Source {
    pub fn gateways(&self) -> Result<Vec<Gateway>> {
        self.named_gateways().map_err(|error| Exit::Usage.with(error))
    }

    fn named_gateways(&self) -> Result<Vec<Gateway>> {
        let (own, lotus) = (self.gateway.join(","), env::var("IPFS_GATEWAY").unwrap_or_default());
        let public = if self.folder.manifest.is_empty() { PUBLIC_GATEWAYS } else { "" };
        let urls = first_named([&own, &lotus, public]);
        ensure!(!urls.is_empty(), "--manifest needs the --gateway that has its files");
        let patience = Patience { stall_timeout: self.stall_timeout, retries: self.retries };
        urls.into_iter().map(|url| Gateway::new(url, &patience)).collect()
    }

    /// Downloads each file that `survey` lists, unless it is sound. A file whose digest is not
    /// remembered is hashed first.
    pub fn fetch(&self, keys: &KeyFolder, survey: impl Fn() -> Result<Vec<Item>>) -> Result<()> {
        let (mut gateways, dir) = (self.gateways()?, keys.dir.display());
        let unsound = || {
            let mut items = survey()?;
            items.retain(|item| item.role != FileType::Derived);
            items = list::read_through(keys, items, |item| item.state == FileState::Present)?;
            items.retain(|item| item.state != FileState::Sound);
            anyhow::Ok(items)
        };
        // Sound keys need no lock, so their folder may be read-only.
        if unsound()?.is_empty() {
            return Ok(());
        }
        refuse_mixing(keys)?;
        let _lock =
            fetch::lock_folder(&keys.dir).with_context(|| format!("cannot write in {dir}"))?;
        let wanted = unsound()?;
        let estimates = estimates(keys, &wanted, &mut gateways)?;
        check_room(estimates.into_iter().map(|Estimate { target, room, .. }| (target, room)))?;
        let connections = self.connections.into();
        wanted.iter().try_for_each(|item| fetch::download(keys, item, &mut gateways, connections))
    }
}

/// Asks the gateways for the size of each of these files.
pub fn estimates(
    keys: &KeyFolder,
    items: &[Item],
    gateways: &mut [Gateway],
) -> Result<Vec<Estimate>> {
    if let Some(item) = items.iter().find(|item| keys.manifest.get(&item.path).is_none()) {
        return Err(Exit::Usage.with(anyhow!("the manifest does not list the {item}")));
    }
    items.iter().map(|item| fetch::estimate(keys, item, gateways)).collect()
}

impl Args {
    pub fn run(self) -> Result<()> {
        let keys = self.source.folder.keys()?;
        self.source.fetch(&keys, || keys.survey(&self.kind, self.sector_size))?;
        // If the folder cannot keep digest records, a new survey does not know that the files are sound.
        let sound = |item: Item| match item.role {
            FileType::Derived => item,
            _ => Item { state: FileState::Sound, ..item },
        };
        let items = keys.survey(&self.kind, self.sector_size)?.into_iter().map(sound);
        list::print(&keys, &items.collect::<Vec<_>>(), self.json)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chosen_gateway_replaces_the_public_ones() {
        assert_eq!(first_named(["a, b", "lotus", "public"]), ["a", "b"]);
        assert_eq!(first_named(["", "lotus", "public"]), ["lotus"]);
        assert_eq!(first_named([" ", "", "public"]), ["public"]);
    }
}
