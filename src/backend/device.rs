//! A device's memory: its lanes, and the keys that they share.

use std::sync::Arc;

use anyhow::Result;

use super::{Curve, Demand, Memory, PointSource, Stay};
use crate::r1cs::{Baseline, Mask, Matrices};

/// A device, as any of its lanes reaches it. Each lane may use the keys that another has loaded, and
/// any thread may load one while a lane computes.
pub trait DeviceBackend: Send + Sync + Sized + 'static {
    type Matrices: Send + Sync;
    type Mask: Send + Sync;
    type Points<C: Curve>: Send + Sync;

    fn describe(&self) -> String;

    /// The device's memory as it is now.
    fn memory(&self) -> Memory;

    /// Another lane, with its memory set aside so that proving allocates none. A device's first
    /// lane has no memory, and serves only to make keys and lanes.
    fn lane(&self, demand: Demand) -> Result<Self>;

    /// A lane with no twiddles that takes its memory from this one's working memory. The caller must
    /// let only one of the two work at a time.
    fn inner_lane(&self, demand: Demand) -> Result<Self> {
        self.lane(demand)
    }

    /// Lets this thread drop what the device holds.
    fn attach(&self) -> Result<()> {
        Ok(())
    }

    /// All that has been copied from the host to the device, by any lane.
    fn uploaded_bytes(&self) -> u64 {
        0
    }

    /// Whether an error came from the device, and so may have left the process unable to use it.
    fn is_fault(_: &anyhow::Error) -> bool {
        false
    }

    /// With a baseline, they are multiplied by each witness less that.
    fn load_matrices(
        &self,
        matrices: &Arc<Matrices>,
        baseline: Option<&Arc<Baseline>>,
    ) -> Result<Self::Matrices>;

    fn load_mask(&self, mask: &Mask) -> Result<Self::Mask>;

    /// Fails on a point that is not on the curve.
    fn load_points<C: Curve>(&self, source: PointSource, stay: Stay) -> Result<Self::Points<C>>;
}
