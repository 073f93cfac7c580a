//! Makes the lanes of one device stand still while a more urgent one computes.
//!
//! A stream's priority is not enough. The kernels that add points keep every multiprocessor for tens
//! of milliseconds, and an urgent task would wait that long before each of its hundreds of kernels.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

/// How long a lane still counts after its turn, so that nothing slips in between a job's two tasks.
const LINGER: Duration = Duration::from_millis(2);

struct Turns {
    /// The urgency of each lane that is computing.
    computing: Vec<u8>,
    /// The urgency of the last turn that ended, and when it did.
    last: (u8, Instant),
    /// How long any lane had computed at `counted`.
    busy: Duration,
    counted: Instant,
}

impl Turns {
    fn count(&mut self) -> Duration {
        let now = Instant::now();
        if !self.computing.is_empty() {
            self.busy += now - self.counted;
        }
        self.counted = now;
        self.busy
    }
}

/// One lane's part in its device's turns.
pub struct Pacer {
    device: Arc<(Mutex<Turns>, Condvar)>,
    urgency: AtomicU8,
}

/// A lane computes while it has one.
pub struct Turn<'a> {
    pacer: &'a Pacer,
    progress: &'a (dyn Fn() + Sync),
}

impl Default for Pacer {
    fn default() -> Self {
        let now = Instant::now();
        let turns =
            Turns { computing: Vec::new(), last: (0, now), busy: Duration::ZERO, counted: now };
        Self { device: Arc::new((turns.into(), Condvar::new())), urgency: AtomicU8::new(0) }
    }
}

impl Pacer {
    /// For another lane of the same device.
    pub fn sibling(&self) -> Self {
        Self { device: self.device.clone(), urgency: AtomicU8::new(0) }
    }

    /// How long any lane of the device has computed.
    pub fn busy(&self) -> Duration {
        self.device.0.lock().count()
    }

    /// `progress` is called each time that the lane comes back from [`Turn::aside`].
    pub fn turn<'a>(&'a self, urgency: u8, progress: &'a (dyn Fn() + Sync)) -> Turn<'a> {
        self.urgency.store(urgency, Relaxed);
        self.enter();
        Turn { pacer: self, progress }
    }

    /// Returns once no more urgent lane is computing.
    pub fn give_way(&self) {
        let (own, mut turns) = (self.urgency.load(Relaxed), self.device.0.lock());
        loop {
            let (last, ended) = turns.last;
            if turns.computing.iter().any(|&other| other > own) {
                self.device.1.wait(&mut turns);
            } else if last > own && ended.elapsed() < LINGER {
                self.device.1.wait_until(&mut turns, ended + LINGER);
            } else {
                return;
            }
        }
    }

    fn enter(&self) {
        let mut turns = self.device.0.lock();
        turns.count();
        turns.computing.push(self.urgency.load(Relaxed));
    }

    fn leave(&self) {
        let (own, mut turns) = (self.urgency.load(Relaxed), self.device.0.lock());
        turns.count();
        let place = turns.computing.iter().position(|&urgency| urgency == own);
        turns.computing.swap_remove(place.expect("a lane has one turn at a time"));
        turns.last = (own, Instant::now());
        self.device.1.notify_all();
    }
}

impl Turn<'_> {
    /// Leaves the device to the other lanes during a wait, as for a disk.
    pub fn aside<T>(&self, wait: impl FnOnce() -> T) -> T {
        self.pacer.leave();
        let value = wait();
        self.pacer.enter();
        (self.progress)();
        value
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.pacer.leave();
    }
}

#[cfg(test)]
mod tests {
    use std::{sync::mpsc, thread};

    use super::*;

    #[test]
    fn a_lane_gives_way_only_while_a_more_urgent_one_computes() {
        let urgent = Pacer::default();
        let (equal, lesser) = (urgent.sibling(), urgent.sibling());
        let turn = urgent.turn(2, &|| ());
        drop((equal.turn(2, &|| ()), equal.give_way()));

        let (report, reports) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                let _turn = lesser.turn(1, &|| ());
                lesser.give_way();
                report.send(()).unwrap();
            });
            assert!(reports.recv_timeout(Duration::from_millis(50)).is_err());
            turn.aside(|| reports.recv().unwrap());
        });
        drop(turn);
        let busy = urgent.busy();
        assert!(busy >= Duration::from_millis(50) && urgent.busy() == busy);
    }
}
