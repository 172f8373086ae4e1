SELECT c.oid, relnamespace, relname::text, relkind, relowner, relrowsecurity, relforcerowsecurity,
    relkind = 'v' AND EXISTS (SELECT FROM pg_options_to_table(reloptions)
        WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END),
    CASE WHEN relacl IS NULL THEN '{}' ELSE ARRAY(
        SELECT DISTINCT grantee FROM aclexplode(relacl)
        WHERE privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')) END,
    CASE WHEN relkind = 'f' THEN (
        SELECT fdwname::text FROM pg_foreign_table
        JOIN pg_foreign_server s ON s.oid = ftserver JOIN pg_foreign_data_wrapper w ON w.oid = srvfdw
        WHERE ftrelid = c.oid) END,
    CASE WHEN relacl IS NULL THEN '{}' ELSE ARRAY(
        SELECT grantee FROM aclexplode(relacl) WHERE privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE', 'TRUNCATE')
        GROUP BY grantee HAVING every(privilege_type = 'INSERT')) END
FROM pg_class c WHERE relkind IN ('r', 'p', 'f', 'v', 'm', 'S') AND relpersistence <> 't'
