-- Every table that may hold a tenant's rows, with what copying and deleting need to know of it.
-- $1 the tenant column; $2 schemas to leave out; $3 the tenant's own schema, or null.
WITH policies AS (
    SELECT p.polrelid, p.polname, p.polpermissive, p.polcmd,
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
       row_security_active(c.oid) AS secured,
       -- Under row security we see all of a tenant's rows only if the policies ask for nothing else.
       NOT row_security_active(c.oid) OR (
           EXISTS (SELECT FROM policies p WHERE p.polrelid = c.oid AND applies AND polpermissive
                   AND polcmd = '*' AND reads <@ ARRAY[key.attnum::int])
           AND NOT EXISTS (SELECT FROM policies p WHERE p.polrelid = c.oid AND applies AND NOT polpermissive
                           AND NOT reads <@ ARRAY[key.attnum::int])) AS visible,
       EXISTS (SELECT FROM pg_trigger t
               WHERE t.tgrelid = c.oid AND NOT t.tgisinternal AND t.tgenabled = 'O' AND t.tgtype & 4 <> 0
                 AND t.tgname NOT LIKE 'landlord\_fence%') AS insert_triggers
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
LEFT JOIN LATERAL (
    SELECT a.attname, a.attnum
    FROM pg_attribute a
    LEFT JOIN policies p ON p.polrelid = c.oid AND p.polname LIKE 'landlord%' AND p.reads = ARRAY[a.attnum::int]
    WHERE a.attrelid = c.oid AND NOT a.attisdropped AND (a.attname = $1::text OR p.polname IS NOT NULL)
    ORDER BY p.polname NULLS LAST
    LIMIT 1) AS key ON true
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND c.relpersistence <> 't'
  AND n.nspname NOT IN ('pg_catalog', 'information_schema', 'landlord', 'landlord_catalog')
  AND n.nspname <> ALL ($2::text[])
  -- Also the schemas that other tenants have moved out of.
  AND (n.nspname = $3::text OR coalesce(obj_description(n.oid, 'pg_namespace'), '') NOT LIKE 'landlord tenant %')
  AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY 2, 3
