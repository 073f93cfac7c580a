//! The calls for sealing whose results the miner has not taken yet, and the worker's exchanges with the miner.
//!
//! This is the record that the worker acts on. The call folder is only a copy of it for the next process.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex};

use super::call::Call;

/// How long after a result or a heartbeat the miner's next call may take to begin. The miner first
/// encodes the input, of up to 0.9 GB.
const QUIET_TIME: Duration = Duration::from_secs(5);

/// The JSON of a request to the service.
pub type Request = Arc<Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Storage {
    /// No write of the call has ended yet.
    Pending,
    Stored,
    InMemory,
}

struct Open {
    /// The request to the service. `None` for a call whose result is an error from the start.
    request: Option<Request>,
    storage: Storage,
}

#[derive(Default)]
struct Calls {
    open: HashMap<Call, Open>,
    /// The calls that have been closed, and may still have a file.
    closed: HashSet<Call>,
    /// Whether a call has been opened or closed since the folder was last compared.
    is_changed: bool,
    is_stopping: bool,
    /// The requests from the miner, and the deliveries to it, that are under way.
    exchanges: usize,
    /// When the latest event happened that a call from the miner may follow.
    last_stir: Option<Instant>,
}

impl Calls {
    fn is_quiet(&self) -> bool {
        self.exchanges == 0 && self.last_stir.is_none_or(|stir| stir.elapsed() >= QUIET_TIME)
    }
}

/// What differs between the call folder and the open calls.
#[derive(Default)]
pub struct Differences {
    pub closed: Vec<Call>,
    /// The calls whose files an earlier process left.
    pub unknown: Vec<Call>,
    pub unwritten: Vec<(Call, Request)>,
}

#[derive(Default)]
pub struct OpenCalls {
    state: Mutex<Calls>,
    changed: Condvar,
}

/// A guard that counts a request or a delivery as under way, until it is dropped.
pub struct Exchange<'a>(&'a OpenCalls);

impl Drop for Exchange<'_> {
    fn drop(&mut self) {
        self.0.state.lock().exchanges -= 1;
    }
}

impl OpenCalls {
    fn change<T>(&self, change: impl FnOnce(&mut Calls) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_all();
        result
    }

    /// Records a call as open. Returns false, and does nothing, for a call that is known already.
    pub fn open(&self, call: Call, request: Option<Request>, storage: Storage) -> bool {
        self.change(|state| {
            let is_new = !state.open.contains_key(&call) && !state.closed.contains(&call);
            if is_new {
                state.open.insert(call, Open { request, storage });
                state.is_changed = true;
            }
            is_new
        })
    }

    /// Closes a call whose result the miner has taken.
    pub fn close(&self, call: Call) {
        self.change(|state| {
            state.open.remove(&call);
            state.closed.insert(call);
            state.is_changed = true;
        });
    }

    pub fn count(&self) -> usize {
        self.state.lock().open.len()
    }

    pub fn is_open(&self, call: Call) -> bool {
        self.state.lock().open.contains_key(&call)
    }

    /// Waits for the call's first write to end, and says whether that stored it within `limit`.
    pub fn await_storage(&self, call: Call, limit: Duration) -> bool {
        let storage = |state: &Calls| state.open.get(&call).map(|open| open.storage);
        let mut state = self.state.lock();
        let is_pending = |state: &mut Calls| storage(state) == Some(Storage::Pending);
        self.changed.wait_while_for(&mut state, is_pending, limit);
        storage(&state) == Some(Storage::Stored)
    }

    pub fn set_storage(&self, call: Call, storage: Storage) {
        self.change(|state| state.open.get_mut(&call).map(|open| open.storage = storage));
    }

    /// Returns once a call has been opened or closed, or after `limit`.
    pub fn await_change(&self, limit: Duration) {
        self.changed.wait_while_for(&mut self.state.lock(), |state| !state.is_changed, limit);
    }

    /// Compares the calls with the folder's `files`. A call whose file has vanished no longer counts
    /// as stored.
    pub fn compare(&self, files: &HashSet<Call>) -> Differences {
        self.change(|Calls { open, closed, is_changed, .. }| {
            *is_changed = false;
            closed.retain(|call| files.contains(call));
            let mut found = Differences::default();
            found.closed.extend(closed.iter());
            found.unknown.extend(files.difference(closed).filter(|call| !open.contains_key(call)));
            for (&call, Open { request, storage }) in open {
                if *storage == Storage::Stored && !files.contains(&call) {
                    *storage = Storage::InMemory;
                }
                if *storage != Storage::Stored {
                    found.unwritten.extend(request.clone().map(|request| (call, request)));
                }
            }
            found
        })
    }

    /// Marks every call as only in memory, for when the folder cannot be opened or listed.
    pub fn set_all_in_memory(&self) {
        self.change(|state| {
            state.is_changed = false;
            state.open.values_mut().for_each(|open| open.storage = Storage::InMemory);
        });
    }

    /// How many calls would be lost if the process ended now.
    pub fn unstored(&self) -> usize {
        self.state.lock().open.values().filter(|open| open.storage != Storage::Stored).count()
    }

    pub fn begin_request(&self) -> Exchange<'_> {
        self.state.lock().exchanges += 1;
        Exchange(self)
    }

    /// Counts a call's delivery as under way. While the worker is stopping, this blocks for a stored
    /// call, which the next process delivers.
    pub fn begin_delivery(&self, call: Call) -> Exchange<'_> {
        let mut state = self.state.lock();
        self.changed.wait_while(&mut state, |state| {
            state.is_stopping && state.open[&call].storage == Storage::Stored
        });
        state.exchanges += 1;
        Exchange(self)
    }

    pub fn stop_delivering(&self) {
        self.state.lock().is_stopping = true;
    }

    /// Notes an event that a call from the miner may follow, so that the worker is not quiet for
    /// [`QUIET_TIME`].
    pub fn stir(&self) {
        self.state.lock().last_stir = Some(Instant::now());
    }

    /// Whether no call is arriving or about to, and no result is on its way.
    pub fn is_quiet(&self) -> bool {
        self.state.lock().is_quiet()
    }

    /// Whether the miner has every result, and is sending no further call.
    pub fn is_finished(&self) -> bool {
        let state = self.state.lock();
        state.open.is_empty() && state.is_quiet()
    }
}
