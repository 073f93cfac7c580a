//! A timeline as rows of bars: one for each GPU, then one for each job, or for each stage of a
//! single job.

use std::{fmt, ops::Range, time::Duration};

use jiff::Timestamp;
use maud::{Markup, html};

use super::{Interval, Timeline};

const MOST_JOBS: usize = 24;

/// Each stage's letter and colour. A later one is drawn over an earlier one.
const STAGES: [(&str, char, &str); 17] = [
    ("queue", '.', "#d9dde3"),
    ("turn", ':', "#c3c9d2"),
    ("gpu_wait", '-', "#a9b1bd"),
    ("receive", 'r', "#e7c66b"),
    ("check", 'c', "#e0a03c"),
    ("store", 's', "#b8863b"),
    ("admission", 'a', "#8d6e63"),
    ("parse", 'p', "#d98a5f"),
    ("witness", 'W', "#e4632d"),
    ("key_load", 'K', "#c2407c"),
    ("gpu", 'G', "#7fb0dd"),
    ("upload", 'U', "#9a6fd0"),
    ("evaluate", 'E', "#45c0c8"),
    ("ntt", 'N', "#1b4a80"),
    ("msm", 'M', "#2f7ed0"),
    ("assemble", 'b', "#9ccc65"),
    ("verify", 'V', "#2f9e57"),
];

struct Bar<'a> {
    style: usize,
    stage: &'a Interval,
}

pub struct Waterfall<'a> {
    time: Range<u64>,
    /// The wall-clock time of millisecond 0. With it, the axis shows clock times, and not seconds since
    /// the start.
    epoch: Option<Timestamp>,
    rows: Vec<(String, Vec<Bar<'a>>)>,
}

impl<'a> From<&'a Timeline> for Waterfall<'a> {
    fn from(timeline: &'a Timeline) -> Self {
        let row = |label: String, belongs: &dyn Fn(&Interval) -> bool| {
            let bars =
                timeline.intervals.iter().filter(|stage| belongs(stage)).filter_map(|stage| {
                    Some(Bar {
                        style: STAGES.iter().position(|known| known.0 == stage.stage)?,
                        stage,
                    })
                });
            let mut bars: Vec<Bar> = bars.collect();
            bars.sort_by_key(|bar| bar.style);
            (label, bars)
        };
        let on_gpu = |worker: &str| {
            row(format!("GPU {worker}"), &|stage| {
                stage.field("worker") == Some(worker) && stage.stage != "gpu_wait"
            })
        };
        let mut rows: Vec<_> = timeline.workers().into_iter().map(on_gpu).collect();
        if timeline.intervals.windows(2).all(|pair| pair[0].job == pair[1].job) {
            rows.extend(STAGES.map(|(name, ..)| row(name.into(), &|stage| stage.stage == name)));
        } else {
            // Only the latest of the jobs that have begun get a row, since a thousand may be waiting.
            let mut jobs = Vec::new();
            for stage in timeline
                .intervals
                .iter()
                .rev()
                .filter(|stage| matches!(&*stage.stage, "witness" | "gpu"))
            {
                if jobs.len() < MOST_JOBS && !jobs.contains(&&stage.job) {
                    jobs.push(&stage.job);
                }
            }
            rows.extend(
                jobs.into_iter()
                    .rev()
                    .map(|job| row(format!("{job:.8}"), &|stage| stage.job == *job)),
            );
        }
        rows.retain(|(_, bars)| !bars.is_empty());
        Self { time: timeline.time(), epoch: None, rows }
    }
}

