//! Takes each call to its delivered result, and stops without failing one.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::{Duration, Instant},
};

use tokio::time::sleep;
use tracing::{Span, info, info_span, warn};

use super::{
    Description, Miner,
    availability::Availability,
    call::{Call, CallError, SectorId},
    keeper::DISK_TIME,
    open_calls::{OpenCalls, Request, Storage},
};
use crate::{
    client::{self, Client},
    filecoin::Invalid,
    hosts::retries::{keep_trying, spawn},
};

/// How often a wait for quiet looks at the calls.
const LOOK_PERIOD: Duration = Duration::from_millis(20);
/// How long a stop waits for the miner to fall quiet.
const STOP_TIME: Duration = Duration::from_mins(1);

pub struct Worker {
    pub(super) description: Description,
    pub(super) miner: Miner,
    pub(super) client: Client,
    pub(super) availability: Availability,
    pub(super) calls: OpenCalls,
    /// Whether every file in the call folder has been read.
    pub(super) knows_stored_calls: AtomicBool,
    /// Set by each call of `Version`.
    pub(super) was_asked_version: AtomicBool,
}

fn span_of(Call { task, sector: SectorId { miner, number }, id }: Call) -> Span {
    info_span!("call", method = task.method(), miner, sector = number, %id)
}

impl Worker {
    pub fn new(description: Description, miner: Miner, client: Client) -> Arc<Self> {
        Arc::new(Self {
            description,
            miner,
            client,
            availability: Availability::default(),
            calls: OpenCalls::default(),
            knows_stored_calls: false.into(),
            was_asked_version: false.into(),
        })
    }

    /// Starts on a call. A fault of its input becomes its result, since the call itself must not fail.
    ///
    /// The miner's answer does not wait for the disk. A crash before the answer would fail this task
    /// and all that the miner has ready, whereas one before the write costs this task a single try.
    pub(super) fn accept(self: &Arc<Self>, call: Call, request: Result<Vec<u8>, Invalid>) {
        let request = request.map(Request::new).map_err(CallError::from);
        self.calls.open(call, request.clone().ok(), Storage::Pending);
        self.calls.stir();
        self.start(call, request);
    }

    /// Takes up a call that an earlier process has stored.
    pub(super) fn resume(self: &Arc<Self>, call: Call, request: Vec<u8>) {
        let request = Request::new(request);
        if self.calls.open(call, Some(request.clone()), Storage::Stored) {
            span_of(call).in_scope(|| info!("resumed"));
            self.start(call, Ok(request));
        }
    }

    /// Ends a call whose request is lost.
    pub(super) fn give_up(self: &Arc<Self>, call: Call) {
        if self.calls.open(call, None, Storage::InMemory) {
            self.start(call, Err(CallError::lost()));
        }
    }

    fn start(self: &Arc<Self>, call: Call, request: Result<Request, CallError>) {
        let worker = self.clone();
        spawn("call", move || {
            let _span = span_of(call).entered();
            if request.is_ok() && !worker.calls.await_storage(call, DISK_TIME) {
                warn!("the call is only in memory until the disk takes it");
            }
            worker.deliver(call, request.and_then(|request| worker.prove(call, &request)));
        });
    }

    fn prove(&self, call: Call, request: &[u8]) -> Result<Vec<u8>, CallError> {
        keep_trying("waiting for the service", || {
            match self.client.prove(request, call.id, Duration::MAX) {
                Ok(proof) => Ok(Ok(proof)),
                Err(client::Error::Failure(failure)) => Ok(Err(failure.into())),
                Err(client::Error::Trouble(trouble)) => Err(trouble),
            }
        })
    }

    fn deliver(&self, call: Call, result: Result<Vec<u8>, CallError>) {
        keep_trying("the worker cannot deliver the result, and keeps trying", || {
            let _delivery = self.calls.begin_delivery(call);
            let delivered = self.miner.deliver(call, &result);
            // The miner may have taken a result whose answer was lost.
            self.calls.stir();
            delivered.map(|()| self.calls.close(call))
        });
        match result {
            Ok(_) => info!("delivered the proof"),
            Err(error) => warn!(cause = error.message, "delivered an error"),
        }
    }

    /// Returns once the miner has every result, and is sending no further call.
    pub(super) async fn wait_quiet(&self) {
        while !self.calls.is_finished() {
            sleep(LOOK_PERIOD).await;
        }
    }

    /// Turns the miner away, and returns once the process can end at no cost to a task: the miner has
    /// seen the heartbeat fail, its calls have stopped coming, and each one is stored or delivered.
    pub async fn stop(&self) {
        let was_offering = self.availability.offer().is_ok();
        self.availability.stop();
        self.calls.stop_delivering();
        if was_offering || self.availability.is_counted_on() {
            self.calls.stir();
        }
        match self.calls.unstored() {
            0 => info!("stopping, once the miner's calls have stopped coming"),
            count => {
                warn!("stopping, once {count} calls that are only in memory have their results")
            }
        }
        let is_left_alone = || !self.availability.is_counted_on() && self.calls.is_quiet();
        let mut last_unstored = Instant::now();
        loop {
            if self.calls.unstored() > 0 {
                last_unstored = Instant::now();
            } else if is_left_alone() || last_unstored.elapsed() > STOP_TIME {
                return;
            }
            sleep(LOOK_PERIOD).await;
        }
    }
}
