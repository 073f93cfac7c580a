//! Calls to a disk that may hang.
//!
//! A thread that is stuck in the kernel cannot be stopped, only left behind. So each disk has a few
//! threads of its own, and while a call is past its time limit the others fail at once.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use anyhow::Result;
use parking_lot::Mutex;
use tokio::{
    runtime::{Builder, Runtime},
    sync::Semaphore,
    time::sleep,
};

use super::{Dependency, Fault, Health};

const THREADS: usize = 16;
/// A call that moves many bytes gets the time that they take at this rate, besides the limit.
const LEAST_BYTES_PER_SECOND: u64 = 4 << 20;
const LOOK_PERIOD: Duration = Duration::from_millis(100);

pub struct Disk {
    dependency: Dependency,
    /// How long a call that moves few bytes may take.
    limit: Duration,
    /// A runtime of which only the pool of blocking threads is used. `None` once the disk is dropped.
    pool: Option<Runtime>,
    idle_threads: Arc<Semaphore>,
    /// The start and the time limit of each call that runs.
    running: Mutex<HashMap<u64, (Instant, Duration)>>,
    calls_made: AtomicU64,
    /// What the last probe found.
    probed: Health,
}

/// A call's entry in [`Disk::running`].
struct Running(Arc<Disk>, u64);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.running.lock().remove(&self.1);
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        self.pool.take().into_iter().for_each(Runtime::shutdown_background);
    }
}

impl Disk {
    pub fn new(dependency: Dependency, limit: Duration) -> Result<Arc<Self>> {
        let mut pool = Builder::new_current_thread();
        Ok(Arc::new(Self {
            dependency,
            limit,
            pool: Some(pool.max_blocking_threads(THREADS).thread_name("disk").build()?),
            idle_threads: Semaphore::new(THREADS).into(),
            running: Mutex::default(),
            calls_made: AtomicU64::new(0),
            probed: Health::default(),
        }))
    }

    fn pool(&self) -> &Runtime {
        self.pool.as_ref().expect("only its drop takes it")
    }

    /// The disk's fault, if it has one: a call that hangs, or else what the last probe found.
    pub fn fault(&self) -> Option<Fault> {
        self.hang().or_else(|| self.probed.fault())
    }

    /// The disk's fault while any call is past its time limit.
    pub fn hang(&self) -> Option<Fault> {
        let running = self.running.lock();
        let (_, limit) = running.values().find(|(start, limit)| start.elapsed() > *limit)?;
        Some(self.dependency.fault(format_args!("its disk gave no answer in {limit:.0?}")))
    }

    async fn hangs(&self) -> Fault {
        loop {
            if let Some(fault) = self.hang() {
                return fault;
            }
            sleep(LOOK_PERIOD).await;
        }
    }

    /// Runs `work`, which reads or writes about `bytes`, on one of the disk's threads. Work that has
    /// been given up for a hang may still take effect.
    pub async fn call<T: Send + 'static>(
        self: &Arc<Self>,
        bytes: u64,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T, Fault> {
        let call = async {
            let thread = self.idle_threads.clone().acquire_owned().await?;
            let running = Running(self.clone(), self.calls_made.fetch_add(1, Relaxed));
            let limit = self.limit + Duration::from_secs(bytes / LEAST_BYTES_PER_SECOND);
            self.running.lock().insert(running.1, (Instant::now(), limit));
            let run = move || {
                let _until_it_returns = (thread, running);
                work()
            };
            self.pool().spawn_blocking(run).await?
        };
        tokio::select! {
            biased;
            fault = self.hangs() => Err(fault),
            done = call => done.map_err(|error| self.dependency.fault(error)),
        }
    }

    /// Runs a call, and keeps its outcome as the disk's state until the next probe.
    pub async fn probe(self: &Arc<Self>, work: impl FnOnce() -> Result<()> + Send + 'static) {
        self.probed.set(self.call(0, work).await.err());
    }

    /// Drops a value that closes or removes a file on one of the disk's threads, without waiting.
    pub fn discard(&self, value: impl Send + 'static) {
        self.pool().spawn_blocking(move || drop(value));
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use anyhow::bail;

    use super::*;

    #[tokio::test]
    async fn a_hang_fails_every_call_until_its_own_returns() {
        let disk = Disk::new(Dependency::DataDisk, Duration::from_millis(300)).unwrap();
        let (mend, mended) = mpsc::channel::<()>();
        let fault = disk.call(0, move || Ok(mended.recv())).await.unwrap_err();
        assert!(fault.detail.ends_with("gave no answer in 300ms"), "{fault}");
        assert_eq!(disk.call(0, || Ok(())).await, Err(fault.clone()));
        assert_eq!(disk.fault(), Some(fault));

        drop(mend);
        while disk.fault().is_some() {
            sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(disk.call(1 << 30, || Ok(7)).await, Ok(7));
    }

    #[tokio::test]
    async fn only_a_probes_error_is_the_disks_state() {
        let disk = Disk::new(Dependency::KeyDisk, Duration::from_hours(1)).unwrap();
        assert!(disk.call::<()>(0, || bail!("one file")).await.is_err() && disk.fault().is_none());
        disk.probe(|| bail!("all files")).await;
        assert_eq!(disk.fault(), Some(Dependency::KeyDisk.fault("all files")));
        disk.probe(|| Ok(())).await;
        assert_eq!(disk.fault(), None);
    }
}
