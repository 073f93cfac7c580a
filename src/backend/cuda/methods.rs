//! How a card adds the points of each curve: in chains, or in `Xyzz` buckets.
//!
//! Chains need fewer products, but move over four times the bytes and take more working memory, so the
//! faster method depends on the card.

use std::{fmt, path::Path};

use anyhow::Result;
use blstrs::{G1Projective, G2Projective};
use serde::{Deserialize, Serialize};

use super::{Cuda, chains::Chaining, method_cache::MethodCache};
use crate::backend::Curve;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Methods {
    g1: Chaining,
    g2: Chaining,
}

impl Methods {
    pub const CHAINS: Self = Self::both(Chaining::WhenLarge);
    pub const XYZZ: Self = Self::both(Chaining::Never);

    pub(super) const fn both(chaining: Chaining) -> Self {
        Self { g1: chaining, g2: chaining }
    }

    pub(super) fn of<C: Curve>(self) -> Chaining {
        if C::LANES == 1 { self.g1 } else { self.g2 }
    }
}

/// A card's methods, and why it has them.
#[derive(Debug)]
pub struct MethodChoice {
    methods: Methods,
    reason: String,
}

impl fmt::Display for MethodChoice {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Methods { g1, g2 } = self.methods;
        let [g1, g2] = [g1, g2].map(|it| if it == Chaining::Never { "xyzz" } else { "chains" });
        write!(f, "{g1} in G1 and {g2} in G2 ({})", self.reason)
    }
}

/// What may be done to find a card's faster methods.
#[derive(Clone, Copy)]
pub struct Search<'a> {
    /// A service's data folder, which may have the result of an earlier timing.
    pub data_dir: Option<&'a Path>,
    pub may_time: bool,
    /// Whether a new result is kept in `data_dir`.
    pub remembers: bool,
}

impl Cuda {
    /// Sets the card's methods, before any lane is made.
    pub fn force_methods(&self, methods: Methods) -> Result<MethodChoice> {
        self.adopt(methods, "set by --kernels".into())
    }

    /// The same with those that are faster. If they cannot be found now, the card keeps its default.
    pub fn choose_methods(&self, search: Search) -> Result<MethodChoice> {
        let cache = search.data_dir.and_then(|dir| MethodCache::of(&self.card, dir).ok());
        if let Some(methods) = cache.as_ref().and_then(MethodCache::read) {
            return self.adopt(methods, "timed at an earlier start".into());
        }
        let default = self.card.methods();
        if !search.may_time {
            return self.adopt(default, "the default, until the service's next start".into());
        }
        match self.time_methods() {
            Ok((methods, reason)) => {
                if let Some(cache) = cache.filter(|_| search.remembers) {
                    cache.write(methods);
                }
                self.adopt(methods, reason)
            }
            Err(why) => self.adopt(default, format!("the default, since {why:#}")),
        }
    }

    fn time_methods(&self) -> Result<(Methods, String)> {
        let lane = self.trial_lane()?;
        let (g1, g2) = (lane.trial::<G1Projective>()?, lane.trial::<G2Projective>()?);
        let reason =
            format!("timed: chains take {:.2} and {:.2} of xyzz's time", g1.ratio(), g2.ratio());
        Ok((Methods { g1: g1.winner()?, g2: g2.winner()? }, reason))
    }

    fn adopt(&self, methods: Methods, reason: String) -> Result<MethodChoice> {
        self.bound()?.card.set_methods(methods)?;
        Ok(MethodChoice { methods, reason })
    }
}
