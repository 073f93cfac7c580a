//! A remote worker of `lotus-miner` for Commit2 and ProveReplicaUpdate2.
//!
//! The worker asks the miner to connect to it. The miner then calls it over JSON-RPC, and is given a
//! call's id at once. The worker later brings the result to the miner in a call of its own.

mod api_info;
mod call;
mod call_folder;
mod miner;
mod server;
mod worker;

pub use self::{
    api_info::ApiInfo, call_folder::CallFolder, miner::Miner, server::router, worker::Worker,
};
