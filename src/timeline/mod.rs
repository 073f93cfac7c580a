//! Where time goes: jobs' spans as `TIMELINE` lines, and the waterfall and report made from those lines.

mod event;
mod recorder;
mod report;
mod waterfall;

use std::ops::Range;

use self::event::{Edge, Event};
pub use self::{
    recorder::{Recorder, echo, epoch, recent_events, record_past},
    report::Report,
    waterfall::Waterfall,
};

/// A stage of a job, in milliseconds since the service started.
struct Interval {
    job: String,
    stage: String,
    extra: String,
    time: Range<u64>,
}

fn fields(extra: &str) -> impl Iterator<Item = (&str, &str)> {
    extra.split(',').filter_map(|field| field.split_once('='))
}

impl Interval {
    fn field(&self, name: &str) -> Option<&str> {
        fields(&self.extra).find(|&(found, _)| found == name).map(|(_, value)| value)
    }

    /// Whether `event` is the end of this stage. The two lines of one stage may have different fields,
    /// but no field with different values.
    fn is_ended_by(&self, event: &Event) -> bool {
        (&self.job, &self.stage) == (&event.job, &event.stage)
            && fields(&event.extra)
                .all(|(name, value)| self.field(name).is_none_or(|own| own == value))
    }

    fn overlap(&self, time: &Range<u64>) -> u64 {
        self.time.end.min(time.end).saturating_sub(self.time.start.max(time.start))
    }
}

/// The stages in a log, in order of their starts.
pub struct Timeline {
    intervals: Vec<Interval>,
}

impl Timeline {
    /// Reads a timeline from the events in a log, and skips its other lines.
    pub fn read<L: AsRef<str>>(lines: impl Iterator<Item = L>) -> Self {
        let events =
            |line: L| line.as_ref().split('\r').filter_map(Event::parse).collect::<Vec<_>>();
        Self::new(lines.flat_map(events))
    }

    /// Pairs each stage's start with its end. Events before the service's last start are skipped, and a
    /// stage that has not ended lasts until the last event.
    pub fn new(events: impl IntoIterator<Item = Event>) -> Self {
        let (mut open, mut intervals) = (Vec::<Interval>::new(), Vec::new());
        let mut all: Option<Range<u64>> = None;
        for event in events {
            let ms = event.ms;
            let Range { start, end } = *all.get_or_insert(ms..ms);
            all = Some(start.min(ms)..end.max(ms));
            let interval = |Event { job, stage, extra, .. }: Event, start: u64| Interval {
                job,
                stage,
                extra,
                time: start.min(ms)..ms,
            };
            match event.edge {
                Edge::Epoch => (open, intervals, all) = (Vec::new(), Vec::new(), None),
                Edge::Now => {}
                Edge::Start => open.push(interval(event, ms)),
                Edge::End => match open.iter().position(|started| started.is_ended_by(&event)) {
                    Some(index) => {
                        let started = open.remove(index);
                        intervals
                            .push(Interval { time: started.time.start.min(ms)..ms, ..started });
                    }
                    None => intervals.push(interval(event, start)),
                },
            }
        }
        let last = all.unwrap_or_default().end;
        intervals
            .extend(open.into_iter().map(|open| Interval { time: open.time.start..last, ..open }));
        intervals.sort_by_key(|interval| interval.time.start);
        Self { intervals }
    }

    pub fn is_empty(&self) -> bool {
        self.intervals.is_empty()
    }

    /// Keeps only the jobs whose ids start with `id`.
    pub fn keep_job(&mut self, id: &str) {
        self.intervals.retain(|interval| interval.job.starts_with(id));
    }

    /// Keeps only the last `ms` milliseconds before the last stage's end.
    pub fn keep_last(&mut self, ms: u64) {
        let start = self.time().end.saturating_sub(ms);
        self.intervals.retain(|interval| interval.time.end >= start);
        for Interval { time, .. } in &mut self.intervals {
            time.start = time.start.max(start);
        }
    }

    fn time(&self) -> Range<u64> {
        let end = self.intervals.iter().map(|interval| interval.time.end).max();
        self.intervals.first().map_or(0, |first| first.time.start)..end.unwrap_or(0)
    }

    fn workers(&self) -> Vec<&str> {
        let mut workers: Vec<&str> =
            self.intervals.iter().filter_map(|stage| stage.field("worker")).collect();
        workers.sort_by_key(|&worker| (worker.len(), worker));
        workers.dedup();
        workers
    }
}
