//! Which circuits have a usable key. A verdict holds until the key's files change.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use tracing::{info, warn};

use super::{KeyFolder, digests::FileIdentity};
use crate::filecoin::Circuit;

const SURVEY_PERIOD: Duration = Duration::from_secs(1);
/// A key that has failed is tried again, since the fault may have been its disk's. The pause doubles
/// with each job that it fails in a row.
const FIRST_PAUSE: Duration = Duration::from_secs(5);
const MOST_DOUBLINGS: u32 = 7;

/// The identity of the file at a path, if there is one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Stamp(Option<FileIdentity>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Self(fs::metadata(path).ok().map(FileIdentity::from))
    }
}

struct Verdict {
    /// Of the `.params` file and the `.vk` file.
    stamps: [Stamp; 2],
    fault: Option<String>,
    time: Instant,
    failed_jobs: u32,
}

impl Verdict {
    fn holds(&self) -> bool {
        let pause = FIRST_PAUSE * (1 << self.failed_jobs.min(MOST_DOUBLINGS));
        self.fault.is_none() || self.time.elapsed() < pause
    }
}

pub struct KeyHealth {
    keys: Arc<KeyFolder>,
    /// For each circuit that has a key, or would have one generated.
    verdicts: Mutex<HashMap<Circuit, Verdict>>,
}

impl KeyHealth {
    /// Looks at the folder now, and then on a thread of its own, so that a slow disk holds up no caller.
    pub fn watch(keys: Arc<KeyFolder>) -> Result<Arc<Self>> {
        let path = |circuit: Circuit| Ok((circuit, keys.params_path(circuit)?));
        let paths: Vec<_> = Circuit::all().map(path).collect::<Result<_>>()?;
        let health = Arc::new(Self { keys, verdicts: Mutex::default() });
        let own = health.clone();
        let survey = move || paths.iter().for_each(|(circuit, path)| own.look(*circuit, path));
        survey();
        thread::Builder::new().name("key-health".into()).spawn(move || {
            loop {
                thread::sleep(SURVEY_PERIOD);
                survey();
            }
        })?;
        Ok(health)
    }

    fn look(&self, circuit: Circuit, params: &Path) {
        let stamps = [Stamp::of(params), Stamp::of(&params.with_extension("vk"))];
        if stamps[0].0.is_none() && !self.keys.is_dev() {
            return drop(self.verdicts.lock().remove(&circuit));
        }
        let failed_jobs = match self.verdicts.lock().get(&circuit) {
            Some(old) if old.stamps == stamps && old.holds() => return,
            Some(old) if old.stamps == stamps => old.failed_jobs,
            _ => 0,
        };
        let fault = self.keys.inspect(circuit).err().map(|error| format!("{error:#}"));
        let verdict = Verdict { stamps, fault: fault.clone(), time: Instant::now(), failed_jobs };
        match (self.verdicts.lock().insert(circuit, verdict).and_then(|old| old.fault), fault) {
            (None, Some(fault)) => warn!("no {circuit} can be proved here: {fault}"),
            (Some(_), None) => info!("the {circuit} key may be used again"),
            _ => {}
        }
    }

    /// Notes how a job fared with a key: with this fault, or else with a proof.
    pub fn note(&self, circuit: Circuit, fault: Option<&str>) {
        if let Some(verdict) = self.verdicts.lock().get_mut(&circuit) {
            if let (None, Some(fault)) = (&verdict.fault, fault) {
                warn!("no {circuit} can be proved here: {fault}");
            }
            verdict.failed_jobs = if fault.is_some() { verdict.failed_jobs + 1 } else { 0 };
            (verdict.fault, verdict.time) = (fault.map(Into::into), Instant::now());
        }
    }

    /// The circuits that have keys, each with what is wrong with its key.
    pub fn circuits(&self) -> Vec<(Circuit, Option<String>)> {
        let verdicts = self.verdicts.lock();
        let found = |circuit: Circuit| Some((circuit, verdicts.get(&circuit)?.fault.clone()));
        Circuit::all().filter_map(found).collect()
    }
}
