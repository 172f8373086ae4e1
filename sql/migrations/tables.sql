-- Follows place.sql. A checksum of the definition of each relation, function and enum, by name. With the place's
-- search_path in force, names print without its schema, so that equal places have equal checksums.
SELECT c.oid::regclass::text, md5(concat_ws(' | ', relkind, relrowsecurity, relforcerowsecurity,
    (SELECT string_agg(concat_ws(' ', attname, format_type(atttypid, atttypmod), attnotnull, attidentity,
         (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum))), ',' ORDER BY attname)
     FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
    (SELECT string_agg(it, ',' ORDER BY it COLLATE "C") FROM (
         SELECT pg_get_indexdef(indexrelid, 0, true) || indisvalid FROM pg_index WHERE indrelid = c.oid
         UNION ALL SELECT pg_get_constraintdef(oid, true) FROM pg_constraint
         WHERE conrelid = c.oid AND contype <> 'n' AND conparentid = 0
         UNION ALL SELECT pg_get_triggerdef(oid, true) FROM pg_trigger
         WHERE tgrelid = c.oid AND NOT tgisinternal AND tgname !~ '^landlord_'
         UNION ALL SELECT concat_ws(' ', polname, polcmd, polpermissive, pg_get_expr(polqual, polrelid)) FROM pg_policy
         WHERE polrelid = c.oid) AS parts (it)),
    CASE WHEN relkind IN ('v', 'm') THEN pg_get_viewdef(c.oid, true) END))
FROM relations, pg_class c WHERE c.oid = ANY (oids) AND NOT relispartition
UNION ALL
SELECT oid::regprocedure::text, (SELECT md5(concat(prosrc, pg_get_function_sqlbody(oid))) FROM pg_proc WHERE oid = o.oid)
FROM objects o WHERE catalog = 'pg_proc'::regclass
UNION ALL
SELECT oid::regtype::text, md5(labels)
FROM objects o, LATERAL (SELECT string_agg(enumlabel, ',' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = o.oid) e (labels)
WHERE catalog = 'pg_type'::regclass AND labels IS NOT NULL
