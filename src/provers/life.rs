//! A prover's life cycle. [`Life::step`] is a function of its arguments alone.

use std::time::{Duration, Instant};

use super::health::FIRST_REST;

/// How long a killed worker may take to exit. A driver frees even the largest card's memory well within this.
const STOP_LIMIT: Duration = Duration::from_secs(10);
/// The pause between attempts to start a worker on a device whose memory other programs hold.
const ROOM_PAUSE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Life {
    /// A new worker opens the device.
    Starting,
    /// The worker found no memory to open the device with, and another is to try soon.
    AwaitingRoom,
    Serving,
    /// The worker has been killed, and holds the device's memory until it has gone. `rest` is how
    /// long the prover is then set aside.
    Stopping {
        rest: Option<Duration>,
    },
    /// The killed worker does not exit, as when its GPU has fallen off the bus.
    Stuck {
        rest: Option<Duration>,
    },
    /// The prover has failed too often, and has no worker for this long.
    SetAside {
        rest: Duration,
    },
    /// An operator has taken the prover out, and it has no worker.
    Paused,
}

/// What has become of the worker since the last step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    Nothing,
    Started,
    /// Other programs hold the memory that the worker needs to start.
    NoRoom,
    /// The worker cannot start, or has died, hung or broken.
    Lost,
    /// The worker's process has exited.
    Gone,
}

/// The inputs of [`Life::step`] other than the event.
#[derive(Clone, Copy, Default)]
pub struct Facts {
    /// How long the prover has been in its state.
    pub elapsed: Duration,
    pub pause_is_asked: bool,
    pub has_calls: bool,
    /// How long the prover's new strikes would set it aside, if at all.
    pub rest: Option<Duration>,
    /// Whether a PoSt waits that no prover in service can take.
    pub post_waits: bool,
    /// Whether the worker has been too slow to leave its GPU to another program's PoSt. It is then killed
    /// and started again, which counts against neither the prover nor its job.
    pub is_in_the_way: bool,
}

impl Life {
    pub fn step(self, event: Event, facts: Facts) -> Self {
        let Facts { elapsed, pause_is_asked, has_calls, rest, post_waits, is_in_the_way } = facts;
        match (self, event) {
            (Self::Starting | Self::Serving, Event::Lost) => Self::Stopping { rest },
            (Self::Starting | Self::Serving, _) if pause_is_asked && !has_calls => {
                Self::Stopping { rest: None }
            }
            (Self::Starting, Event::Started) => Self::Serving,
            (Self::Starting, Event::NoRoom) => Self::AwaitingRoom,
            (Self::AwaitingRoom, _) if elapsed >= ROOM_PAUSE => Self::Stopping { rest: None },
            (Self::Serving, _) if rest.is_some() && !pause_is_asked => Self::Stopping { rest },
            (Self::Serving, _) if is_in_the_way => Self::Stopping { rest: None },
            (Self::Stopping { rest: earlier } | Self::Stuck { rest: earlier }, Event::Gone) => {
                match (pause_is_asked, earlier) {
                    (true, _) => Self::Paused,
                    (false, Some(rest)) => Self::SetAside { rest },
                    (false, None) => Self::Starting,
                }
            }
            (Self::Stopping { rest }, _) if elapsed >= STOP_LIMIT => Self::Stuck { rest },
            (Self::SetAside { .. }, _) if pause_is_asked => Self::Paused,
            // For a PoSt, a prover that may fail is better than none.
            (Self::SetAside { rest }, _)
                if elapsed >= if post_waits { FIRST_REST } else { rest } =>
            {
                Self::Starting
            }
            (Self::Paused, _) if !pause_is_asked => Self::Starting,
            _ => self,
        }
    }

