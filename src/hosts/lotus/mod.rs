//! A remote worker of `lotus-miner`, for Commit2, ProveReplicaUpdate2, WindowPoSt and WinningPoSt.
//!
//! The worker asks the miner to connect to it, once for each of the miner's schedulers. The miner
//! then calls it over JSON-RPC.
//!
//! A call for sealing is given its id at once, and the worker later brings the result to the miner in a
//! call of its own. Three habits of the miner shape that part:
//! - It seals a sector again after its third failed Commit2, so only a bad input gets an error.
//! - A call that is not answered fails its task until the miner restarts. So every call is taken,
//!   whatever the state of the service, the disk or the miner's own API.
//! - It keeps tasks ready for a worker, and sends one as soon as a result frees a place, without
//!   looking whether the worker is still there. So a worker that is stopping delivers nothing.
//!
//! A call for a PoSt stays open until it has its result. There the habits are:
//! - A skipped sector becomes a fault on the chain, so only its own trouble makes the worker skip one.
//! - After an error the miner starts a WindowPoSt again, and proves it itself if no worker is enabled.
//!   So trouble that lasts ends in an error, and the worker leaves until it is over.

mod agent;
mod api_info;
mod availability;
mod call;
mod call_folder;
mod description;
mod keeper;
mod membership;
mod metrics;
mod miner;
mod open_calls;
mod post_call;
mod posts;
mod reading;
mod sealing;
mod server;
mod session;
mod settings;
mod storage;
mod watcher;
mod worker;

pub use self::{
    api_info::ApiInfo,
    metrics::Families,
    server::router,
    session::{POST_PLACES, Scheduler},
    settings::{Settings, UNNAMED_MINER},
    worker::Worker,
};
