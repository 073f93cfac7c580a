//! A line of the timeline: `TIMELINE,<ms>,<EVENT>,<job>,<extra>`. The stages that cuzk also has go by
//! cuzk's names, so each program's tools read the other's log.

use std::fmt;

const PREFIX: &str = "TIMELINE,";

/// The events that are not a stage's name with `_START` or `_END`.
const NAMED: [(&str, &str, Edge); 6] = [
    ("SYNTH_START", "witness", Edge::Start),
    ("SYNTH_END", "witness", Edge::End),
    ("GPU_QUEUE", "gpu_wait", Edge::Start),
    ("GPU_PICKUP", "gpu_wait", Edge::End),
    ("EPOCH", "", Edge::Epoch),
    ("NOW", "", Edge::Now),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Edge {
    Start,
    End,
    /// The service has started, and times count from here.
    Epoch,
    /// A line that only tells the time.
    Now,
}

#[derive(Clone)]
pub struct Event {
    pub ms: u64,
    pub stage: String,
    pub edge: Edge,
    pub job: String,
    /// `name=value` fields, with commas between them.
    pub extra: String,
}

impl Event {
    /// Parses a line of the timeline, skipping whatever a log collector has put before `TIMELINE,`.
    pub fn parse(line: &str) -> Option<Self> {
        let line: String = line.split_once(PREFIX)?.1.chars().filter(|c| !c.is_control()).collect();
        let mut parts = line.splitn(4, ',');
        let (ms, name) =
            (parts.next()?.parse::<u64>().ok().filter(|&ms| ms < 1 << 48)?, parts.next()?);
        let (stage, edge) =
            match (NAMED.iter().find(|named| named.0 == name), name.rsplit_once('_')) {
                (Some(&(_, stage, edge)), _) => (stage, edge),
                (_, Some((stage, "START"))) => (stage, Edge::Start),
                (_, Some((stage, "END"))) => (stage, Edge::End),
                _ => return None,
            };
        let mut text = || parts.next().unwrap_or_default().trim().to_owned();
        Some(Self { ms, stage: stage.to_lowercase(), edge, job: text(), extra: text() })
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { ms, stage, edge, job, extra } = self;
        let name = match NAMED.iter().find(|named| (named.1, named.2) == (stage, *edge)) {
            Some(named) => named.0.into(),
            None => stage.to_uppercase() + if *edge == Edge::Start { "_START" } else { "_END" },
        };
        write!(f, "{PREFIX}{ms},{name},{job},{extra}")
    }
}
