//! `proofd params list` and `proofd params verify`

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use clap::{ValueEnum, builder::BoolishValueParser};
use rayon::prelude::*;
use serde_json::json;

use super::folder::Folder;
use crate::{
    cli::output,
    exit::Exit,
    filecoin::{Kind, SectorSize},
    keys::{
        KeyFolder, fetch_command,
        judge::{FileState, FileType, Item},
    },
    progress::Meter,
};

#[derive(clap::Args)]
pub struct List {
    /// [default: every kind]
    #[arg(long, value_enum, value_delimiter = ',')]
    kind: Vec<Kind>,

    /// [default: each that the folder has keys of, else 32GiB]
    #[arg(long, value_enum, ignore_case = true)]
    sector_size: Option<SectorSize>,

    #[command(flatten)]
    pub folder: Folder,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub struct Verify {
    #[command(flatten)]
    pub list: List,

    /// Accept keys that are not the network's
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    dev_params: bool,

    /// Read only the files that have changed since they were last read through
    #[arg(long)]
    changed: bool,
}

/// What a reader should know of a file, beyond its state and any damage.
fn note(item: &Item, items: &[Item]) -> Option<&'static str> {
    if item.is_version_1 {
        Some("version 1, which needs its .params file: `proofd params derive` makes a faster one")
    } else if item.state == FileState::Missing && item.is_optional(items) {
        Some("not needed beside the derived key")
    } else {
        None
    }
}

pub fn print(keys: &KeyFolder, items: &[Item], json: bool) -> Result<()> {
    if json {
        let file = |item: &Item| {
            let size = (item.role != FileType::Srs).then(|| item.circuit.size.to_string());
            json!({
                "kind": item.circuit.kind, "sector_size": size, "role": item.role, "state": item.state,
                "path": item.path.to_string_lossy(), "bytes": item.bytes, "damage": item.damage,
                "note": note(item, items),
            })
        };
        let files: Vec<_> = items.iter().map(file).collect();
        return output::json(&json!({"dir": keys.dir.to_string_lossy(), "files": files}));
    }
    let row = |item: &Item| {
        let bytes = item.bytes.map(|bytes| ByteSize(bytes).to_string());
        let damage = item.damage.as_ref().map(|why| format!("{}: {why}", item.path.display()));
        [
            item.to_string(),
            output::name(item.state),
            bytes.unwrap_or_default(),
            damage.or(note(item, items).map(Into::into)).unwrap_or_default(),
        ]
    };
    output::line(format_args!("In {}:", keys.dir.display()))?;
    output::table(&items.iter().map(row).collect::<Vec<_>>())
}

/// Runs [`KeyFolder::read_through`] on the `chosen` items in parallel, and shows the progress.
pub fn read_through(
    keys: &KeyFolder,
    items: Vec<Item>,
    chosen: impl Fn(&Item) -> bool + Sync,
) -> Result<Vec<Item>> {
    let hashed = items.iter().filter(|item| chosen(item) && keys.is_hashed(item));
    let meter =
        Meter::new("checking keys".into(), 0, Some(hashed.filter_map(|item| item.bytes).sum()));
    let read = |item: Item| match chosen(&item) {
        true => keys.read_through(item, |file| meter.watch(file)),
        false => Ok(item),
    };
    items.into_par_iter().map(read).collect()
}

impl List {
    fn survey(&self, keys: &KeyFolder) -> Result<Vec<Item>> {
        let kinds = if self.kind.is_empty() { Kind::value_variants() } else { &self.kind };
        let mut items: Vec<Item> = Vec::new();
        for &size in
            self.sector_size.as_ref().map_or(SectorSize::value_variants(), std::slice::from_ref)
        {
            let mut of_size = keys.survey(kinds, size)?;
            if of_size
                .iter()
                .any(|item| item.role != FileType::Srs && item.state != FileState::Missing)
            {
                of_size.retain(|item| items.iter().all(|earlier| earlier.path != item.path));
                items.extend(of_size);
            }
        }
        match items.is_empty() {
            true => keys.survey(kinds, self.sector_size.unwrap_or(SectorSize::GiB32)),
            false => Ok(items),
        }
    }

    pub fn run(self) -> Result<()> {
        let keys = self.folder.keys()?;
        print(&keys, &self.survey(&keys)?, self.json)
    }
}

impl Verify {
    /// What is wrong with one of `items`, and its remedy.
    fn fault(&self, keys: &KeyFolder, item: &Item, items: &[Item]) -> Option<String> {
        // A missing file is a fault only if a kind or a size was named, or the folder has no keys.
        let named = !self.list.kind.is_empty() || self.list.sector_size.is_some();
        let needed = named || items.iter().all(|item| item.state == FileState::Missing);
        let has_public = item.sibling(FileType::Params, items).is_some_and(Item::is_whole);
        let derived = item.sibling(FileType::Derived, items);
        let fetch = format!("run `{}`", fetch_command(item.circuit, &keys.dir));
        let (state, fix) = match (item.state, item.role) {
            (FileState::Damaged, FileType::Derived) if has_public => {
                ("damaged", "delete it, and derive it again".into())
            }
            (FileState::Damaged, FileType::Derived) => ("damaged", keys.lone_remedy(item.circuit)),
            (FileState::Damaged, _) => ("damaged", fetch),
            (FileState::Missing, _) if item.is_optional(items) => return None,
            (FileState::Missing, FileType::Params) if derived.is_some_and(|it| it.is_version_1) => {
                ("missing, and its derived key of version 1 needs it", fetch)
            }
            // The damaged derived key is the one file at fault.
            (FileState::Missing, FileType::Params | FileType::Vk)
                if derived.is_some() && !has_public =>
            {
                return None;
            }
            (FileState::Missing, _) if needed => ("missing", fetch),
            (FileState::Development, _) if !self.dev_params => {
                ("not the network's", "give --dev-params if that is meant".into())
            }
            _ => return None,
        };
        Some(format!("the {item} is {state}: {fix}"))
    }

    pub fn run(self) -> Result<()> {
        let mut keys = self.list.folder.keys()?;
        keys.is_dev = self.dev_params;
        let is_chosen = |item: &Item| !self.changed || item.state == FileState::Present;
        let items = read_through(&keys, self.list.survey(&keys)?, is_chosen)?;
        print(&keys, &items, self.list.json)?;

        let fault = |item: &Item| self.fault(&keys, item, &items);
        match &items.iter().filter_map(fault).collect::<Vec<_>>()[..] {
            [] => Ok(()),
            [only] => Err(Exit::Keys.with(anyhow!("{only}"))),
            all => {
                Err(Exit::Keys.with(anyhow!("{} files are at fault. First, {}", all.len(), all[0])))
            }
        }
    }
}
