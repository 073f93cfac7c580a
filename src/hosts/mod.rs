//! Clients of the service that stand in for a part of a provider's own software.

mod service;

pub use service::{Service, Unproved};
