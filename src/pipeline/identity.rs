//! Who a call comes from, and which jobs it may touch.

use serde::{Deserialize, Serialize};

use super::ServiceError;
use crate::queue::Job;

/// What a token may do. Each role includes the ones before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Read,
    Submit,
    Admin,
}

#[derive(Clone)]
pub struct Identity {
    /// The name of the caller's token, which contains no NUL.
    pub name: Option<String>,
    pub role: Role,
    /// If set, the only miners whose jobs the caller may see, submit and cancel.
    pub miners: Option<Vec<u64>>,
}

impl Identity {
    /// The identity of a token with no name, and of every call to a service with no tokens.
    pub const UNNAMED: Self = Self { name: None, role: Role::Admin, miners: None };

    pub fn is_limited(&self) -> bool {
        self.miners.is_some()
    }

    pub fn sees(&self, job: &Job) -> bool {
        self.covers(job.miner())
    }

    /// Whether this identity's miners include all of `other`'s.
    pub fn has_miners_of(&self, other: &Self) -> bool {
        match &other.miners {
            Some(miners) => miners.iter().all(|&miner| self.covers(Some(miner))),
            None => !self.is_limited(),
        }
    }

    pub(super) fn covers(&self, miner: Option<u64>) -> bool {
        self.miners.as_ref().is_none_or(|own| miner.is_some_and(|miner| own.contains(&miner)))
    }

    /// Restricts the miners that a listing asks for to those that this identity may see. `None` means
    /// every miner.
    pub fn narrow(&self, asked: Option<Vec<u64>>) -> Option<Vec<u64>> {
        match asked {
            Some(asked) => {
                Some(asked.into_iter().filter(|&miner| self.covers(Some(miner))).collect())
            }
            None => self.miners.clone(),
        }
    }

    pub(super) fn check_submission(&self, job: &Job) -> Result<(), ServiceError> {
        match job.miner() {
            miner if self.covers(miner) => Ok(()),
            Some(miner) => {
                Err(ServiceError::Forbidden(format!("this token is not for miner f0{miner}")))
            }
            None => Err(ServiceError::Forbidden(
                "this token is for some miners only, so give miner_id".into(),
            )),
        }
    }

    /// Prefixes an idempotency key with the token's name and a NUL, for the store. A header holds no NUL,
    /// so one name's keys differ from every other name's, and from unnamed callers' keys, which get no
    /// prefix.
    pub(super) fn own_key(&self, key: &[u8]) -> Vec<u8> {
        match &self.name {
            Some(name) => [name.as_bytes(), &[0], key].concat(),
            None => key.into(),
        }
    }
}
