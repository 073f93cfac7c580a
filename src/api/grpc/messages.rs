//! The messages of `engine.proto`, which `build.rs` generates.

include!(concat!(env!("OUT_DIR"), "/cuzk.v1.rs"));

/// The file's `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/cuzk.v1.bin"));
