pg_catalog.format('%s %s %s %s',
    pg_catalog.pg_backend_pid(),
    pg_catalog.encode(pg_catalog.timestamptz_send(pg_catalog.pg_postmaster_start_time()), 'hex'),
    pg_catalog.inet_client_addr(),
    pg_catalog.inet_client_port())
