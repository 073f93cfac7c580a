//! Clients of the service that stand in for a part of a provider's own software.

pub mod damocles;
pub mod lotus;
mod request;
mod service;

pub use service::{Service, Unproved};
