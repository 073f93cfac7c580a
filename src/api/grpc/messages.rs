//! The messages of `engine.proto`, which `build.rs` generates.

include!(concat!(env!("OUT_DIR"), "/cuzk.v1.rs"));
