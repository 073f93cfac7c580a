//! Waits out trouble other than the service's, which the client waits out itself.

use std::{fmt::Display, thread, time::Duration};

use backon::{BlockingRetryable, ExponentialBuilder};
use tracing::warn;

/// Pauses that grow to a second, without end.
pub fn pauses() -> ExponentialBuilder {
    ExponentialBuilder::new()
        .with_min_delay(Duration::from_millis(50))
        .with_max_delay(Duration::from_secs(1))
        .without_max_times()
}

/// Logs a repeating failure once, and again only when its cause changes.
#[derive(Default)]
pub struct Complaint(Option<String>);

impl Complaint {
    pub fn raise(&mut self, what: &str, cause: impl Display) {
        let cause = format!("{cause:#}");
        if self.0.as_ref() != Some(&cause) {
            warn!(cause, "{what}");
        }
        self.0 = Some(cause);
    }

    /// Forgets the last failure, and returns whether there was one.
    pub fn clear(&mut self) -> bool {
        self.0.take().is_some()
    }
}

/// Repeats `work` until it succeeds. `failure` is what the log says meanwhile.
pub fn keep_trying<T, E: Display>(failure: &str, work: impl FnMut() -> Result<T, E>) -> T {
    let mut complaint = Complaint::default();
    let retry = work.retry(pauses()).notify(|error, _| complaint.raise(failure, error));
    retry.call().unwrap_or_else(|_| unreachable!("the pauses never run out"))
}

/// Starts a thread, as soon as the system allows another.
pub fn spawn(name: &str, work: impl FnOnce() + Clone + Send + 'static) {
    let start = || thread::Builder::new().name(name.into()).spawn(work.clone());
    keep_trying("cannot start a thread yet", start);
}
