SELECT attrelid, array_agg(attnum), array_agg(attname::text), array_agg(atttypid), bool_or(attidentity <> ''),
    ARRAY(SELECT DISTINCT grantee FROM unnest(array_agg(attacl::text) FILTER (WHERE attacl IS NOT NULL)) AS acl,
        aclexplode(acl::aclitem[]))
FROM pg_attribute
WHERE attnum > 0 AND NOT attisdropped AND attrelid IN (
    SELECT oid FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p', 'f', 'v', 'm') AND relpersistence <> 't')
GROUP BY attrelid
