//! The rows of SHOW CONFIG that tools written for PgBouncer read.

use crate::config::{Config, Database};

/// Where a key is each database's own here, the value is the largest.
pub(super) fn of(config: &Config) -> [(&'static str, String); 9] {
    let databases = || config.databases.values().chain(config.wildcard.iter().map(|it| &it.template));
    let largest = |of: fn(&Database) -> u32| databases().map(|it| of(it)).max().unwrap_or(0).to_string();
    let addresses: Vec<_> = config.listen.iter().map(|address| address.ip().to_string()).collect();
    [
        ("max_client_conn", config.max_clients.to_string()),
        ("max_db_connections", largest(|it| it.home.max_connections)),
        // PgBouncer's way to say that there is no cap for all users alike.
        ("max_user_connections", "0".to_owned()),
        ("default_pool_size", largest(|it| it.direct_limits.max_connections.min(it.home.max_connections))),
        ("min_pool_size", largest(|it| it.home.min_connections)),
        ("reserve_pool_size", "0".to_owned()),
        ("pool_mode", databases().next().map(|it| it.pool_mode.to_string()).unwrap_or_default()),
        ("listen_addr", addresses.join(",")),
        ("listen_port", config.port().to_string()),
    ]
}
