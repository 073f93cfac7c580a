//! Progress on standard error.

use std::{
    io::{self, Read},
    time::{Duration, Instant},
};

use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use tracing::{info, warn};

/// How often progress is logged when there is no terminal to show a bar on.
const LOG_INTERVAL: Duration = Duration::from_secs(10);

fn styled(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the template is valid");
    ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear)
}

/// A progress bar that counts in `unit`, and shows only on a terminal.
pub fn bar(unit: &'static str) -> ProgressBar {
    styled("{bar:40} {pos}/{len} {msg} {elapsed}").with_message(unit)
}

/// A spinner, for work of unknown length.
pub fn spinner(what: &'static str) -> ProgressBar {
    let spinner = styled("{spinner} {msg} {elapsed}").with_message(what);
    spinner.enable_steady_tick(Duration::from_millis(100));
    spinner
}

/// Counts bytes: on a bar if there is a terminal, and otherwise in a line of the log now and then.
pub struct Meter {
    bar: ProgressBar,
    logged: Mutex<Instant>,
}

impl Meter {
    pub fn new(what: String, done: u64, total: Option<u64>) -> Self {
        let bar = styled("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}");
        let bar = bar.with_message(what).with_position(done);
        total.inspect(|&total| bar.set_length(total));
        bar.reset_eta();
        Self { bar, logged: Instant::now().into() }
    }

    pub fn add(&self, bytes: u64) {
        self.bar.inc(bytes);
        let mut logged = self.logged.lock();
        if logged.elapsed() >= LOG_INTERVAL && self.bar.is_hidden() {
            *logged = Instant::now();
            let total = self.bar.length().map(|total| format!(" of {}", ByteSize(total)));
            let (done, rate) = (ByteSize(self.bar.position()), ByteSize(self.bar.per_sec() as u64));
            info!("{}: {done}{} at {rate}/s", self.bar.message(), total.unwrap_or_default());
        }
    }

    pub fn rewind(&self) {
        self.bar.reset();
    }

    /// Logs a warning above the bar.
    pub fn warn(&self, text: &str) {
        self.bar.suspend(|| warn!("{text}"));
    }

    pub fn watch<R: Read>(&self, reader: R) -> impl Read + use<'_, R> {
        Watched(reader, self)
    }
}

struct Watched<'a, R>(R, &'a Meter);

impl<R: Read> Read for Watched<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.add(count as u64))
    }
}
