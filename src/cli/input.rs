//! The files that commands are given.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};

use crate::{
    exit::Exit,
    filecoin::{self, Owner, c1},
};

/// Opens a file, or standard input for `-`.
pub fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}

/// What a file may leave unsaid.
#[derive(clap::Args)]
pub struct Sector {
    /// The miner that sealed the sector, such as f01000 [default: found from the sector's number, else t01000]
    #[arg(long, value_name = "ID", value_parser = |text: &str| filecoin::miner_id(&text.into()))]
    miner_id: Option<u64>,

    /// The sector of a bare C1 output [default: found from the miner]
    #[arg(long, value_name = "N")]
    sector_number: Option<u64>,
}

impl Sector {
    pub fn read_request(&self, path: &Path) -> Result<Vec<u8>> {
        let piped = path == Path::new("-");
        if piped && io::stdin().is_terminal() {
            return Err(Exit::Usage.with(anyhow!("give a file, or pipe one to standard input")));
        }
        let name = if piped { "standard input".into() } else { path.display().to_string() };
        let read = || -> Result<Vec<u8>> {
            let mut file = Vec::new();
            let read = open(path).and_then(|mut input| input.read_to_end(&mut file));
            ensure!(read.with_context(|| format!("cannot read {name}"))? > 0, "{name} is empty");
            let owner = Owner { miner_id: self.miner_id, sector_number: self.sector_number };
            Ok(c1::as_request(&name, file, owner)?)
        };
        read().map_err(|error| Exit::Input.with(error))
    }
}
