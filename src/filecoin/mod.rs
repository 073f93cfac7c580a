//! Filecoin's proof kinds: their requests, witnesses and verification.

#[cfg(test)]
mod aggregation_test;
pub mod c1;
mod challenged;
mod circuit;
pub mod fields;
mod gadgets;
mod hints;
mod invalid;
pub mod json;
mod lists;
mod merkle;
mod owner;
mod parallel;
mod porep;
mod post;
mod registry;
mod remarks;
mod request;
pub mod sample;
pub mod simulator;
mod snap;
mod statement;
mod subject;
#[cfg(test)]
mod tests;

pub use challenged::{ChallengedSector, Depth};
pub use fields::miner_id;
pub use invalid::Invalid;
pub use json::unmarked;
pub use lists::{List, MOST_ITEMS};
pub use owner::Owner;
pub use registry::{Circuit, Kind, ProofType, SectorSize};
pub use remarks::{Remarks, nearest};
pub use request::{Binary, Priority, Request, RequestBody, Text};
pub use statement::Statement;
pub use subject::{MOST_REQUEST_ID_BYTES, Subject};
