//! The HTTP client for Lotus's servers, to which a partition makes thousands of calls.

use std::net::IpAddr;

use ureq::{
    Agent,
    config::Config,
    http::Uri,
    unversioned::{
        resolver::{DefaultResolver, ResolvedSocketAddrs, Resolver},
        transport::{DefaultConnector, NextTimeout, time::Duration},
    },
};

/// Enough for each read of a partition to find a connection open.
const IDLE_CONNECTIONS: usize = 256;
const BUFFER_BYTES: usize = 64 << 10;

/// A resolver that puts a time limit only on looking up a name. ureq starts a thread for each timed
/// lookup, which an IP address does not need.
#[derive(Debug, Default)]
struct OnlyNamesTimed(DefaultResolver);

impl Resolver for OnlyNamesTimed {
    fn resolve(
        &self,
        uri: &Uri,
        config: &Config,
        mut timeout: NextTimeout,
    ) -> Result<ResolvedSocketAddrs, ureq::Error> {
        if uri.host().is_some_and(|host| host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()) {
            timeout.after = Duration::NotHappening;
        }
        self.0.resolve(uri, config, timeout)
    }
}

/// Builds the client. Each call carries the miner's admin token, so it uses no proxy and follows no redirect.
pub fn agent() -> Agent {
    let config = Agent::config_builder()
        .http_status_as_error(false)
        .proxy(None)
        .max_redirects(0)
        .max_idle_connections(IDLE_CONNECTIONS)
        .max_idle_connections_per_host(IDLE_CONNECTIONS)
        .input_buffer_size(BUFFER_BYTES)
        .output_buffer_size(BUFFER_BYTES);
    Agent::with_parts(config.build(), DefaultConnector::default(), OnlyNamesTimed::default())
}
