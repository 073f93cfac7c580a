//! `proofd setup`. Each step leaves alone what an earlier run has done, so an interrupted set-up can be
//! run again.

mod file;
mod keys;
mod recipes;
mod unit;

use std::{
    env,
    path::{self, Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result, anyhow, ensure};
use clap::{ValueEnum, builder::BoolishValueParser};
use rustix::{
    fs::Mode,
    process::{geteuid, umask},
};

use self::{file::Draft, keys::KeySet, recipes::Software, unit::Unit};
use super::{output, params::Source, settings};
use crate::{
    doctor,
    exit::Exit,
    filecoin::{Kind, SectorSize},
    hardware::Hardware,
    keys::upstream_folder,
    values,
};

/// Where root puts the keys on a machine that has none of Lotus's.
const SYSTEM_KEYS: &str = "/var/lib/proofd-keys";
/// The flags that are kept in the settings file, if they are given.
const KEPT_FLAGS: [&str; 5] = ["backend", "devices", "memory_limit", "gpu_memory_limit", "kernels"];
const STEPS: usize = 6;

#[derive(clap::Args)]
pub struct Args {
    /// The software that will ask for the proofs
    #[arg(long = "for", value_enum, ignore_case = true, value_name = "SOFTWARE")]
    software: Software,

    /// The kinds of proof that it will ask for
    #[arg(
        long,
        value_enum,
        value_delimiter = ',',
        default_value = super::params::EVERY_KIND
    )]
    kind: Vec<Kind>,

    #[arg(long, value_enum, ignore_case = true, default_value = "32GiB")]
    sector_size: SectorSize,

    /// Make no derived keys, which saves disk and time now, and makes every proof slower
    #[arg(long)]
    no_derive: bool,

    /// For a trial: generate forgeable keys, or fetch those of --manifest. The network accepts no proof made with them
    #[arg(long, env = "PROOFD_DEV_PARAMS", value_parser = BoolishValueParser::new())]
    dev_params: bool,

    #[command(flatten)]
    source: Source,

    #[command(flatten)]
    hardware: Hardware,
}

/// The type of [`settings::typed`], which gives a flag's values as they were typed.
type Typed = fn(&str) -> Vec<String>;

fn announce(step: usize, what: &str) {
    output::note(format_args!("[{step}/{STEPS}] {what}"));
}

impl Args {
    /// The folder that the keys are to be in. Root does not make upstream's usual one: systemd deletes
    /// old files from `/var/tmp`, and a Lotus of another user could not write there.
    pub fn key_folder(&self) -> PathBuf {
        let usual = upstream_folder();
        let is_avoided = geteuid().is_root() && !usual.exists() && usual.starts_with("/var/tmp");
        let default = if is_avoided { SYSTEM_KEYS.into() } else { usual };
        self.source.folder.params_dir.params_dir.clone().unwrap_or(default)
    }

    fn check_flags(&self, typed: Typed) -> Result<()> {
        let folder = &self.source.folder;
        ensure!(
            !self.dev_params || !typed("dev_params").is_empty(),
            "the settings file has dev_params, and the network accepts no proof made with such keys: for the network's, delete dev_params and params_dir from it; for another trial, give --dev-params"
        );
        ensure!(
            self.dev_params || folder.manifest.is_empty(),
            "the service takes the keys of a --manifest only with --dev-params"
        );
        ensure!(
            !self.dev_params || folder.params_dir.params_dir.is_some(),
            "development keys need a folder of their own: give --params-dir"
        );
        Ok(())
    }

    /// Drafts the settings file: what it has now, with this set-up's settings added.
    fn draft(&self, path: &Path, unit: Option<&Unit>, typed: Typed) -> Result<Draft> {
        let mut draft = Draft::of(path)?;
        draft.set_path("params_dir", &path::absolute(self.key_folder())?)?;
        if !draft.has("data_dir") {
            let data_dir = if unit.is_some() { unit::DATA_DIR } else { "proofd-data" };
            draft.set_path("data_dir", &path::absolute(data_dir)?)?;
        }
        if self.dev_params || draft.has("dev_params") {
            draft.set("dev_params", self.dev_params.into());
        }
        // The unit has sockets of its own.
        if self.software == Software::Curio && unit.is_none() && !draft.has("grpc_listen") {
            draft.set("grpc_listen", recipes::GRPC_ADDRESS.into());
        }
        for flag in KEPT_FLAGS {
            match &typed(flag)[..] {
                [] => {}
                [word] => draft.set(flag, word.into()),
                words => draft.set(flag, words.iter().collect()),
            }
        }
        Ok(draft)
    }

