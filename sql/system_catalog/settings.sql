-- Keeps the server role's own settings from affecting a reading. It runs inside the reading's transaction.
SET LOCAL statement_timeout = '60s';
SET LOCAL search_path = pg_catalog, pg_temp;
SET LOCAL lock_timeout = '5s';
SET LOCAL idle_in_transaction_session_timeout = '60s';
SET LOCAL jit = off;
SET LOCAL max_parallel_workers_per_gather = 0;
SELECT FROM (SELECT set_config('transaction_timeout', '0', true)
    WHERE current_setting('server_version_num')::int >= 170000) AS since_17 WHERE set_config IS NULL;
