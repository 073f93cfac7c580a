//! Bearer tokens.

use std::sync::Arc;

use blake2b_simd::{Hash, blake2b};
use parking_lot::RwLock;

/// The digests of the accepted tokens. Two `Hash`es are compared in constant time.
#[derive(Clone, Default)]
pub struct Tokens(Arc<RwLock<Vec<Hash>>>);

impl Tokens {
    /// For every clone too. With no tokens, every request is accepted.
    pub fn set(&self, tokens: &[String]) {
        *self.0.write() = tokens.iter().map(|token| blake2b(token.trim().as_bytes())).collect();
    }

    pub fn is_empty(&self) -> bool {
        self.0.read().is_empty()
    }

    pub fn accept(&self, given: Option<&str>) -> bool {
        let digests = self.0.read();
        digests.is_empty()
            || given.is_some_and(|given| digests.contains(&blake2b(given.trim().as_bytes())))
    }
}
