SELECT attrelid, array_agg(attnum), array_agg(attname::text), array_agg(atttypid),
    CASE WHEN bool_or(attidentity <> '') THEN ARRAY(
        SELECT objid FROM pg_depend
        WHERE refclassid = 'pg_class'::regclass AND refobjid = attrelid AND refobjsubid > 0
            AND classid = 'pg_class'::regclass AND deptype = 'i' AND objid <> attrelid) ELSE '{}' END,
    ARRAY(SELECT DISTINCT grantee FROM unnest(array_agg(attacl::text) FILTER (WHERE attacl IS NOT NULL)) AS acl,
        aclexplode(acl::aclitem[])),
    array_agg(attnotnull)
FROM pg_attribute
WHERE attnum > 0 AND NOT attisdropped AND attrelid IN (
    SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'f', 'v', 'm') AND relpersistence <> 't')
GROUP BY attrelid
