SELECT oid, nspname::text,
    ARRAY(SELECT grantee FROM aclexplode(coalesce(nspacl, acldefault('n', nspowner))) WHERE privilege_type = 'USAGE')
FROM pg_namespace WHERE nspname !~ '^pg_(toast_)?temp_'