    /// Since when a prover that enters this state has been trying in vain to start a worker. `before` is
    /// the value for its previous state.
    pub fn trying_since(self, before: Option<Instant>, now: Instant) -> Option<Instant> {
        match self {
            Self::AwaitingRoom | Self::Serving | Self::Paused => None,
            Self::Starting | Self::Stuck { .. } => before.or(Some(now)),
            Self::Stopping { .. } | Self::SetAside { .. } => before,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{Event::*, Life::*, *};

    const REST: Duration = Duration::from_secs(80);
    const RESTARTING: Life = Stopping { rest: None };

    fn after(seconds: u64) -> Facts {
        Facts { elapsed: Duration::from_secs(seconds), ..Facts::default() }
    }

    fn walk<const N: usize>(mut life: Life, steps: [(Event, Facts); N]) -> [Life; N] {
        steps.map(|(event, facts)| {
            life = life.step(event, facts);
            life
        })
    }

    #[test]
    fn a_lost_worker_is_replaced_once_it_has_gone() {
        let steps = [Started, Nothing, Lost, Nothing, Gone, Lost].map(|event| (event, after(1)));
        let lives = [Serving, Serving, RESTARTING, RESTARTING, Starting, RESTARTING];
        assert_eq!(walk(Starting, steps), lives);
    }

    #[test]
    fn a_full_device_is_tried_every_second_and_a_worker_in_the_way_is_replaced() {
        let in_the_way = Facts { is_in_the_way: true, has_calls: true, ..after(0) };
        let steps = [
            (NoRoom, after(0)),
            (Nothing, after(0)),
            (Nothing, after(1)),
            (Gone, after(0)),
            (Started, after(0)),
            (Nothing, in_the_way),
        ];
        assert_eq!(
            walk(Starting, steps),
            [AwaitingRoom, AwaitingRoom, RESTARTING, Starting, Serving, RESTARTING]
        );
    }

    #[test]
    fn strikes_set_a_prover_aside_whether_or_not_its_worker_lives() {
        let struck = Facts { rest: Some(REST), has_calls: true, ..after(0) };
        for (life, event) in [(Serving, Nothing), (Serving, Lost), (Starting, Lost)] {
            let steps =
                [(event, struck), (Gone, after(0)), (Nothing, after(79)), (Nothing, after(80))];
            let aside = SetAside { rest: REST };
            assert_eq!(walk(life, steps), [Stopping { rest: Some(REST) }, aside, aside, Starting]);
        }
    }

    #[test]
    fn a_waiting_post_shortens_the_rest_to_the_first_one() {
        let (aside, wanted) =
            (SetAside { rest: REST }, |at| Facts { post_waits: true, ..after(at) });
        assert_eq!(walk(aside, [(Nothing, wanted(9)), (Nothing, wanted(10))]), [aside, Starting]);
    }

    #[test]
    fn a_worker_that_does_not_go_is_waited_for_and_its_rest_is_kept() {
        let rest = Some(REST);
        let steps = [(Nothing, after(10)), (Nothing, after(9999)), (Gone, after(0))];
        let lives = [Stuck { rest }, Stuck { rest }, SetAside { rest: REST }];
        assert_eq!(walk(Stopping { rest }, steps), lives);
    }

    #[test]
    fn a_pause_waits_for_the_calls_and_ends_any_other_state() {
        let asked = Facts { pause_is_asked: true, ..after(0) };
        let busy = Facts { has_calls: true, rest: Some(REST), ..asked };
        let steps = [
            (Nothing, busy),
            (Nothing, asked),
            (Gone, asked),
            (Nothing, asked),
            (Nothing, after(0)),
        ];
        assert_eq!(walk(Serving, steps), [Serving, RESTARTING, Paused, Paused, Starting]);
        assert_eq!(Starting.step(Nothing, asked), RESTARTING);
        assert_eq!(SetAside { rest: REST }.step(Nothing, asked), Paused);
        assert_eq!(Stuck { rest: Some(REST) }.step(Gone, asked), Paused);
    }

    #[test]
    fn only_starts_that_fail_count_as_trying_in_vain() {
        let (first, aside) = (Instant::now(), SetAside { rest: REST });
        let since = |lives: &[Life]| {
            let times = (0..).map(|seconds| first + Duration::from_secs(seconds));
            lives.iter().zip(times).fold(None, |before, (life, now)| life.trying_since(before, now))
        };
        assert_eq!(since(&[Starting, RESTARTING, aside, Starting]), Some(first));
        assert_eq!(since(&[Stuck { rest: None }, Starting]), Some(first));
        assert_eq!(since(&[Starting, Serving, RESTARTING, aside]), None);
        assert_eq!(since(&[Starting, RESTARTING, Paused]), None);
        assert_eq!(since(&[Starting, AwaitingRoom, RESTARTING]), None);
    }
}
