//! The messages of `engine.proto`, which `build.rs` generates.

include!(concat!(env!("OUT_DIR"), "/cuzk.v1.rs"));

/// The encoded `FileDescriptorSet` of `engine.proto`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuzk.v1.bin"));
