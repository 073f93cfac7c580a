//! Estimates when the waiting jobs will end, from the proving time of the last job of each kind.

use std::{collections::HashMap, time::Duration};

use parking_lot::Mutex;
use uuid::Uuid;

use crate::{
    filecoin::Kind,
    queue::{Class, Job},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Forecast {
    /// The job's place in the queue: 1 for the job that starts next.
    pub position: usize,
    /// The estimated time until the job ends. `None` until a job of its kind, and of each kind ahead of
    /// it, has succeeded here, and while jobs of its class are not being started.
    pub time_left: Option<Duration>,
}

/// The provers' time on the last job of each kind that succeeded.
#[derive(Default)]
pub struct ProofTimes(Mutex<HashMap<Kind, Duration>>);

impl ProofTimes {
    pub fn note(&self, job: &Job) {
        self.0.lock().insert(job.kind, Duration::from_millis(job.timings.prove_ms));
    }

    /// The mean proving time of `jobs`, given as a count for each kind. Kinds that have not been timed
    /// are left out.
    pub fn mean(&self, jobs: impl Iterator<Item = (Kind, usize)>) -> Duration {
        let times = self.0.lock();
        let timed = jobs.filter_map(|(kind, count)| Some((*times.get(&kind)?, count as u32)));
        let (sum, count) = timed.fold((Duration::ZERO, 0), |(sum, all), (time, count)| {
            (sum + time * count, all + count)
        });
        sum.checked_div(count).unwrap_or_default()
    }

    /// A forecast for each job of `line`, if `provers` share the work. `running` counts the started jobs
    /// of each kind, which are taken to be half done. No job below the class `least` starts.
    pub fn forecasts(
        &self,
        line: &[(Uuid, Kind)],
        running: impl Iterator<Item = (Kind, usize)>,
        provers: usize,
        least: Class,
    ) -> impl Iterator<Item = (Uuid, Forecast)> {
        let times = self.0.lock().clone();
        let started = running.filter(|&(_, count)| count > 0);
        let mut work: Option<Duration> =
            started.map(|(kind, count)| Some(*times.get(&kind)? * count as u32 / 2)).sum();
        (1..).zip(line).map(move |(position, (id, kind))| {
            if Class::from(*kind) < least {
                return (*id, Forecast { position, time_left: None });
            }
            work = work.zip(times.get(kind)).map(|(before, &own)| before + own);
            let time_left = work.and_then(|work| work.checked_div(provers as u32));
            (*id, Forecast { position, time_left })
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Kind::*, *};

    #[test]
    fn the_mean_goes_by_the_kinds_that_wait_and_not_by_the_last_job() {
        let times = ProofTimes::default();
        for (kind, prove_ms) in [(Porep, 6000), (WindowPost, 2000), (WinningPost, 50)] {
            let mut job = Job::blank(kind, crate::filecoin::Priority::Normal, 1);
            job.timings.prove_ms = prove_ms;
            times.note(&job);
        }
        let waiting = [(Porep, 3), (WindowPost, 1), (Snap, 9), (WinningPost, 0)];
        assert_eq!(times.mean(waiting.into_iter()), Duration::from_secs(5));
        assert_eq!(times.mean([(Snap, 9)].into_iter()), Duration::ZERO);
    }

    #[test]
    fn a_job_waits_for_the_work_before_it_if_all_of_that_is_known() {
        let times =
            [(Porep, 6), (WindowPost, 2)].map(|(kind, time)| (kind, Duration::from_secs(time)));
        let proof_times = ProofTimes(HashMap::from(times).into());
        let line = [WindowPost, Porep, Snap, Porep].map(|kind| (Uuid::nil(), kind));
        let seconds = |running: (Kind, usize), provers: usize| {
            let forecasts =
                proof_times.forecasts(&line, [running].into_iter(), provers, Class::Sealing);
            forecasts.map(|(_, forecast)| Some(forecast.time_left?.as_secs())).collect::<Vec<_>>()
        };
        assert_eq!(seconds((Porep, 2), 2), [Some(4), Some(7), None, None]);
        assert_eq!(seconds((Snap, 0), 1), [Some(2), Some(8), None, None]);
        assert_eq!(seconds((Snap, 1), 1), [None; 4]);
        assert_eq!(seconds((Porep, 1), 0), [None; 4]);

        let posts = proof_times
            .forecasts(&[line[1], line[0]], [].into_iter(), 1, Class::Window)
            .collect::<Vec<_>>();
        assert_eq!(
            [0, 1].map(|at: usize| posts[at].1.time_left),
            [None, Some(Duration::from_secs(2))]
        );
    }
}
