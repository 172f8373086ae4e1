-- The tables that version 1 protected, and the unprotected partitions of protected tables.
-- `narrowed` names the policies that add to the tenant's rows now, and will not after the upgrade.
WITH outdated AS (
    SELECT polrelid AS oid, polpermissive AS is_permissive FROM pg_policy
    WHERE polname = 'landlord_tenant' AND NOT EXISTS (
        SELECT FROM pg_depend
        WHERE (classid, objid, refobjid) = ('pg_policy'::regclass, pg_policy.oid, 'landlord.is_exempt'::regproc))
    UNION
    SELECT inhrelid, false FROM pg_inherits JOIN pg_policy ON polrelid = inhparent AND polname = 'landlord_tenant'
    WHERE NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = inhrelid AND polname = 'landlord_tenant')
)
SELECT oid, oid::regclass::text AS name, relowner::regrole::text AS owner,
    (SELECT string_agg(quote_ident(polname), ', ' ORDER BY polname) FROM pg_policy
     WHERE is_permissive AND polrelid = c.oid AND polpermissive AND polname <> 'landlord_tenant'
        AND (0 = ANY (polroles) OR pg_get_expr(polqual, polrelid) IS DISTINCT FROM 'true')) AS narrowed
FROM outdated JOIN pg_class c USING (oid)
WHERE relkind IN ('r', 'p') AND relpersistence <> 't'
ORDER BY oid
