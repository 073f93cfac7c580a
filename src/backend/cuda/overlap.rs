//! Sorts each pass of an MSM while the one before it is added in chains.
//!
//! A sort waits for memory and the chains for the multiplier. So the chains leave each multiprocessor
//! the registers and the shared memory for one block of a sort, which runs on a stream of its own.
//!
//! No block of an NTT fits there. So the next partition's NTTs, on a stream of the lowest priority, fill only the
//! passes' ends: on an H200 that saves 5 of a PoRep partition's 367 ms, and a lane for them takes 10 GiB or more.

use anyhow::Result;
use cust::{
    module::Module,
    sys::{
        self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as CARVEOUT,
    },
};

use super::{
    Cuda,
    abi::Windows,
    budget::Budget,
    driver_error::check,
    msm::{Msms, SortedPass},
    sort::ListSize,
};
use crate::backend::Curve;

/// What the blocks of chains and one block of a sort take of a multiprocessor's shared memory. The
/// rest of that is its cache.
const SHARED_BYTES: i32 = 124 << 10;

pub const CHAIN_KERNELS: [&str; 2] = ["add_chains_g1", "add_chains_g2"];
pub const SORT_KERNELS: [&str; 7] = [
    "window_digits",
    "count_prefixes",
    "place_prefixes",
    "move_entries",
    "sort_tiles",
    "merge_tiles",
    "merge_lists",
];

/// Makes kernels that run together ask for the same amount of shared memory, since a multiprocessor
/// can change that only while it is idle. It has at most `most_bytes`.
pub fn share_multiprocessors(module: &Module, kernels: &[&str], most_bytes: i32) -> Result<()> {
    let percent = 100 * SHARED_BYTES / most_bytes.max(SHARED_BYTES);
    kernels.iter().try_for_each(|kernel| {
        let function = module.get_function(kernel)?.to_raw();
        // SAFETY: the function is the module's, which is alive.
        check(unsafe { sys::cuFuncSetAttribute(function, CARVEOUT, percent) })
    })
}

impl Cuda {
    /// Each of `groups` is one pass.
    pub(super) fn overlap_passes<C: Curve>(&self, msms: &Msms, groups: &[Windows]) -> Result<()> {
        let Budget { pass_digits, buckets, sorter, .. } = msms.budget;
        let list = || self.list(ListSize::sorted(pass_digits, buckets));
        let (digits, lists) = (self.list(sorter.cut(pass_digits))?, [list()?, list()?]);
        let spare = self.list(sorter.spare(pass_digits, buckets))?;
        let start_sort = |index: usize| {
            // What is queued so far writes the scalars, and reads the list of the pass before last.
            self.sort_stream.wait_for(self.stream.mark()?)?;
            msms.cut(&self.sort_stream, groups[index], &digits)?;
            let (group, room) = ((groups[index], 0, &digits), [&lists[index % 2], &spare]);
            anyhow::Ok((msms.sort(&self.sort_stream, group, room)?, self.sort_stream.mark()?))
        };
        let run = || {
            let mut sorts = (0..groups.len()).map(start_sort).peekable();
            while let Some((SortedPass { pass, sorted, out }, is_sorted)) =
                sorts.next().transpose()?
            {
                self.pace()?;
                // This starts the next pass's sort.
                sorts.peek();
                self.stream.wait_for(is_sorted)?;
                self.sum_sorted::<C>((sorted, msms.points), &pass, out)?;
            }
            Ok(())
        };
        // After an error too, the lists' next user must not meet a sort that still runs.
        run().and(self.sort_stream.finish())
    }
}
