//! The calls that were denied access. Anyone who reaches the service can make them, so they are tallied,
//! and only some are logged.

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

/// At most one line is logged in this period for each protocol, reason and caller.
const LOG_PERIOD: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Protocol {
    /// HTTP/1.1.
    Http,
    Grpc,
}

/// Why a call was denied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum DenialReason {
    NoToken,
    WrongToken,
    /// The token's role does not allow the call, or the token lost miners while the call was under way.
    Role,
    /// A browser made the call for a page of another site.
    CrossSite,
    /// The call's `Host` header does not name this machine.
    ForeignHost,
}

/// The denied calls that share a protocol, reason and caller. `at`, `peer`, `call` and `detail` describe
/// the latest.
#[derive(Clone, Debug, Deserialize, Serialize, ToSchema)]
pub struct Denial {
    pub protocol: Protocol,
    pub reason: DenialReason,
    /// The name of the caller's token, if the token is known and has a name.
    pub caller: Option<String>,
    /// How many such calls have been denied since this process started.
    pub count: u64,
    #[schema(value_type = String, format = DateTime)]
    pub at: Timestamp,
    /// The client's IP address. Null on a unix socket.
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

/// The tallies of denied calls, most recent first.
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
