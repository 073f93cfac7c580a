//! The calls that were not let in. Anyone who reaches the service can make them, so they are summed up,
//! and the log gets only some.

use std::{
    net::IpAddr,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tracing::warn;
use utoipa::ToSchema;

use crate::queue::name;

/// The log gets one line in this time for each protocol, reason and caller.
const LOG_PERIOD: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// HTTP/1.1.
    Http,
    Grpc,
}

/// Why a call was not let in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialReason {
    NoToken,
    WrongToken,
    /// The token is for less than the call needs.
    Role,
    /// A browser made it for a page of another site.
    CrossSite,
    /// Its `Host` is not this machine.
    ForeignHost,
}

/// The denied calls of one protocol, reason and caller. The other fields are of the last.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Denial {
    pub protocol: Protocol,
    pub reason: DenialReason,
    /// The name of the token, if it is known and has one.
    pub caller: Option<String>,
    /// Since this process started.
    pub count: u64,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// The address that it came from. Null on a unix socket.
    #[schema(value_type = Option<String>)]
    pub peer: Option<IpAddr>,
    #[schema(example = "POST /cuzk.v1.ProvingEngine/Prove")]
    pub call: String,
    pub detail: String,
}

struct Tally {
    denial: Denial,
    logged: Instant,
}

/// From the latest.
#[derive(Default)]
pub struct Denials(Mutex<Vec<Tally>>);

impl Denials {
    pub fn note(&self, mut denial: Denial) {
        let tallies = &mut *self.0.lock();
        let is_alike = |Tally { denial: other, .. }: &Tally| {
            (other.protocol, other.reason, &other.caller)
                == (denial.protocol, denial.reason, &denial.caller)
        };
        let earlier = tallies.iter().position(is_alike).map(|place| tallies.remove(place));
        denial.count += earlier.as_ref().map_or(0, |tally| tally.denial.count);
        let logged = earlier.map(|tally| tally.logged).filter(|time| time.elapsed() < LOG_PERIOD);
        if logged.is_none() {
            let Denial { protocol, reason, caller, count, peer, call, detail, .. } = &denial;
            let (protocol, reason, peer) =
                (name(protocol), name(reason), peer.map(|ip| ip.to_string()));
            warn!(%protocol, %reason, ?call, peer, caller, count, "denied: {detail}");
        }
        tallies.insert(0, Tally { denial, logged: logged.unwrap_or_else(Instant::now) });
    }

    pub fn all(&self) -> Vec<Denial> {
        self.0.lock().iter().map(|tally| tally.denial.clone()).collect()
    }
}
