//! A device's memory, which other programs may take and free at any time.

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

/// One measurement, in bytes.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct Memory {
    /// The most that keys and work may ever take. It goes by the device's size and its limit alone.
    pub capacity: u64,
    /// What this process has allocated for keys and work.
    pub held: u64,
    /// What could be allocated besides.
    pub spare: u64,
    /// What stays free for other programs, unless a key cannot prove without it.
    pub headroom: u64,
    /// What all processes use of a GPU. `None` for the host's memory.
    pub used: Option<u64>,
    /// The part of `used` that is other processes'.
    pub others: Option<u64>,
}

/// Other programs hold memory that a key cannot do without.
#[derive(Debug, thiserror::Error)]
#[error("the key needs {}, and {} is free", ByteSize(*needed), ByteSize(*free))]
pub struct NoRoom {
    pub needed: u64,
    pub free: u64,
}

/// Whether an error is a shortage of memory. That leaves the device sound, and may pass.
pub fn is_out_of_memory(error: &anyhow::Error) -> bool {
    #[cfg(feature = "cuda")]
    if error.chain().any(super::cuda::is_out_of_memory) {
        return true;
    }
    error.is::<NoRoom>()
}

impl Memory {
    /// Memory that no other program takes of.
    pub fn private(capacity: u64) -> Self {
        Self { capacity, spare: capacity, ..Self::default() }
    }

    /// The most that keys and work could take now.
    pub fn available(self) -> u64 {
        self.capacity.min(self.held + self.spare)
    }

    /// What keys and work may take now, if they cannot prove in less than `least`.
    pub fn allowance(self, least: u64) -> u64 {
        self.available().min(least.max((self.held + self.spare).saturating_sub(self.headroom)))
    }

    /// The same for one more key, beside those that are held.
    pub fn allowance_for_another(self, least: u64) -> u64 {
        Self { held: 0, ..self }.allowance(least)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_headroom_is_taken_only_as_far_as_the_least_needs_it() {
        let card =
            |held, spare| Memory { capacity: 23, held, spare, headroom: 6, ..Memory::default() };
        assert_eq!([23, 13, 11, 7, 5].map(|spare| card(0, spare).allowance(7)), [17, 7, 7, 7, 5]);
        assert_eq!((card(10, 12).allowance(7), card(10, 12).allowance_for_another(1)), (16, 6));
        assert_eq!(Memory { capacity: 9, ..card(0, 70) }.allowance(7), 9);
        assert_eq!(Memory::private(23).allowance(7), 23);
    }
}
