-- The materialized views in the schemas $1, each after those that it reads.
-- $2 the tenant's tables; $3 the tenant column.
SELECT c.oid, n.nspname::text AS schema, c.relname::text AS name, c.relispopulated AS populated,
       EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.oid AND attname = $3::text) AS has_key,
       reach.may_show_tenant
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace, LATERAL (
    WITH RECURSIVE used (class, object) AS (
        SELECT 'pg_class'::regclass::oid, c.oid
        UNION
        SELECT d.refclassid, d.refobjid
        FROM used
        JOIN pg_rewrite r ON class = 'pg_class'::regclass AND r.ev_class = object AND r.ev_type = '1'
        JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = r.oid)
    SELECT count(*) AS objects,
           bool_or(class = 'pg_proc'::regclass
                   OR class = 'pg_class'::regclass AND coalesce(pg_partition_root(object)::oid, object) = ANY ($2)) AS may_show_tenant
    FROM used) AS reach
WHERE c.relkind = 'm' AND n.oid = ANY ($1)
ORDER BY reach.objects, 1, 2
