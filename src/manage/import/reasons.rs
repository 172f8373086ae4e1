//! The PgBouncer settings that Landlord lacks and that are safe to drop, each with the reason.

/// For any other setting: what the import does not know may be a restriction.
pub(super) const UNKNOWN: &str = "the import does not know this setting; correct its spelling and import again, or see that it restricts nothing";

/// Names, or their beginnings, with the reason that they share.
const REASONS: &[(&[&str], &str)] = &[
    (&["logfile", "syslog"], "logs go to standard error, for the service manager to keep"),
    (&["log_", "verbose", "stats_period"], "log_level decides what is logged"),
    (
        &["pidfile", "user", "conffile", "service_name", "job_name", "unix_socket_group"],
        "the pooler runs in the foreground, as the account that starts it",
    ),
    (&["server_reset_query"], "not needed: a server is always reset before another user gets it"),
    (&["server_check_", "server_fast_close"], "not needed: idle servers are watched for a closed socket"),
    (
        &["ignore_startup_parameters", "track_extra_parameters"],
        "not needed: every setting follows its client from server to server",
    ),
    (&["max_prepared_statements"], "prepared statements always work; our key of this name only bounds them"),
    (&["reserve_pool"], "there is no reserve pool; raise max_connections if clients wait"),
    (&["min_pool_size"], "only the pool of the URL's own role can be kept warm, by min_connections"),
    (&["auth_hba_file"], "unused, since auth_type is not hba"),
    (&["auth_ident_file"], "there are no user name maps"),
    (&["auth_user", "auth_query", "auth_dbname"], "one query, under [auth], serves all databases"),
    (&["auth_ldap_options"], "there is no LDAP login"),
    (&["scram_iterations"], "a verifier keeps its own count, and plain passwords get 4,096"),
    (
        &[
            "client_tls_protocols",
            "client_tls_ciphers",
            "client_tls13_ciphers",
            "client_tls_ecdhcurve",
            "client_tls_dheparams",
            "server_tls_protocols",
            "server_tls_ciphers",
            "server_tls13_ciphers",
        ],
        "TLS is 1.2 or 1.3 with strong ciphers, and has no such setting",
    ),
    (
        &[
            "application_name_add_host",
            "pool_idle_timeout",
            "server_login_retry",
            "query_wait_notify",
            "login_notify_message",
            "cancel_wait_timeout",
            "suspend_timeout",
        ],
        "Landlord has no such setting",
    ),
    (&["autodb_idle_timeout"], "a pool of the wildcard is dropped once it has no client and no server"),
    (&["dns_", "resolv_conf"], "the system resolves a name at each new connection"),
    (
        &["server_round_robin", "load_balance_hosts"],
        "connections go to the primary; list standbys in `replicas`",
    ),
    (
        &["peer_id", "[peers]"],
        "cancel requests are not passed between processes; `workers` uses more cores in one",
    ),
    (
        &["pkt_buf", "sbuf_loopcnt", "listen_backlog", "tcp_", "max_packet_size"],
        "buffers and sockets are not tunable; max_query_size bounds a statement",
    ),
    (
        &[
            "query_timeout",
            "query_wait_timeout",
            "idle_transaction_timeout",
            "transaction_timeout",
            "client_idle_timeout",
        ],
        "not for one user; set it for the whole database, or use ALTER ROLE … SET",
    ),
];

pub(super) fn why_not(name: &str) -> Option<&'static str> {
    let listed = REASONS.iter().find(|(names, _)| names.iter().any(|start| name.starts_with(start)));
    listed.map(|(_, reason)| *reason)
}
