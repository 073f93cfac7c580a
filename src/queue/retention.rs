//! Which ended jobs are old enough to delete, on a clock that may be wrong.
//!
//! Ends are stamped by the store's clock. If that jumps, a cut-off of "now less the retention" would
//! delete results that nobody has fetched. So the cut-off is what the clock read a retention ago, by
//! this process's monotonic clock.

use std::{collections::VecDeque, time::Duration};

use jiff::Timestamp;

pub struct Retention {
    time: Duration,
    /// The time of the store's latest end when this process started. It stands in for earlier clock readings.
    start: Timestamp,
    /// Readings of the store's clock, each with the uptime at which it was taken, from the oldest.
    readings: VecDeque<(Duration, Timestamp)>,
}

impl Retention {
    pub fn new(time: Duration, start: Timestamp) -> Self {
        Self { time, start, readings: VecDeque::new() }
    }

    /// Records a reading of the store's clock, and returns the time before which ended jobs may be deleted.
    pub fn cut_off(&mut self, uptime: Duration, now: Timestamp) -> Timestamp {
        let earlier =
            |time: Timestamp, by: Duration| time.checked_sub(by).unwrap_or(Timestamp::MIN);
        self.readings.push_back((uptime, now));
        let is_old = |(taken, _): &(Duration, Timestamp)| uptime - *taken >= self.time;
        while self.readings.get(1).is_some_and(is_old) {
            self.readings.pop_front();
        }
        let lowest = self.readings.iter().map(|&(_, reading)| reading).min().unwrap_or(now);
        match is_old(&self.readings[0]) {
            true => lowest,
            false => lowest.min(earlier(self.start, self.time.saturating_sub(uptime))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_hours(1);

    /// The cut-off at each hour, for a retention of three. All times are in hours.
    fn cut_offs<const N: usize>(latest_end: i64, clock: [i64; N]) -> [i64; N] {
        let time = |hours: i64| Timestamp::from_second(3600 * hours).unwrap();
        let (mut retention, mut uptimes) = (Retention::new(3 * HOUR, time(latest_end)), 0..);
        clock.map(|now| {
            retention.cut_off(HOUR * uptimes.next().unwrap(), time(now)).as_second() / 3600
        })
    }

    #[test]
    fn on_a_sound_clock_it_is_a_retention_ago() {
        assert_eq!(cut_offs(50, [50, 51, 52, 53, 54, 55]), [47, 48, 49, 50, 51, 52]);
    }

    #[test]
    fn a_clock_that_is_ahead_deletes_nothing_early() {
        assert_eq!(cut_offs(50, [50, 51, 900, 901, 902, 903]), [47, 48, 49, 50, 51, 900]);
        assert_eq!(cut_offs(50, [900, 901, 902, 903]), [47, 48, 49, 900]);
    }

    #[test]
    fn ends_that_a_slow_clock_has_stamped_outlast_its_correction() {
        assert_eq!(cut_offs(50, [50, 7, 52, 53, 54, 55]), [47, 7, 7, 7, 7, 52]);
    }
}
