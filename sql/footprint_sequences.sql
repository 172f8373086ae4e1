-- The sequences in the schemas $1 that the rows of the tables $2 may have drawn on. Any sequence may have been
-- called by the application, so only these are left out: an extension's, one that just numbers some other table,
-- and one that is out of reach both for us and for the server role $4. `is_own` tells those that the tenant's
-- tables use, or that are in the schemas $3, which it has to itself.
WITH defaults AS (
    SELECT d.refobjid AS sequence, f.adrelid AS relation, f.adnum AS place,
           pg_get_expr(f.adbin, f.adrelid) ~ $$^nextval\('[^']*'::regclass\)$$ AS is_bare
    FROM pg_attrdef f
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = f.oid AND d.refclassid = 'pg_class'::regclass
    JOIN pg_sequence s ON s.seqrelid = d.refobjid
    UNION ALL
    SELECT objid, refobjid, refobjsubid, true FROM pg_depend JOIN pg_sequence ON seqrelid = objid
    WHERE classid = 'pg_class'::regclass AND deptype = 'i'
), uses AS (
    SELECT sequence, bool_and(is_plain) AS are_plain, bool_or(root = ANY ($2)) AS by_tenant,
           array_agg(root) FILTER (WHERE is_plain) AS tables, array_agg(attname::text) FILTER (WHERE is_plain) AS columns
    FROM defaults
    JOIN pg_attribute ON (attrelid, attnum) = (relation, place),
    coalesce(pg_partition_root(relation)::oid, relation) AS root,
    CAST(is_bare AND atttypid IN ('int2'::regtype, 'int4'::regtype, 'int8'::regtype) AS boolean) AS is_plain
    GROUP BY sequence
), sources AS MATERIALIZED (
    SELECT lower(prosrc) AS source FROM pg_proc WHERE pronamespace = ANY ($1) AND prosrc ILIKE '%nextval%'
)
SELECT c.oid, n.nspname::text AS schema, c.relname::text AS name, s.seqincrement AS increment,
       s.seqstart AS start, s.seqmin AS min, s.seqmax AS max, is_serial,
       by_tenant IS TRUE OR n.oid = ANY ($3) AS is_own,
       has_schema_privilege(n.oid, 'USAGE') AND has_sequence_privilege(s.seqrelid, 'SELECT') AS readable,
       coalesce(tables, '{}') AS tables, coalesce(columns, '{}') AS columns
FROM pg_sequence s
JOIN pg_class c ON c.oid = s.seqrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN uses ON sequence = c.oid, LATERAL (
    -- It belongs to an integer column, and nothing in the database uses it for anything else.
    SELECT are_plain IS TRUE
           AND EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype IN ('a', 'i'))
           AND NOT EXISTS (SELECT FROM pg_depend WHERE refclassid = 'pg_class'::regclass AND refobjid = c.oid
                                                   AND classid <> 'pg_attrdef'::regclass)
           AND NOT EXISTS (SELECT FROM sources WHERE strpos(source, lower(c.relname)) > 0) AS is_serial) AS kind
WHERE n.oid = ANY ($1)
  AND (by_tenant OR has_sequence_privilege(s.seqrelid, 'SELECT')
       OR has_sequence_privilege($4::text::name, s.seqrelid, 'USAGE, UPDATE'))
  AND (by_tenant OR n.oid = ANY ($3) OR NOT is_serial)
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY 2, 3
