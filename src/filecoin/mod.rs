//! Filecoin's proof kinds: their requests, witnesses, keys and verification.

pub mod c1;
mod circuit;
mod digests;
pub mod fields;
#[cfg(test)]
mod fuzz;
mod gadgets;
mod invalid;
pub mod inventory;
mod keys;
mod lists;
mod manifest;
mod merkle;
mod owner;
mod porep;
mod post;
mod recordings;
mod registry;
mod request;
pub mod sample;
mod snap;
mod statement;
#[cfg(test)]
mod tests;

pub use circuit::Circuit;
pub use fields::{miner_id, unmarked};
pub use invalid::Invalid;
pub use keys::{KeyFolder, KeyId};
pub use lists::MOST_ITEMS;
pub use manifest::Manifest;
pub use owner::Owner;
pub use registry::{Kind, ProofType, SectorSize};
pub use request::{Priority, Request, RequestBody, Text};
pub use statement::Statement;
