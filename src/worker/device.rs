//! What a prover runs on.

use std::{path::Path, process::Command};

use anyhow::Result;
use clap::ValueEnum;
use serde::{Deserialize, Serialize};

#[cfg(feature = "cuda")]
use crate::backend::cuda::{Allotment, Card, Cuda, GpuId, Methods, Search};
use crate::backend::{Backend, cpu::Cpu};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum, Deserialize, Serialize)]
pub enum Kernels {
    /// The fastest for each card, which is timed at its first start
    Auto,
    /// What a consumer card runs: Turing's instructions, and nothing that needs HBM
    Consumer,
    /// Add points in affine chains, which need fewer products and fast memory
    Chains,
    /// Add points in XYZZ coordinates, which move fewer bytes
    Xyzz,
}

/// Why a device is opened, which decides how a GPU chooses its methods of adding points.
#[derive(Clone, Copy)]
#[cfg_attr(not(feature = "cuda"), expect(dead_code))]
pub enum OpenedFor<'a> {
    /// For a worker, in a process that was started through [`Device::confine`]. PoSts may be waiting
    /// for a worker that is restarted, so a restart does not time the methods.
    Serving { data_dir: &'a Path, is_restart: bool },
    /// To find what a service with this data folder would do, and leave the folder as it is.
    Examining { data_dir: &'a Path },
    /// To generate or derive keys, which takes no large MSM.
    MakingKeys,
}

#[cfg(feature = "cuda")]
impl<'a> OpenedFor<'a> {
    fn search(self) -> Search<'a> {
        match self {
            Self::Serving { data_dir, is_restart } => {
                Search { data_dir: Some(data_dir), may_time: !is_restart, remembers: true }
            }
            Self::Examining { data_dir } => {
                Search { data_dir: Some(data_dir), may_time: true, remembers: false }
            }
            Self::MakingKeys => Search { data_dir: None, may_time: false, remembers: false },
        }
    }
}

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Device {
    Cpu {
        capacity: u64,
    },
    #[cfg(feature = "cuda")]
    Gpu {
        /// The GPU's number as users know it.
        number: u32,
        /// The driver's number for the GPU, in a process that is not confined.
        ordinal: u32,
        id: GpuId,
        allotment: Allotment,
        kernels: Kernels,
    },
}

/// What to do with a back end of whichever type is picked.
pub trait WithBackend {
    /// Learns, before `run`, how a GPU adds points and why.
    #[cfg_attr(not(feature = "cuda"), expect(dead_code))]
    fn note_methods(&mut self, _choice: String) {}

    fn run<B: Backend>(self, backend: B) -> Result<()>;
}

impl Device {
    #[cfg_attr(not(feature = "cuda"), expect(unused_variables, unused_mut))]
    pub fn open(self, purpose: OpenedFor, mut user: impl WithBackend) -> Result<()> {
        match self {
            Self::Cpu { capacity } => user.run(Cpu::new(capacity)?),
            #[cfg(feature = "cuda")]
            Self::Gpu { number, ordinal, allotment, kernels, .. } => {
                let ordinal =
                    if matches!(purpose, OpenedFor::Serving { .. }) { 0 } else { ordinal };
                let consumer = kernels == Kernels::Consumer;
                let gpu = Cuda::new(Card::open(ordinal, number, allotment, consumer)?)?;
                let choice = match kernels {
                    Kernels::Auto => gpu.choose_methods(purpose.search())?,
                    Kernels::Chains => gpu.force_methods(Methods::CHAINS)?,
                    Kernels::Consumer | Kernels::Xyzz => gpu.force_methods(Methods::XYZZ)?,
                };
                user.note_methods(choice.to_string());
                user.run(gpu)
            }
        }
    }

    /// The name that `--backend` has for this sort of device.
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