    /// Runs `doctor --prove` with these settings, as the user that the service runs as.
    fn prove(&self, settings: &Path, unit: Option<&Unit>) -> Result<()> {
        let program = env::current_exe()?;
        let mut doctor = unit.map_or_else(|| Command::new(&program), |unit| unit.command(&program));
        doctor.args(["doctor", "--prove", &format!("--sector-size={}", self.sector_size)]);
        doctor.args(self.kind.iter().map(|&kind| format!("--kind={}", output::name(kind))));
        // A variable would override the file here, but the service will not have that variable.
        for setting in KEPT_FLAGS.into_iter().chain(["params_dir", "data_dir", "dev_params"]) {
            doctor.env_remove(format!("PROOFD_{}", setting.to_uppercase()));
        }
        let status =
            doctor.arg("--config").arg(settings).status().context("cannot run `doctor`")?;
        ensure!(
            status.success(),
            "make the fixes above, and run this command again: it keeps the keys"
        );
        Ok(())
    }

    pub fn run(mut self, config: Option<PathBuf>, typed: Typed) -> Result<()> {
        self.check_flags(typed).map_err(|error| Exit::Usage.with(error))?;
        self.kind =
            Kind::value_variants().iter().copied().filter(|it| self.kind.contains(it)).collect();
        let path = path::absolute(config.unwrap_or_else(settings::default_path))?;
        let unit = Unit::reading(&path);
        let draft = self.draft(&path, unit.as_ref(), typed)?;
        let group = unit.as_ref().map(Unit::group).transpose()?;
        // A file that cannot be written is reported before hours go to the keys.
        drop(draft.stage(group)?);
        unit.as_ref().map(Unit::make_data_dir).transpose()?;
        // The service's user, and Lotus's, must be able to read the keys.
        umask(Mode::from_raw_mode(0o022));
        let keys = KeySet::new(&self)?;

        announce(1, &format!("Checking the disk of {}", keys.folder.dir.display()));
        keys.check_disk()?;

        announce(2, "Checking the GPUs");
        let data_dir = &values::path(draft.text("data_dir").unwrap_or_default().into())?;
        let has_gpus = doctor::check_devices(&self.hardware, self.dev_params, data_dir)?;
        let is_full_size = matches!(self.sector_size, SectorSize::GiB32 | SectorSize::GiB64);
        if is_full_size && !has_gpus && !self.hardware.is_cpu_chosen() {
            return Err(anyhow!(
                "there is no GPU, and the CPU takes hours over a proof: `proofd doctor` says why, and --backend cpu goes on without one"
            ));
        }

        announce(3, "Getting the keys");
        keys.get()?;

        announce(4, if self.no_derive { "Deriving no keys" } else { "Deriving faster keys" });
        keys.derive()?;

        announce(5, "Proving a sample of each kind with those keys");
        // The file is read again, since it may have been edited meanwhile.
        let draft = self.draft(&path, unit.as_ref(), typed)?;
        let staged = draft.stage(group)?;
        self.prove(staged.path(), unit.as_ref())?;

        announce(6, &format!("Writing {}", path.display()));
        staged.commit()?;
        if let Some(unit) = &unit {
            unit.start_with(&path)?;
        }
        let service = recipes::Installation { settings: &path, draft: &draft, unit: unit.as_ref() };
        output::line(self.software.recipe(&self.kind, &service)?)?;
        if self.dev_params {
            output::line(
                "\nThis is only a trial: the network accepts no proof made with these keys.",
            )?;
        }
        Ok(())
    }
}
