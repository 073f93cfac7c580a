//! The order in which jobs get memory and provers, and the ageing that lets every job finish.

use std::{
    cmp::Reverse,
    collections::VecDeque,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use jiff::Timestamp;

use super::job::Job;
use crate::filecoin::{Kind, Priority};

/// The oldest job of a tier is overdue once this many later ones have succeeded before it.
const MOST_OVERTAKEN: usize = 16;

/// Which part of the memory a job may use. Each class leaves some for the more urgent ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    Sealing,
    Window,
    Winning,
}

impl From<Kind> for Class {
    fn from(kind: Kind) -> Self {
        match kind {
            Kind::Porep | Kind::Snap => Self::Sealing,
            Kind::WindowPost => Self::Window,
            Kind::WinningPost => Self::Winning,
        }
    }
}

/// Every PoSt is ahead of all sealing, since a late PoSt costs a block or a penalty. Priorities and
/// ageing order jobs only within a tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Tier {
    Sealing,
    Post,
}

impl Class {
    pub fn tier(self) -> Tier {
        if self == Self::Sealing { Tier::Sealing } else { Tier::Post }
    }
}

/// A job's place within its tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Grade {
    Asked(Priority),
    Overdue,
    /// A critical WinningPoSt has seconds, and costs the others little.
    Winning,
}

impl Grade {
    const COUNT: u8 = Priority::Critical as u8 + 3;

