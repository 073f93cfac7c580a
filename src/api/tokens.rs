//! Bearer tokens.

use std::sync::Arc;

use blake2b_simd::{Hash, blake2b};
use tokio::sync::watch;

use crate::pipeline::Identity;

struct Token {
    /// The token's hash. Comparing two `Hash`es takes constant time.
    digest: Hash,
    identity: Arc<Identity>,
}

/// The accepted tokens.
#[derive(Clone, Default)]
pub struct Tokens(watch::Sender<Vec<Token>>);

fn digest(token: &str) -> Hash {
    blake2b(token.trim().as_bytes())
}

impl Tokens {
    /// Replaces the accepted tokens, in every clone too. With no tokens, every call is accepted.
    pub fn set(&self, tokens: Vec<(String, Identity)>) {
        let hide = |(token, identity): (String, Identity)| Token {
            digest: digest(&token),
            identity: identity.into(),
        };
        self.0.send_replace(tokens.into_iter().map(hide).collect());
    }

    /// A receiver that is notified of each later call of [`Self::set`].
    pub fn changes(&self) -> watch::Receiver<impl Send + Sync + use<>> {
        self.0.subscribe()
    }

    pub fn is_empty(&self) -> bool {
        self.0.borrow().is_empty()
    }

    /// The identity of a call that has the token `given`, or `None` if the call is not accepted.
    pub fn identify(&self, given: Option<&str>) -> Option<Arc<Identity>> {
        let tokens = self.0.borrow();
        if tokens.is_empty() {
            return Some(Identity::UNNAMED.into());
        }
        let given = digest(given?);
        tokens.iter().find(|token| token.digest == given).map(|token| token.identity.clone())
    }
}
