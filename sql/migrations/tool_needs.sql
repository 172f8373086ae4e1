-- Follows place.sql. $3 is whether a tool can act as the place's only tenant.
SELECT
    -- Whether there are tables under row security, and each is certain to show the tool all its rows.
    (SELECT coalesce(bool_and(
        EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid AND polpermissive AND polcmd = '*'
                    AND pg_get_expr(polqual, polrelid) = 'true'
                    AND EXISTS (SELECT FROM unnest(polroles) r WHERE r = 0 OR pg_has_role(r, 'USAGE')))
            AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = c.oid AND NOT polpermissive
                                AND strpos(pg_get_expr(polqual, polrelid), 'landlord.is_exempt(') = 0)
        OR $3::boolean AND (SELECT bool_and(polname IN ('landlord_tenant', 'landlord_access')) AND bool_or(polpermissive)
                            FROM pg_policy WHERE polrelid = c.oid) IS TRUE), false)
     FROM pg_class c WHERE c.oid = ANY (oids) AND row_security_active(c.oid)),
    -- Whether the tool might take a table of public for its own record of versions.
    $1 <> '' AND EXISTS (
        SELECT FROM pg_depend d JOIN pg_class c ON c.oid = d.objid
        WHERE (d.refclassid, d.refobjid, d.classid) = ('pg_namespace'::regclass, to_regnamespace('public'), c.tableoid)
            AND relkind = 'r'
            AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
            AND (cardinality(oids) = 0
                OR relname ~* (TABLE version_tables)
                AND NOT EXISTS (SELECT FROM pg_class own WHERE own.oid = ANY (oids) AND own.relname = c.relname)))
FROM relations