    fn number(self) -> u8 {
        match self {
            Self::Asked(priority) => priority as u8,
            Self::Overdue => Self::COUNT - 2,
            Self::Winning => Self::COUNT - 1,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level {
    tier: Tier,
    grade: Grade,
}

impl Level {
    /// The level that a job starts at.
    fn of(class: Class, priority: Priority) -> Self {
        let grade = match (class, priority) {
            (Class::Winning, Priority::Critical) => Grade::Winning,
            _ => Grade::Asked(priority),
        };
        Self { tier: class.tier(), grade }
    }

    /// Whether this is the level of a critical or overdue PoSt.
    pub fn is_critical_post(self) -> bool {
        self >= Self::of(Class::Window, Priority::Critical)
    }

    /// The level as a number for workers: the higher, the more urgent.
    pub fn urgency(self) -> u8 {
        self.tier as u8 * Grade::COUNT + self.grade.number()
    }
}

/// A job's initial place within its tier, as PostgreSQL's `urgency` column holds it. The queries take the
/// tier from the `kind` column. No job starts overdue, so the column has no number for that.
pub fn stored_urgency(job: &Job) -> i16 {
    Level::of(job.kind.into(), job.priority).grade.min(Grade::Overdue).number().into()
}

struct Standing {
    class: Class,
    first_level: Level,
    deadline: Timestamp,
    arrival: i64,
    is_overdue: AtomicBool,
}

/// A job's place in the order. Clones share it, so promoting a job promotes its queued tasks.
#[derive(Clone)]
pub struct Rank(Arc<Standing>);

/// A job's sort key, least first: the highest level, then the earliest deadline, then the oldest.
pub type Order = (Reverse<Level>, Timestamp, i64);

impl Rank {
    /// `arrival` is the job's number in the store, which counts up.
    pub fn new(
        class: Class,
        priority: Priority,
        deadline: Option<Timestamp>,
        arrival: i64,
    ) -> Self {
        Self(Arc::new(Standing {
            class,
            first_level: Level::of(class, priority),
            deadline: deadline.unwrap_or(Timestamp::MAX),
            arrival,
            is_overdue: AtomicBool::new(false),
        }))
    }

    pub fn of(job: &Job, arrival: i64) -> Self {
        Self::new(job.kind.into(), job.priority, job.deadline, arrival)
    }

    /// A rank ahead of every job of `class` or a less urgent one.
    pub fn first(class: Class) -> Self {
        let rank = Self::new(class, Priority::Critical, Some(Timestamp::MIN), i64::MIN);
        rank.promote();
        rank
    }

    /// A rank behind every job, whose holder may still use the memory of `class`.
    pub fn last(class: Class) -> Self {
        Self(Arc::new(Standing {
            class,
            first_level: Level::of(Class::Sealing, Priority::Low),
            deadline: Timestamp::MAX,
            arrival: i64::MAX,
            is_overdue: AtomicBool::new(false),
        }))
    }

    pub fn class(&self) -> Class {
        self.0.class
    }

    pub fn arrival(&self) -> i64 {
        self.0.arrival
    }

    pub fn level(&self) -> Level {
        let first = self.0.first_level;
        match self.0.is_overdue.load(Relaxed) {
            true => Level { grade: first.grade.max(Grade::Overdue), ..first },
            false => first,
        }
    }

    pub fn order(&self) -> Order {
        (Reverse(self.level()), self.0.deadline, self.0.arrival)
    }

    /// Makes the job overdue.
    pub(super) fn promote(&self) {
        self.0.is_overdue.store(true, Relaxed);
    }
}

/// The arrival numbers of the latest jobs that succeeded on one replica.
#[derive(Default)]
pub struct Ageing(VecDeque<i64>);

impl Ageing {
    pub fn note_success(&mut self, arrival: i64) {
        self.0.push_front(arrival);
        self.0.truncate(MOST_OVERTAKEN);
    }

    /// The arrival number below which the oldest job is overdue. That job's own success then lowers the
    /// number, so the next oldest must be overtaken as often.
    pub fn overdue_before(&self) -> Option<i64> {
        self.0.iter().copied().min().filter(|_| self.0.len() == MOST_OVERTAKEN)
    }
}

#[cfg(test)]
mod tests {
    use super::{Class::*, Priority::*, *};

    #[test]
    fn jobs_go_by_level_then_deadline_then_age() {
        let (soon, overdue) = (Some(Timestamp::UNIX_EPOCH), Rank::new(Window, Low, None, 8));
        overdue.clone().promote();
        let ranks = [
            Rank::new(Winning, Critical, None, 9),
            overdue,
            Rank::new(Window, Critical, None, 7),
            Rank::new(Winning, High, soon, 6),
            Rank::new(Window, High, None, 4),
            Rank::new(Window, High, None, 5),
            Rank::new(Window, Low, soon, 1),
        ];
        assert!(ranks.is_sorted_by(|a, b| a.order() < b.order()));
        assert!(Rank::first(Window).order() < ranks[1].order());
        assert!(Rank::first(Winning).order() < ranks[0].order());
    }

    #[test]
    fn the_last_post_is_ahead_of_the_first_sealing() {
        let (post, sealing) = (Rank::new(Window, Low, None, i64::MAX), Rank::first(Sealing));
        assert!(post.order() < sealing.order());
        assert!(post.level().urgency() > sealing.level().urgency());
        assert!(!sealing.level().is_critical_post());
        assert!(Rank::new(Sealing, Low, None, 9).order() < Rank::last(Window).order());
    }

    #[test]
    fn the_stored_urgencies_are_those_of_the_first_format() {
        let of = |kind: Kind| {
            [Low, Normal, High, Critical].map(|asked| stored_urgency(&Job::blank(kind, asked, 1)))
        };
        assert_eq!((of(Kind::Porep), of(Kind::WinningPost)), ([0, 1, 2, 3], [0, 1, 2, 4]));
    }

    #[test]
    fn each_old_job_is_overdue_after_sixteen_later_successes() {
        let (mut ageing, mut later) = (Ageing::default(), 100..);
        for oldest in [1, 2] {
            for _ in 0..16 {
                assert!(ageing.overdue_before().is_none_or(|before| before <= oldest));
                ageing.note_success(later.next().unwrap());
            }
            assert!(ageing.overdue_before() > Some(oldest));
            ageing.note_success(oldest);
        }
    }
}
