//! What the service and a worker say to each other. Both are one program, so it has no versions.

use std::ffi::OsString;

use blstrs::G1Projective;
use serde::{Deserialize, Serialize};

use super::Device;
use crate::{
    filecoin::KeyId,
    groth16::{Header, Lap, Sums},
    r1cs::Shape,
    store::Failure,
};

/// The first message. The worker answers with its [`State`], or with why it cannot start.
#[derive(Deserialize, Serialize)]
pub struct Setup {
    pub device: Device,
    pub params_dir: OsString,
    pub dev_params: bool,
    pub data_dir: OsString,
    /// Makes every answer wrong, as a faulty GPU might.
    pub wrong_points: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
pub enum Step {
    /// For a batch of partitions.
    Sums,
    /// For one partition.
    Quotient,
}

/// A witness whose file comes with the message. Later witnesses have higher ids.
#[derive(Clone, Copy, Deserialize, Serialize)]
pub struct Sent {
    pub id: u64,
    pub shape: Shape,
}

#[derive(Deserialize, Serialize)]
pub enum Call {
    /// Reads a key, afresh if it is resident, with room for this many bytes of witnesses.
    Load {
        key: KeyId,
        witness_bytes: u64,
    },
    Evict(KeyId),
    /// The step is for the first `own` witnesses. The others are the next step's, to load
    /// meanwhile. At most `slots` are kept.
    Prove {
        step: Step,
        key: KeyId,
        witnesses: Vec<Sent>,
        own: usize,
        slots: usize,
    },
}

#[derive(PartialEq, Deserialize, Serialize)]
pub enum Answer {
    Done,
    Sums(Box<Header>, Vec<Sums>),
    Quotient(G1Projective),
}

#[derive(Deserialize, Serialize)]
pub enum Trouble {
    /// Another worker would do no better.
    Failed(Failure),
    /// The worker must be replaced.
    Fault(String),
}

#[derive(Deserialize, Serialize)]
pub struct State {
    pub name: String,
    pub capacity_bytes: u64,
    pub reserved_bytes: u64,
    pub device_used_bytes: Option<u64>,
    pub uploaded_bytes: u64,
    /// With the bytes that each takes.
    pub keys: Vec<(KeyId, u64)>,
}

#[derive(Deserialize, Serialize)]
pub struct Reply {
    pub outcome: Result<(Answer, Vec<Lap>), Trouble>,
    pub state: State,
}
