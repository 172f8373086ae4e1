-- Every table that may hold a tenant's rows, with what copying and deleting need to know of it.
-- $1 the schemas; $2 the tables that have a tenant column, and $3 the names of those columns.
WITH policies AS NOT MATERIALIZED (
    SELECT p.polrelid, p.polpermissive, p.polcmd,
           0 = ANY (p.polroles)
               OR EXISTS (SELECT FROM unnest(p.polroles) r WHERE r <> 0 AND pg_has_role(r, 'USAGE')) AS applies,
           ARRAY(SELECT DISTINCT CASE WHEN d.refobjid = p.polrelid THEN d.refobjsubid ELSE -1 END
                 FROM pg_depend d JOIN pg_class r ON r.oid = d.refobjid
                 WHERE d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                   AND d.refclassid = 'pg_class'::regclass AND d.refobjsubid > 0
                   AND r.relnamespace::regnamespace::text <> 'landlord') AS reads
    FROM pg_policy p
)
SELECT c.oid, n.nspname::text AS schema, c.relname::text AS name, c.relkind = 'p' AS partitioned,
       key.attname::text AS key,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = ''
             ORDER BY attnum) AS columns,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = c.oid AND NOT attisdropped AND attgenerated <> '') AS generated,
       row_security_active(c.oid) AS secured,
       -- Under row security we see all of a tenant's rows only if the policies ask for nothing else.
       NOT row_security_active(c.oid) OR (
           EXISTS (SELECT FROM policies p WHERE p.polrelid = c.oid AND applies AND polpermissive
                   AND polcmd = '*' AND reads <@ ARRAY[key.attnum::int])
           AND NOT EXISTS (SELECT FROM policies p WHERE p.polrelid = c.oid AND applies AND NOT polpermissive
                           AND NOT reads <@ ARRAY[key.attnum::int])) AS visible,
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
           AND (pg_has_role(c.relowner, 'USAGE') OR NOT row_security_active(c.oid)) AS readable,
       (SELECT min(relid::text) FROM pg_partition_tree(c.oid) JOIN pg_class part ON part.oid = relid
        WHERE part.relnamespace <> ALL ($1)) AS foreign_partition
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN unnest($2::oid[], $3::text[]) AS keyed (oid, name) ON keyed.oid = c.oid
LEFT JOIN pg_attribute key ON (key.attrelid, key.attname) = (c.oid, keyed.name::name)
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.oid = ANY ($1)
  AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY 2, 3
