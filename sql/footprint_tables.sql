-- Every table that may hold a tenant's rows, with what copying and deleting need to know of it.
-- $1 the schemas; $2 the tenant column; $3 the tenant setting; $4 the comment that declares a table common.
WITH RECURSIVE functions AS (
    SELECT oid, proname, pronamespace, lower(coalesce(pg_get_function_sqlbody(oid), prosrc)) AS source
    FROM pg_proc
    WHERE pronargs = 0 AND (pronamespace = ANY ($1) OR pronamespace = to_regnamespace('landlord'))
), helpers AS (
    -- The functions that return the tenant's id. One that reads a table or builds a string returns something else.
    SELECT oid, proname FROM functions
    WHERE proname = 'tenant_id' AND pronamespace = to_regnamespace('landlord')
       OR strpos(source, quote_literal(lower($3::text))) > 0 AND source !~ '\mfrom\M|\|\|'
    UNION
    SELECT f.oid, f.proname FROM functions f JOIN helpers h ON strpos(f.source, lower(h.proname) || '(') > 0
    WHERE f.source !~ '\mfrom\M|\|\|'
), noise (pattern) AS (
    -- Without this, a policy's comparison reads `column=tenant`, however it was cast or wrapped.
    VALUES ($$::("[^"]*"|[\w.]+)( varying)?(\(\d+\))?|\mSELECT\M| AS ("[^"]*"|\w+)|NULLIF|COALESCE|, (''|true|false)|[() ]$$)
), tenant (spelling) AS (
    SELECT lower('current_setting' || quote_literal($3::text))
    UNION SELECT lower(regexp_replace(oid::regproc::text, pattern, '', 'g')) FROM helpers, noise
), policies AS NOT MATERIALIZED (
    SELECT p.polrelid, p.polname, p.polpermissive, p.polcmd,
           0 = ANY (p.polroles)
               OR EXISTS (SELECT FROM unnest(p.polroles) r WHERE r <> 0 AND pg_has_role(r, 'USAGE')) AS applies,
           ARRAY(SELECT DISTINCT CASE WHEN d.refobjid = p.polrelid THEN d.refobjsubid ELSE -1 END
                 FROM pg_depend d JOIN pg_class r ON r.oid = d.refobjid
                 WHERE d.classid = 'pg_policy'::regclass AND d.objid = p.oid
                   AND d.refclassid = 'pg_class'::regclass AND d.refobjsubid > 0
                   AND r.relnamespace::regnamespace::text <> 'landlord') AS reads,
           ARRAY(SELECT lower(regexp_replace(term, pattern, '', 'g'))
                 FROM regexp_split_to_table(pg_get_expr(p.polqual, p.polrelid), ' (AND|OR) ') term, noise) AS terms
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
       has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
           AND (pg_has_role(c.relowner, 'USAGE') OR NOT row_security_active(c.oid)) AS readable,
       concat(obj_description(c.oid, 'pg_class'), obj_description(n.oid, 'pg_namespace')) ~* $4 AS declared_common,
       (SELECT min(relid::text) FROM pg_partition_tree(c.oid) JOIN pg_class part ON part.oid = relid
        WHERE part.relnamespace <> ALL ($1)) AS foreign_partition
FROM pg_class c
JOIN pg_namespace n ON n.oid = c.relnamespace
-- The tenant column: the one given to landlord.protect, or else the only one that policies compare with the
-- tenant, or else the configured one.
LEFT JOIN LATERAL (
    SELECT attname, attnum
    FROM (SELECT a.attname, a.attnum, protected, compared, count(*) FILTER (WHERE compared) OVER () AS rivals
          FROM pg_attribute a, noise, lower(regexp_replace(quote_ident(a.attname), pattern, '', 'g')) AS spelt,
               LATERAL (SELECT bool_or(polname LIKE 'landlord%' AND reads = ARRAY[a.attnum::int]) AS protected,
                               bool_or(terms && ARRAY(SELECT unnest(ARRAY[spelt || '=' || spelling, spelling || '=' || spelt])
                                                      FROM tenant)) AS compared
                        FROM policies p WHERE p.polrelid = c.oid AND a.attnum = ANY (reads)) AS used
          WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped) AS candidates
    WHERE protected OR compared AND rivals = 1 OR attname = $2::text
    ORDER BY protected IS TRUE DESC, (compared AND rivals = 1) IS TRUE DESC, attnum
    LIMIT 1) AS key ON true
WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition AND n.oid = ANY ($1)
  AND NOT EXISTS (SELECT FROM pg_depend
                  WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')
ORDER BY 2, 3
