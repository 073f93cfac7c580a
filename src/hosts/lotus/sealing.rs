//! Takes each call for sealing to its delivered result.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use tracing::{Span, info, info_span, warn};

use super::{
    Worker,
    call::{Call, CallError, SectorId},
    keeper::DISK_TIME,
    metrics::Ending,
    open_calls::{Request, Storage},
};
use crate::{
    client,
    filecoin::Invalid,
    hosts::retries::{keep_trying, spawn},
};

fn span_of(Call { task, sector: SectorId { miner, number }, id }: Call) -> Span {
    info_span!("call", method = task.method(), miner, sector = number, %id)
}

impl Worker {
    /// Starts on a call. A fault of its input becomes its result, since the call itself must not fail.
    ///
    /// The answer to the miner does not wait for the disk. A crash before the answer would fail this task and
    /// all that the miner has ready, whereas one before the write costs this task a single try.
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
            let (_span, start) = (span_of(call).entered(), Instant::now());
            if request.is_ok() && !worker.calls.await_storage(call, DISK_TIME) {
                warn!("the call is only in memory until the disk takes it");
            }
            let result = request.and_then(|request| worker.prove(call, &request));
            let ending = if result.is_ok() { Ending::Proved } else { Ending::Failed };
            worker.deliver(call, result);
            worker.metrics.count_call(call.task.kind(), ending, start.elapsed());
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
}
