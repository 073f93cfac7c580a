//! `proofd timeline`

use std::{
    fs,
    io::{self, BufRead, BufReader},
    path::{Path, PathBuf},
    time::Duration,
};

use anyhow::{Context, Result, ensure};

use super::{client::Remote, input, output};
use crate::{
    exit::Exit,
    queue::ms,
    timeline::{Report, Timeline, Waterfall},
    values::duration,
};

#[derive(clap::Args)]
pub struct Args {
    /// A log of `serve --timeline`, or of cuzk; - for standard input [default: the service's recent lines]
    file: Option<PathBuf>,

    #[command(flatten)]
    remote: Remote,

    /// Show one job, stage by stage. The start of its id is enough
    #[arg(long, value_name = "ID")]
    job: Option<String>,

    /// Show only this much, up to the last stage's end, such as 90s
    #[arg(long, value_name = "TIME", value_parser = duration)]
    last: Option<Duration>,

    /// Also draw the waterfall into this file
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,

    /// Print the report as JSON, with every gap
    #[arg(long, conflicts_with = "job")]
    json: bool,
}

fn read_log(path: &Path) -> io::Result<Timeline> {
    let mut error = Ok(());
    let lines = BufReader::new(input::open(path)?)
        .split(b'\n')
        .map_while(|line| line.map_err(|cause| error = Err(cause)).ok());
    let timeline = Timeline::read(lines.map(|line| String::from_utf8_lossy(&line).into_owned()));
    error.map(|()| timeline)
}

impl Args {
    pub fn run(self) -> Result<()> {
        let mut timeline = match &self.file {
            Some(path) => {
                let log = read_log(path).with_context(|| format!("cannot read {}", path.display()));
                log.map_err(|error| Exit::Input.with(error))?
            }
            None => Timeline::read(self.remote.client()?.timeline()?.lines()),
        };
        ensure!(
            !timeline.is_empty(),
            "there are no TIMELINE lines of any job; a log has them with `serve --timeline`"
        );
        if let Some(job) = &self.job {
            timeline.keep_job(&job.trim().to_lowercase());
            ensure!(!timeline.is_empty(), "there are no lines of job {job}");
        }
        if let Some(last) = self.last {
            timeline.keep_last(ms(last));
        }
        let (waterfall, report) = (Waterfall::from(&timeline), Report::from(&timeline));
        if let Some(path) = &self.svg {
            fs::write(path, waterfall.svg().0)
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        match self.json {
            true => output::json(&report),
            // Without the other jobs' tasks, the gaps mean nothing.
            false if self.job.is_some() => output::bytes(waterfall.to_string().as_bytes()),
            false => output::bytes(format!("{waterfall}\n{report}").as_bytes()),
        }
    }
}
