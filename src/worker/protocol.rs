//! What the service and a worker say to each other. Both are one program, so it has no versions.

use std::{ffi::OsString, time::Duration};

use blstrs::G1Projective;
use serde::{Deserialize, Serialize};

use super::Device;
use crate::{
    backend::Memory,
    groth16::{Header, Lap, Need, Sums},
    health::Fault,
    keys::KeyId,
    r1cs::Shape,
};

/// The first message. The worker answers with its [`State`], or with a [`StartError`].
#[derive(Deserialize, Serialize)]
pub struct Setup {
    pub device: Device,
    pub dev_params: bool,
    pub params_dir: OsString,
    pub data_dir: OsString,
    /// Whether this prover has had a worker before.
    pub is_restart: bool,
    #[cfg(feature = "fault-injection")]
    pub injected: super::Injected,
}

#[derive(Deserialize, Serialize)]
pub enum StartError {
    /// Other programs hold the memory that opening the device takes.
    NoRoom(String),
    Broken(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Step {
    /// The MSMs over A, B and L, for a batch of partitions.
    Sums,
    /// One partition's quotient, and its MSM over H.
    Quotient,
}

/// A witness whose file comes with the message. Later witnesses have higher ids.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Sent {
    pub id: u64,
    pub shape: Shape,
}

/// Each call is sent with a number, which its [`Message`]s repeat. Calls run side by side.
#[derive(Deserialize, Serialize)]
pub enum Call {
    /// Reads a key that is not loaded into at most `room` bytes. With `generate`, a missing
    /// development key is made first.
    Load { key: KeyId, need: Need, room: u64, generate: bool },
    /// Frees a key that no call uses.
    Evict(KeyId),
    /// It stands still while a call of a higher `urgency` computes.
    Prove { step: Step, key: KeyId, witnesses: Vec<Sent>, urgency: u8 },
    /// The witnesses of the step that is likely to follow the `Prove` of the same number, for that
    /// to load if it still runs. It has no answer.
    Ahead(Vec<Sent>),
}

/// How a key was loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Residency {
    /// The device memory that the key takes, its working memory included.
    pub bytes: u64,
    /// Whether some of its points are not resident.
    pub streams: bool,
    /// Whether it makes sums and a quotient at once.
    pub has_side_lane: bool,
}

#[derive(PartialEq, Deserialize, Serialize)]
pub enum Answer {
    Loaded(Residency),
    Evicted,
    Sums(Box<Header>, Vec<Sums>),
    Quotient(G1Projective),
}

#[derive(Deserialize, Serialize)]
pub enum CallError {
    /// The fault of a key or of the host, with which another worker would do no better.
    Fault(Fault),
    /// Other programs hold memory that the call needs. The worker is none the worse.
    NoRoom(String),
    /// The worker must be replaced.
    Broken(String),
}

#[derive(Default, Deserialize, Serialize)]
pub struct State {
    pub name: String,
    pub memory: Memory,
    /// The bytes copied to the device. This and `busy` count from the worker's start.
    pub uploaded_bytes: u64,
    pub busy: Duration,
}

pub type Outcome = Result<(Answer, Vec<Lap>), CallError>;

#[derive(Deserialize, Serialize)]
pub struct Message {
    /// Calls count from 1. With 0, the message only brings the state.
    pub call: u64,
    /// `None` says that the call goes on, as fast as its key can be read.
    pub outcome: Option<Outcome>,
    pub state: State,
}
