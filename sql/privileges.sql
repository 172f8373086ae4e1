-- Sets the rights on everything in the landlord schema, whatever ALTER DEFAULT PRIVILEGES has added.

DO $$
DECLARE
    command text;
BEGIN
    FOR command IN
        WITH objects (name, owner, acl) AS (
            SELECT 'SCHEMA landlord', nspowner, nspacl FROM pg_namespace WHERE nspname = 'landlord'
            UNION ALL
            SELECT 'TABLE ' || oid::regclass, relowner, relacl
            FROM pg_class WHERE relnamespace = 'landlord'::regnamespace
            UNION ALL
            SELECT 'FUNCTION ' || oid::regprocedure, proowner, coalesce(proacl, acldefault('f', proowner))
            FROM pg_proc WHERE pronamespace = 'landlord'::regnamespace
        )
        SELECT DISTINCT format('REVOKE ALL ON %s FROM %s CASCADE', name, coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
        FROM objects, aclexplode(acl)
        WHERE grantee <> owner AND pg_get_userbyid(owner) = current_user -- What hardening adds is a superuser's.
    LOOP
        EXECUTE command;
    END LOOP;

    GRANT USAGE ON SCHEMA landlord TO PUBLIC;
    FOR command IN
        SELECT format('GRANT EXECUTE ON FUNCTION %s TO PUBLIC', oid::regprocedure)
        FROM pg_proc
        WHERE pronamespace = 'landlord'::regnamespace AND (proname LIKE 'protect%' OR proname IN (
            'claim', 'tenant_id', 'tenant_setting', 'server_role', 'is_exempt', 'has_exemption', 'unprotect', 'upgrade_table'))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;