impl Waterfall<'_> {
    /// Labels the axis in UTC, given the time from which its milliseconds count.
    pub fn with_clock(self, epoch: Timestamp) -> Self {
        Self { epoch: Some(epoch), ..self }
    }

    /// Where a time falls, from 0 to `width`.
    fn place(&self, ms: u64, width: f64) -> f64 {
        width * (ms - self.time.start) as f64 / (self.time.end - self.time.start).max(1) as f64
    }

    fn legend(&self) -> impl Iterator<Item = (&str, char, &str)> {
        let shown = |style: usize| {
            self.rows.iter().flat_map(|(_, bars)| bars).any(|bar| bar.style == style)
        };
        (0..STAGES.len()).filter(move |&style| shown(style)).map(|style| STAGES[style])
    }

    /// The label at this share of the axis.
    fn label(&self, share: f64) -> String {
        let ms = self.time.start as f64 + share * (self.time.end - self.time.start) as f64;
        match self.epoch {
            Some(epoch) => {
                (epoch + Duration::from_millis(ms as u64)).strftime("%T%.3f").to_string()
            }
            None => format!("{:.2} s", ms / 1e3),
        }
    }

    pub fn svg(&self) -> Markup {
        const LEFT: f64 = 80.0;
        const WIDTH: f64 = 960.0;
        const ROW: usize = 20;
        const KEYS_A_ROW: usize = 10;
        let bottom = ROW * (self.rows.len() + 1);
        let height = bottom + ROW * (1 + self.legend().count().div_ceil(KEYS_A_ROW));
        html! {
            svg xmlns="http://www.w3.org/2000/svg" viewBox={ "0 0 1080 " (height) } role="img"
                aria-label="Waterfall" font-family="sans-serif" font-size="12" {
                rect width="100%" height="100%" fill="white" {}
                @for share in (0..=6).map(|tick| f64::from(tick) / 6.0) {
                    @let x = LEFT + share * WIDTH;
                    line x1=(x) x2=(x) y1=(ROW - 4) y2=(bottom) stroke="#e6e8ec" {}
                    text x=(x) y="12" text-anchor="middle" fill="#667" { (self.label(share)) }
                }
                @for (y, (label, bars)) in (ROW..).step_by(ROW).zip(&self.rows) {
                    text x="4" y=(y + 12) { (label) }
                    @for &Bar { style, stage: Interval { stage, extra, time, .. } } in bars {
                        @let [start, end] = [time.start, time.end].map(|ms| self.place(ms, WIDTH));
                        rect x=(format!("{:.1}", LEFT + start)) y=(y) height=(ROW - 5) fill=(STAGES[style].2)
                            width=(format!("{:.1}", (end - start).max(0.3))) {
                            title { (stage) " " (extra) ": " (time.end - time.start) " ms" }
                        }
                    }
                }
                @for (index, (name, _, colour)) in self.legend().enumerate() {
                    @let (x, y) = (LEFT as usize + 96 * (index % KEYS_A_ROW), bottom + 12 + ROW * (index / KEYS_A_ROW));
                    rect x=(x) y=(y) width="12" height="12" fill=(colour) {}
                    text x=(x + 16) y=(y + 10) { (name) }
                }
            }
        }
    }
}

/// Draws the waterfall for a terminal. A column shows the stage at its middle, or a shorter one if it has none.
impl fmt::Display for Waterfall<'_> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        const COLUMNS: usize = 88;
        writeln!(f, "{:11}{:44}{:>44}", "", self.label(0.0), self.label(1.0))?;
        for (label, bars) in &self.rows {
            let mut cells = [' '; COLUMNS];
            for Bar { style, stage } in bars {
                let [start, end] =
                    [stage.time.start, stage.time.end].map(|ms| self.place(ms, COLUMNS as f64));
                let (letter, first) =
                    (STAGES[*style].1, &mut cells[(start as usize).min(COLUMNS - 1)]);
                if *first == ' ' {
                    *first = letter;
                }
                cells[start.round() as usize..end.round() as usize].fill(letter);
            }
            writeln!(f, "{label:10}|{}|", String::from_iter(cells))?;
        }
        let keys: Vec<String> =
            self.legend().map(|(name, letter, _)| format!("{letter} {name}")).collect();
        keys.chunks(8).try_for_each(|keys| writeln!(f, "{:11}{}", "", keys.join("  ")))
    }
}
