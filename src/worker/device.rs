//! What a prover runs on.

use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Card, Cuda, GpuId};
use crate::backend::{Backend, cpu::Cpu};

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Device {
    Cpu {
        capacity: u64,
    },
    #[cfg(feature = "cuda")]
    Gpu {
        /// What users know it as.
        number: u32,
        /// What the driver knows it as, in a process that is not confined.
        ordinal: u32,
        id: GpuId,
        limit: Option<u64>,
        /// The provers that divide what is free among themselves.
        sharers: u64,
        /// Whether it runs the consumer cards' kernels, whatever card it is.
        consumer: bool,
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
            Self::Gpu { number, ordinal, limit, sharers, consumer, .. } => {
                let ordinal = if confined { 0 } else { ordinal };
                user.run(Cuda::new(Card::open(ordinal, number, limit, sharers, consumer)?)?)
            }
        }
    }

    /// Hides every other GPU from a process.
    pub(super) fn confine(self, command: &mut Command) {
        let only = match self {
            Self::Cpu { .. } => String::new(),
            #[cfg(feature = "cuda")]
            Self::Gpu { id, .. } => id.to_string(),
        };
        command.env("CUDA_VISIBLE_DEVICES", only);
    }

    /// For a later worker, once the first has had this capacity. By then the GPU's other provers
    /// hold their shares, so what is free is not shared again.
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables))]
    pub fn again(self, capacity: u64) -> Self {
        match self {
            #[cfg(feature = "cuda")]
            Self::Gpu { number, ordinal, id, sharers: 2.., consumer, .. } => {
                let limit = Some(Card::limit_for(capacity));
                Self::Gpu { number, ordinal, id, limit, sharers: 1, consumer }
            }
            _ => self,
        }
    }
}
