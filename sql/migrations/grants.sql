-- The statements that let the roles $2 use the new relations $1. $3 are the older relations of the place, $4 is whether
-- it is one tenant's, and $5 whether the migration may have revoked something. What it has revoked stays so.
SELECT format('GRANT %s ON %s TO %I',
        CASE relkind WHEN 'S' THEN 'USAGE, SELECT' ELSE 'SELECT, INSERT, UPDATE, DELETE' END, c.oid::regclass, rolname)
    || CASE WHEN has_schema_privilege(r.oid, relnamespace, 'USAGE') THEN ''
        ELSE format('; GRANT USAGE ON SCHEMA %s TO %I', relnamespace::regnamespace, rolname) END
FROM pg_class c, pg_roles r
WHERE c.oid = ANY ($1::oid[]) AND rolname = ANY ($2::text[]) AND pg_has_role(relowner, 'USAGE')
    -- A partition is reached through its parent, and a materialized view cannot have row security.
    AND (relkind IN ('r', 'p', 'v', 'S') AND NOT relispartition OR relkind = 'm' AND $4::boolean)
    AND CASE WHEN NOT has_schema_privilege(r.oid, relnamespace, 'USAGE')
            -- A schema that was closed to the role stays so.
            THEN NOT EXISTS (SELECT FROM pg_class old WHERE old.oid = ANY ($3::oid[]) AND old.relnamespace = c.relnamespace)
                AND (relacl IS NULL OR NOT $5::boolean)
        WHEN CASE relkind WHEN 'S' THEN has_sequence_privilege(r.oid, c.oid, 'USAGE, SELECT, UPDATE')
            ELSE has_any_column_privilege(r.oid, c.oid, 'SELECT, INSERT, UPDATE') END THEN false
        -- Default privileges gave it some, so they were taken away.
        WHEN EXISTS (SELECT FROM pg_default_acl, aclexplode(defaclacl)
                     WHERE defaclrole = relowner AND defaclnamespace IN (0, relnamespace) AND grantee = r.oid
                         AND defaclobjtype = CASE relkind WHEN 'S' THEN 'S' ELSE 'r' END::"char") THEN false
        ELSE relacl IS NULL OR NOT $5 END
