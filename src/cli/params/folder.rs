//! The flags that name a folder of keys.

use std::path::PathBuf;

use anyhow::Result;

use crate::{
    exit::Exit,
    keys::{KeyFolder, Manifest},
};

/// Except for `serve`, `cli::main` puts this folder in the environment, where [`KeyFolder::new`] and
/// upstream's verifier both find it.
#[derive(clap::Args)]
pub struct ParamsDir {
    /// The folder of keys [default: FIL_PROOFS_PARAMETER_CACHE, else /var/tmp/filecoin-proof-parameters]
    #[arg(long, env = "PROOFD_PARAMS_DIR", value_name = "DIR")]
    pub params_dir: Option<PathBuf>,
}

/// A folder, and what it should hold.
#[derive(clap::Args)]
pub struct Folder {
    #[command(flatten)]
    pub params_dir: ParamsDir,

    /// Files in the form of upstream's parameters.json, for keys other than the network's
    #[arg(long, value_delimiter = ',', value_name = "FILE,...")]
    pub manifest: Vec<PathBuf>,

    /// Where the digests of keys are remembered, for a folder of keys that cannot be written [default: beside the keys]
    #[arg(long, value_name = "DIR")]
    digest_dir: Option<PathBuf>,
}

impl Folder {
    pub fn keys(&self) -> Result<KeyFolder> {
        let manifest = Manifest::read(&self.manifest).map_err(|error| Exit::Usage.with(error))?;
        Ok(KeyFolder::new(false).with_manifest(manifest).with_digests_in(self.digest_dir.clone()))
    }
}
