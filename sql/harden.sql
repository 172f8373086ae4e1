-- Optional: closes what tenants that share a server role can still see of each other, or do to each other.
--
-- Run it in each database, with psql or `landlord install --harden`. Most steps need a superuser; those that
-- the caller may not take are skipped, and the last statement reports what is closed. It takes rights from
-- PUBLIC, so from every ordinary role: members of pg_read_all_stats and pg_signal_backend keep theirs.

SET search_path = pg_catalog, pg_temp;

DO $$
DECLARE
    step text;
BEGIN
    -- The pooler's reset must still be able to tell whether SQL has replaced one of its prepared statements.
    IF pg_has_role((SELECT proowner FROM pg_catalog.pg_proc WHERE oid = 'pg_prepared_statement'::regproc), 'USAGE') THEN
        IF to_regnamespace('landlord') IS NULL THEN
            CREATE SCHEMA landlord;
            GRANT USAGE ON SCHEMA landlord TO PUBLIC;
        END IF;
        CREATE OR REPLACE FUNCTION landlord.prepared_statements() RETURNS TABLE (from_sql boolean)
            LANGUAGE plpgsql STABLE SECURITY DEFINER
            AS 'BEGIN RETURN QUERY SELECT p.from_sql FROM pg_catalog.pg_prepared_statement() p; END';
        GRANT EXECUTE ON FUNCTION landlord.prepared_statements() TO PUBLIC;
    END IF;

    FOR step IN
        -- Other tenants' query text, and the means to interrupt them.
        SELECT format('REVOKE EXECUTE ON FUNCTION %1$s FROM PUBLIC; GRANT EXECUTE ON FUNCTION %1$s TO %2$s',
            oid::regprocedure,
            CASE WHEN proname LIKE '%\_backend' THEN 'pg_signal_backend' ELSE 'pg_read_all_stats' END)
        FROM pg_catalog.pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace AND proname IN (
                'pg_stat_get_activity', 'pg_stat_get_backend_activity', 'pg_prepared_statement',
                'pg_cancel_backend', 'pg_terminate_backend')
            OR proname = 'pg_stat_statements'
        UNION ALL
        -- Large objects belong to a role and have no row security.
        SELECT format('REVOKE EXECUTE ON FUNCTION %s FROM PUBLIC', oid::regprocedure)
        FROM pg_catalog.pg_proc
        WHERE pronamespace = 'pg_catalog'::regnamespace AND proname ~ '^lo(_|read$|write$)'
        UNION ALL
        -- A function planted here would run in another tenant's transaction.
        SELECT 'REVOKE CREATE ON SCHEMA public FROM PUBLIC' WHERE to_regnamespace('public') IS NOT NULL
        UNION ALL
        -- Statement logging would record the seal among the bound parameters.
        SELECT format('ALTER DATABASE %I SET log_parameter_max_length = 0', current_database())
    LOOP
        BEGIN
            EXECUTE step;
        EXCEPTION WHEN insufficient_privilege THEN
            RAISE NOTICE 'not allowed: %', step;
        END;
    END LOOP;
END
$$;

SELECT exposure, CASE WHEN is_open THEN 'open' ELSE 'closed' END AS state
FROM (VALUES
    ('query text in pg_stat_activity', has_function_privilege('public', 'pg_stat_get_activity(integer)', 'EXECUTE')),
    ('query text in pg_prepared_statements', has_function_privilege('public', 'pg_prepared_statement()', 'EXECUTE')),
    ('signalling other backends', has_function_privilege('public', 'pg_cancel_backend(integer)', 'EXECUTE')),
    ('large objects', has_function_privilege('public', 'lo_open(oid, integer)', 'EXECUTE')),
    ('creating objects in schema public', has_schema_privilege('public', to_regnamespace('public'), 'CREATE')),
    ('bound parameters in the server log', NOT EXISTS (
        SELECT FROM pg_catalog.pg_db_role_setting JOIN pg_catalog.pg_database d ON d.oid = setdatabase
        WHERE datname = current_database() AND setrole = 0 AND 'log_parameter_max_length=0' = ANY (setconfig)))
) AS exposures (exposure, is_open);
