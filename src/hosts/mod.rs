//! Clients of the service that stand in for a part of a provider's own software.
//!
//! That software turns an error into a lasting loss, so trouble that can pass is waited out here.

pub mod damocles;
pub mod lotus;
pub mod readers;
mod request;
pub mod retries;
