//! What a prover runs on.

use std::process::Command;

use anyhow::Result;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Allotment, Card, Cuda, GpuId};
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
        allotment: Allotment,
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
            Self::Gpu { number, ordinal, allotment, consumer, .. } => {
                let ordinal = if confined { 0 } else { ordinal };
                user.run(Cuda::new(Card::open(ordinal, number, allotment, consumer)?)?)
            }
        }
    }

    /// The name that `--backend` has for it.
    pub fn backend(self) -> &'static str {
        if matches!(self, Self::Cpu { .. }) { "cpu" } else { "cuda" }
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
}
