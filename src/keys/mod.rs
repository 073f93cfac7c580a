//! The key folder: which keys it holds, whether they are the network's, and how they are fetched or made.

mod aggregation;
mod digests;
pub mod fetch;
mod folder;
pub mod judge;
mod manifest;
mod pair;
mod recordings;
pub mod space;
mod states;
#[cfg(test)]
mod tests;
mod verifier;
mod watch;
mod writing;

pub use self::{
    digests::OWN_FOLDER,
    folder::{
        KeyFolder, KeyId, derive_command, derived_saving, derived_shortfall, fetch_command,
        upstream_folder, upstream_variables,
    },
    manifest::Manifest,
    states::{Audit, KeyStates},
    verifier::{REJECTED, private_folder, verdict},
    watch::WatchedKeys,
};
