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

use super::{class::Class, job::Job};
use crate::filecoin::Priority;

/// The oldest PoSt, or the oldest sealing job, is overdue once this many later ones have succeeded before it.
const MOST_OVERTAKEN: usize = 16;

/// How urgent a job is: the higher, the more. From the least, these are sealing's four priorities, overdue
/// sealing, the PoSts' four priorities, an overdue PoSt, and a critical WinningPoSt. So no priority and no age
/// puts sealing ahead of a PoSt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Urgency(pub u8);

impl Urgency {
    /// An overdue job's distance above a job of low priority.
    const OVERDUE: u8 = Priority::Critical as u8 + 1;
    const LOW_POST: u8 = Self::OVERDUE + 1;
    /// A critical WinningPoSt has seconds, and costs the others little.
    const HIGHEST: Self = Self(Self::LOW_POST + Self::OVERDUE + 1);

    /// The number that a job of this class has at low priority.
    fn base(class: Class) -> u8 {
        if class.is_post() { Self::LOW_POST } else { 0 }
    }

    /// The urgency that a job starts with.
    fn of(class: Class, priority: Priority) -> Self {
        match (class, priority) {
            (Class::Winning, Priority::Critical) => Self::HIGHEST,
            _ => Self(Self::base(class) + priority as u8),
        }
    }

    /// Whether this is the urgency of a critical or overdue PoSt.
    pub fn is_critical_post(self) -> bool {
        self >= Self::of(Class::Window, Priority::Critical)
    }
}

/// A job's initial urgency, as PostgreSQL's `urgency` column holds it. The queries tell PoSts from sealing by
/// the `kind` column, so each counts from zero. No job starts overdue, so the column has no number for that.
pub fn stored_urgency(job: &Job) -> i16 {
    let class = job.kind.into();
    (Urgency::of(class, job.priority).0 - Urgency::base(class)).min(Urgency::OVERDUE).into()
}

struct Standing {
    class: Class,
    initial_urgency: Urgency,
    deadline: Timestamp,
    arrival: i64,
    is_overdue: AtomicBool,
}

/// A job's place in the order. Clones share it, so promoting a job promotes its queued tasks.
#[derive(Clone)]
pub struct Rank(Arc<Standing>);

/// A job's sort key, least first: the highest urgency, then the earliest deadline, then the oldest.
pub type Order = (Reverse<Urgency>, Timestamp, i64);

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
            initial_urgency: Urgency::of(class, priority),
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
            initial_urgency: Urgency::of(Class::Sealing, Priority::Low),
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

    pub fn urgency(&self) -> Urgency {
        let Standing { class, initial_urgency, ref is_overdue, .. } = *self.0;
        match is_overdue.load(Relaxed) {
            true => initial_urgency.max(Urgency(Urgency::base(class) + Urgency::OVERDUE)),
            false => initial_urgency,
        }
    }

    pub fn order(&self) -> Order {
        (Reverse(self.urgency()), self.0.deadline, self.0.arrival)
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
    use crate::filecoin::Kind;

    #[test]
    fn jobs_go_by_urgency_then_deadline_then_age() {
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
        assert!(post.urgency() > sealing.urgency());
        assert!(!sealing.urgency().is_critical_post());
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
