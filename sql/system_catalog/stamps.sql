-- A stamp for each catalog that is cheap to scan: it changes when one of its rows does.
--
-- A changed row has a new xmin, which VACUUM and ANALYZE leave alone. age() is the fastest way from an xid to a
-- number, and subtracting the age of a fixed xid makes the sum independent of when it is taken.
-- Objects that come with PostgreSQL have oids below 16384, and some have an xmin of the greatest age for ever.
WITH temporary AS (
    SELECT oid FROM pg_namespace WHERE starts_with(nspname, 'pg_temp_') OR starts_with(nspname, 'pg_toast_temp_')
), tables AS (
    SELECT count(*) FILTER (WHERE relpersistence <> 't') AS rows, sum(age(xmin)) FILTER (WHERE relpersistence <> 't') AS ages,
        array_agg(oid) FILTER (WHERE relpersistence = 't') AS temporary
    -- Indexes, sequences and TOAST tables are left to wide_stamps.sql.
    FROM pg_class WHERE relkind <> 'i' AND relkind <> 'S' AND relkind <> 't' AND oid >= 16384
), temporary_relations AS (
    SELECT unnest(temporary) FROM tables
), sums (catalog, rows, ages) AS (
    SELECT 'table', rows, ages FROM tables
    UNION ALL SELECT 'namespace', count(*), sum(age(xmin)) FROM pg_namespace
        WHERE age(xmin) < 2147483647 AND oid NOT IN (TABLE temporary)
    UNION ALL SELECT 'proc', count(*), sum(age(xmin)) FROM pg_proc
        WHERE oid >= 16384 AND pronamespace NOT IN (TABLE temporary)
    UNION ALL SELECT 'policy', count(*), sum(age(xmin)) FROM pg_policy WHERE polrelid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'trigger', count(*), sum(age(xmin)) FROM pg_trigger
        WHERE NOT tgisinternal AND tgrelid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'rewrite', count(*), sum(age(xmin)) FROM pg_rewrite
        WHERE oid >= 16384 AND ev_class NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'inherits', count(*), sum(age(xmin)) FROM pg_inherits WHERE inhrelid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'operator', count(*), sum(age(xmin)) FROM pg_operator WHERE oid >= 16384
    UNION ALL SELECT 'cast', count(*), sum(age(xmin)) FROM pg_cast WHERE oid >= 16384
    UNION ALL SELECT 'event_trigger', count(*), sum(age(xmin)) FROM pg_event_trigger
    UNION ALL SELECT 'description', count(*), sum(age(xmin)) FROM pg_description
        WHERE (objoid >= 16384 OR objoid = 2200) AND objsubid = 0 AND description ILIKE ANY ('{%landlord:ignore%,%landlord:common%}')
    UNION ALL SELECT 'column_description', count(*), sum(age(xmin)) FROM pg_description
        WHERE objoid >= 16384 AND objsubid > 0 AND objoid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'auth_members', count(*), sum(age(xmin)) FROM pg_auth_members WHERE age(xmin) < 2147483647
    UNION ALL SELECT 'db_role_setting', count(*), sum(age(xmin)) FROM pg_db_role_setting
)
SELECT catalog, rows, coalesce((ages - rows * age('3'::xid)) & 4294967295, 0) FROM sums
UNION ALL SELECT 'roles', count(*), sum(hashtext((oid, rolname, rolsuper, rolinherit, rolbypassrls, rolcanlogin)::text))
    FROM pg_roles
UNION ALL SELECT 'database', 1, datdba::bigint FROM pg_database WHERE datname = current_database()
-- A new index, sequence, default, constraint or type has the highest oid, which an index finds at once.
UNION ALL SELECT 'last_class', 1, (SELECT oid FROM pg_class WHERE relpersistence <> 't' ORDER BY oid DESC LIMIT 1)::bigint
UNION ALL SELECT 'last_default', 1,
    (SELECT oid FROM pg_attrdef WHERE adrelid NOT IN (TABLE temporary_relations) ORDER BY oid DESC LIMIT 1)::bigint
UNION ALL SELECT 'last_constraint', 1,
    (SELECT oid FROM pg_constraint WHERE connamespace NOT IN (TABLE temporary) ORDER BY oid DESC LIMIT 1)::bigint
UNION ALL SELECT 'last_type', 1,
    (SELECT oid FROM pg_type WHERE typnamespace NOT IN (TABLE temporary) ORDER BY oid DESC LIMIT 1)::bigint
