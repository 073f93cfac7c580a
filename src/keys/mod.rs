//! The folder of keys: what it holds, whether that is the network's, and how it is filled.

mod digests;
pub mod fetch;
mod folder;
mod health;
pub mod inventory;
mod manifest;
mod recordings;
mod verifier;

pub use self::{
    digests::OWN_FOLDER,
    folder::{KeyFolder, KeyId, fetch_command, upstream_folder, upstream_variables},
    health::KeyHealth,
    manifest::Manifest,
};
