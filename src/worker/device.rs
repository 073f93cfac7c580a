//! What a prover runs on.

use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Card, Cuda};
use crate::backend::{Backend, cpu::Cpu};

const VISIBLE: &str = "CUDA_VISIBLE_DEVICES";

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Device {
    Cpu {
        capacity: u64,
    },
    /// `number` counts the GPUs that the service can see.
    #[cfg(feature = "cuda")]
    Gpu {
        number: u32,
        limit: Option<u64>,
        sharers: u64,
    },
}

/// What to do with a back end of whichever type is picked.
pub trait WithBackend {
    fn run<B: Backend>(self, backend: B) -> Result<()>;
}

impl Device {
    /// `confined` says whether this process was started through [`Self::confine`].
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn open(self, confined: bool, user: impl WithBackend) -> Result<()> {
        match self {
            Self::Cpu { capacity } => user.run(Cpu::new(capacity)?),
            #[cfg(feature = "cuda")]
            Self::Gpu { number, limit, sharers } => {
                let ordinal = if confined { 0 } else { number };
                user.run(Cuda::new(Card::open(ordinal, number, limit, sharers)?)?)
            }
        }
    }

    /// Hides every other GPU from a process.
    pub(super) fn confine(self, command: &mut Command) {
        let only = match self {
            Self::Cpu { .. } => String::new(),
            #[cfg(feature = "cuda")]
            Self::Gpu { number, .. } => match std::env::var(VISIBLE) {
                Ok(all) => all.split(',').nth(number as usize).unwrap_or_default().trim().into(),
                Err(_) => number.to_string(),
            },
        };
        command.env(VISIBLE, only);
    }

    /// For a later worker, once the first has had this capacity. By then the GPU's other provers
    /// hold their shares, so what is free is not shared again.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn again(self, capacity: u64) -> Self {
        match self {
            #[cfg(feature = "cuda")]
            Self::Gpu { number, sharers: 2.., .. } => {
                Self::Gpu { number, limit: Some(Card::limit_for(capacity)), sharers: 1 }
            }
            _ => self,
        }
    }
}
