//! The exchange of tasks and answers.

use std::{
    io::{self, BufRead, Write},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::{Value, json, value::RawValue};
use tracing::{error, info, info_span, warn};
use uuid::Uuid;

use super::{post, sealing};
use crate::{
    filecoin::json,
    hosts::{Service, request::Request},
};

/// By damocles's names.
#[derive(Clone, Copy, ValueEnum)]
#[value(rename_all = "snake_case")]
pub enum Stage {
    C2,
    SnapProve,
    WindowPost,
    WinningPost,
}

pub struct Processor {
    pub stage: Stage,
    pub service: Service,
    /// How long a task waits for a service that is unavailable.
    pub retry_timeout: Duration,
    /// The miner of SnapDeals' jobs, whose tasks name none.
    pub snap_miner_id: Option<u64>,
}

#[derive(Deserialize)]
struct Line<'a> {
    id: u64,
    #[serde(borrow)]
    task: Option<&'a RawValue>,
}

fn write_line(line: impl std::fmt::Display) -> io::Result<()> {
    let mut out = io::stdout().lock();
    writeln!(out, "{line}").and_then(|()| out.flush())
}

impl Processor {
    /// Works on all the tasks at once, since damocles limits their number. It returns when standard
    /// input has ended and every task has its answer.
    pub fn run(&self) -> Result<()> {
        let stage = self.stage.to_possible_value().expect("no stage is hidden");
        let stage = stage.get_name();
        write_line(format_args!("{stage} processor ready"))
            .context("cannot write to standard output")?;
        thread::scope(|scope| {
            for line in io::stdin().lock().split(b'\n') {
                let line = line.context("cannot read standard input")?;
                if !line.trim_ascii().is_empty() {
                    let task = thread::Builder::new().name("task".into());
                    task.spawn_scoped(scope, move || self.answer(stage, &line))?;
                }
            }
            Ok(())
        })
    }

    fn answer(&self, stage: &str, line: &[u8]) {
        let Line { id, task } = match json::value("a line of input", line) {
            Ok(line) => line,
            Err(error) => {
                return error!(cause = error.to_string(), "a task without an id gets no answer");
            }
        };
        // All of damocles's processors write to its own log, and each one's ids start at 1.
        let _span = info_span!("task", stage, id).entered();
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
        let prove = |request: Request| {
            let request = request.to_json();
            Ok(self.service.prove(|| Ok(&request), Uuid::new_v4(), self.retry_timeout)?)
        };
        match self.stage {
            Stage::C2 => sealing::c2(json::value(NAME, task)?, prove),
            Stage::SnapProve => sealing::snap(json::value(NAME, task)?, self.snap_miner_id, prove),
            Stage::WindowPost => post::window(json::value(NAME, task)?, prove),
            Stage::WinningPost => post::winning(json::value(NAME, task)?, prove),
        }
    }
}
