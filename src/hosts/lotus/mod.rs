//! A remote worker of `lotus-miner` for Commit2 and ProveReplicaUpdate2.
//!
//! The worker asks the miner to connect to it. The miner then calls it over JSON-RPC, and is given a
//! call's id at once. The worker later brings the result to the miner in a call of its own.
//!
//! Three habits of the miner shape the rest:
//! - It seals a sector again after its third failed Commit2, so only a bad input gets an error.
//! - A call that is not answered fails its task until the miner restarts. So every call is taken,
//!   whatever the state of the service, the disk or the miner's own API.
//! - It keeps tasks ready for a worker, and sends one as soon as a result frees a place, without
//!   looking whether the worker is still there. So a worker that is stopping delivers nothing.

mod api_info;
mod availability;
mod call;
mod call_folder;
mod description;
mod keeper;
mod membership;
mod miner;
mod open_calls;
mod server;
mod worker;

pub use self::{
    api_info::ApiInfo, description::Description, miner::Miner, server::router, worker::Worker,
};
