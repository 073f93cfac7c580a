//! A processor's main loop: it reads damocles's tasks, gets them proved, and writes the answers.

use std::{
    io::{self, BufRead},
    sync::Arc,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tokio_util::task::TaskTracker;
use tracing::{error, info, info_span, warn};
use uuid::Uuid;

use super::{
    pipes::{output_closed, write_line},
    post, sealing,
};
use crate::{
    client::Client,
    filecoin::{Kind, RequestBody, json},
    hosts::{
        readers::{Hangs, Limits, cores},
        retries::spawn,
    },
};

/// The time between two checks that the service is ready.
const LOOK_PERIOD: Duration = Duration::from_mins(1);
/// How many sectors are read at once, at least. Lotus reads as many.
const LEAST_PLACES: usize = 32;

/// By damocles's names.
#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Stage {
    C2,
    SnapProve,
    WindowPost,
    WinningPost,
}

impl Stage {
    fn name(self) -> String {
        self.to_possible_value().expect("no stage is hidden").get_name().into()
    }

    fn kind(self) -> Kind {
        match self {
            Self::C2 => Kind::Porep,
            Self::SnapProve => Kind::Snap,
            Self::WindowPost => Kind::WindowPost,
            Self::WinningPost => Kind::WinningPost,
        }
    }
}

pub struct Processor {
    pub stage: Stage,
    pub client: Client,
    /// How long a task waits out trouble of the service, or of this process.
    pub retry_timeout: Duration,
    /// How long a PoSt waits for sectors whose storage gives no answer.
    pub read_timeout: Duration,
    /// The miner id to give SnapDeals jobs, since their tasks name none.
    pub snap_miner_id: Option<u64>,
}

#[derive(Deserialize)]
struct Line<'a> {
    id: u64,
    #[serde(borrow)]
    task: Option<&'a RawValue>,
}

impl Processor {
    /// Works on all the tasks at once, since damocles limits their number. It returns when standard
    /// input has ended, and every task has its answer or nothing reads the answers.
    pub fn run(self) -> Result<()> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let (processor, tasks) = (Arc::new(self), TaskTracker::new());
        write_line(format_args!("{} processor ready", processor.stage.name()))
            .context("cannot write to standard output")?;
        let watcher = processor.clone();
        spawn("watcher", move || watcher.watch_service());
        for line in io::stdin().lock().split(b'\n') {
            let line = line.context("cannot read standard input")?;
            if !line.trim_ascii().is_empty() {
                let (processor, line, token) = (processor.clone(), Arc::new(line), tasks.token());
                spawn("task", move || {
                    processor.answer(&line);
                    drop(token);
                });
            }
        }
        tasks.close();
        runtime.block_on(async {
            tokio::select! {
                () = tasks.wait() => {}
                () = output_closed() => {}
            }
        });
        Ok(())
    }

    /// Logs an error every minute while the service cannot prove this stage, so that a wrong URL or
    /// token shows before a task comes. The process goes on, since the service may yet be mended, and
    /// since damocles-manager does not start without its processors, and never restarts one.
    fn watch_service(&self) {
        let (_span, kind) =
            (info_span!("processor", stage = self.stage.name()).entered(), self.stage.kind());
        let mut was_ready = false;
        loop {
            let ready =
                self.client.check_access().and_then(|()| self.client.check_ready(kind, None));
            match &ready {
                Ok(()) if was_ready => {}
                Ok(()) => info!("proofd at {} can prove a {kind}", self.client.shown_url()),
                Err(cause) => error!(cause = cause.to_string(), "no {kind} can be proved now"),
            }
            was_ready = ready.is_ok();
            thread::sleep(LOOK_PERIOD);
        }
    }

    fn answer(&self, line: &[u8]) {
        let Line { id, task } = match json::value("a line of input", line) {
            Ok(line) => line,
            Err(error) => {
                return error!(cause = error.to_string(), "a task without an id gets no answer");
            }
        };
        // All of damocles's processors write to its own log, and each one's ids start at 1.
        let _span = info_span!("task", stage = self.stage.name(), id).entered();
        let output = task.ok_or_else(|| anyhow!("the task is missing"));
        let answer = match output.and_then(|task| self.output(task.get().as_bytes())) {
            Ok(output) => {
                info!("done");
                json!({"id": id, "err_msg": null, "output": output})
            }
            Err(error) => {
                let cause = format!("{error:#}");
                warn!(cause, "failed");
                json!({"id": id, "err_msg": cause, "output": null})
            }
        };
        if let Err(error) = write_line(answer) {
            error!("cannot write the answer: {error}");
        }
    }

    fn output(&self, task: &[u8]) -> Result<Value> {
        const NAME: &str = "the task";
        let Self { retry_timeout, read_timeout, .. } = *self;
        let (places, hangs) = (LEAST_PLACES.max(cores()), Hangs::AreLeftAfter(read_timeout));
        let limits = Limits { places, hangs, retry_timeout };
        let prove = |request: RequestBody| {
            Ok(self.client.prove(&request.to_json(), Uuid::new_v4(), retry_timeout)?)
        };
        match self.stage {
            Stage::C2 => sealing::c2(json::value(NAME, task)?, prove),
            Stage::SnapProve => sealing::snap(json::value(NAME, task)?, self.snap_miner_id, prove),
            Stage::WindowPost => post::window(json::value(NAME, task)?, limits, prove),
            Stage::WinningPost => post::winning(json::value(NAME, task)?, limits, prove),
        }
    }
}
