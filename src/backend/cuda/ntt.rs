//! Cuts an NTT into passes over shared-memory tiles.

use anyhow::Result;

use super::{
    Cuda, layout,
    memory::Buffer,
    queue::{Grid, launch},
};
use crate::backend::Transform;

const LOG_TILE: u32 = 9;
/// Leaves a strided pass four adjacent elements, a whole 128-byte line, in each row.
const MAX_STRIDED_STAGES: u32 = 7;

/// The stages of each pass, from the root down. The last pass is over contiguous tiles.
fn passes(log_n: u32) -> Vec<u32> {
    let strided = log_n.saturating_sub(LOG_TILE);
    let count = strided.div_ceil(MAX_STRIDED_STAGES);
    let even_shares = (0..count).map(|pass| (strided + pass) / count);
    even_shares.chain([log_n - strided]).filter(|&stages| stages > 0).collect()
}

impl Cuda {
    pub(super) fn transform(&self, vector: &Buffer, transform: Transform) -> Result<()> {
        let n = vector.bytes() / 32;
        let inverse = transform.is_inverse();
        let mut first_stage = 0;
        let mut plan = Vec::new();
        for stages in passes(n.ilog2()) {
            plan.push(layout::NttPass {
                data: vector.address(),
                twiddles: self.twiddles[usize::from(inverse)].address(),
                log_n: n.ilog2(),
                first_stage,
                stages,
                root_node: transform.root_node() as u32,
            });
            first_stage += stages;
        }
        if inverse {
            plan.reverse();
        }
        let kernel = if inverse { "ntt_inverse" } else { "ntt_forward" };
        for pass in plan {
            // SAFETY: a thread for every two elements of the vector.
            unsafe {
                launch!(self.queue, kernel, Grid::of(n / 2, n.min(1 << LOG_TILE) / 2), pass)?
            };
        }
        Ok(())
    }
}
