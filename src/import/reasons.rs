//! Why a PgBouncer setting has no counterpart.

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
    (&["connect_query"], "nothing is run on a new connection; use ALTER ROLE … SET, or options= in the URL"),
    (&["client_encoding"], "each client's own encoding is used"),
    (
        &["max_db_client_connections", "max_user_client_connections"],
        "clients are capped in all by max_clients, and for each tenant by its tier",
    ),
    (
        &["auth_hba_file", "auth_ident_file"],
        "ITS RULES NO LONGER APPLY; give each user `networks`, `databases` or `certificate`",
    ),
    (&["auth_user", "auth_query", "auth_dbname"], "one query, under [auth], serves all databases"),
    (&["auth_ldap_options"], "there is no LDAP login"),
    (&["scram_iterations"], "a verifier keeps its own count, and plain passwords get 4,096"),
    (&["client_tls", "server_tls"], "TLS is 1.2 or 1.3 with strong ciphers, and has no such setting"),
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
        &["query_timeout", "idle_transaction_timeout", "transaction_timeout", "client_idle_timeout"],
        "not for one user; set it for the whole database, or use ALTER ROLE … SET",
    ),
];

pub(super) fn why_not(name: &str) -> &'static str {
    let listed = REASONS.iter().find(|(names, _)| names.iter().any(|start| name.starts_with(start)));
    listed.map_or("Landlord has no such setting", |(_, reason)| reason)
}
