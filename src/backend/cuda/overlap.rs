//! Sorts each pass of an MSM while the one before it is added in chains.
//!
//! A sort waits for memory and the chains for the multiplier. So the chains leave each multiprocessor
//! the registers and the shared memory for one block of a sort, which runs on a queue of its own.

use anyhow::Result;
use cust::{
    module::Module,
    sys::{
        self, CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT as CARVEOUT,
    },
};

use super::{Cuda, abi::Windows, budget::Budget, driver_error::check, msm::Msms, sort::sort};
use crate::backend::Curve;

/// Of the most that a multiprocessor has. The rest is its cache.
const SHARED_MEMORY_PERCENT: i32 = 50;

/// Makes the kernels that run together ask for the same amount of shared memory, since a
/// multiprocessor can change that only while it is idle.
pub fn share_multiprocessors(module: &Module) -> Result<()> {
    let sorting = ["window_digits", "count_prefixes", "place_prefixes", "move_entries"];
    sorting.into_iter().chain(["add_chains_g1", "add_chains_g2"]).try_for_each(|kernel| {
        let function = module.get_function(kernel)?.to_raw();
        // SAFETY: the function is the module's, which is alive.
        check(unsafe { sys::cuFuncSetAttribute(function, CARVEOUT, SHARED_MEMORY_PERCENT) })
    })
}

impl Cuda {
    /// Each of `groups` is one pass.
    pub(super) fn overlap_passes<C: Curve>(&self, msms: &Msms, groups: &[Windows]) -> Result<()> {
        let Budget { pass_digits, buckets, .. } = msms.budget;
        let list = || self.list(pass_digits, buckets);
        let (digits, lists, spare) = (self.work(4 * pass_digits)?, [list()?, list()?], list()?);
        let start_sort = |index: usize| {
            // What is queued so far writes the scalars, and reads the list of the pass before last.
            self.sort_queue.wait_for(self.queue.mark()?)?;
            msms.cut(&self.sort_queue, groups[index], &digits)?;
            let (pass, out) = msms.pass(groups[index], 0, &digits);
            let sorted = sort(&self.sort_queue, &pass, &lists[index % 2], &spare)?;
            anyhow::Ok((pass, out, sorted, self.sort_queue.mark()?))
        };
        let run = || {
            let mut sorts = (0..groups.len()).map(start_sort).peekable();
            while let Some((pass, out, sorted, is_sorted)) = sorts.next().transpose()? {
                self.pace()?;
                // This starts the next pass's sort.
                sorts.peek();
                self.queue.wait_for(is_sorted)?;
                self.sum_sorted::<C>((sorted, msms.points), &pass, out)?;
            }
            Ok(())
        };
        // After an error too, the lists' next user must not meet a sort that still runs.
        run().and(self.sort_queue.finish())
    }
}
