//! Fuzzing of all that is parsed: no input makes a parser panic, or ask for more memory at once than
//! the input's own size allows. The tests here are seeded, and `PROOFD_FUZZ_CASES` sets their cases.

mod allocator;
mod changes;
#[cfg(fuzzing)]
mod guided;
mod keys;
pub mod requests;

use std::panic::{AssertUnwindSafe, catch_unwind};

use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

pub use self::allocator::frugally;
use self::changes::{change_bytes, changed_json};

/// Parses an input, and says whether it was read.
type Reader = Box<dyn Fn(&[u8]) -> bool>;

/// A parser, and sound inputs for it.
pub struct Target {
    seeds: Vec<Vec<u8>>,
    read: Reader,
}

impl Target {
    pub fn new(seeds: Vec<Vec<u8>>, read: impl Fn(&[u8]) -> bool + 'static) -> Self {
        Self { seeds, read: Box::new(read) }
    }

    /// Runs seeded cases. Some must still be read, or the changes would reach nothing past the first check.
    pub fn fuzz(self) {
        assert!(self.seeds.iter().all(|seed| (self.read)(seed)));
        let cases = std::env::var("PROOFD_FUZZ_CASES").map_or(400, |cases| cases.parse().unwrap());
        let run = |&seed: &u64| {
            let rng = &mut ChaCha8Rng::seed_from_u64(seed);
            let mut input = self.seeds.choose(rng).unwrap().clone();
            match changed_json(&input, rng) {
                Some(changed) => input = changed,
                None => change_bytes(&mut input, rng),
            }
            let outcome = catch_unwind(AssertUnwindSafe(|| (self.read)(&input)));
            outcome.unwrap_or_else(|_| panic!("in the case with seed {seed}"))
        };
        let read = (0..cases).filter(run).count() as u64;
        assert!(0 < read && read < cases, "{read} of {cases} were read");
    }
}
