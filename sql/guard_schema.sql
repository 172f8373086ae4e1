-- Makes the schema of the guard, in which no role but the installer and superusers can change anything.

DO $$
DECLARE
    command text;
BEGIN
    -- What a lesser role has made or restored under this name is not adopted. A table in it stops the install.
    IF EXISTS (
        SELECT FROM pg_namespace n LEFT JOIN pg_proc ON pronamespace = n.oid JOIN pg_roles r ON r.oid IN (nspowner, proowner)
        WHERE nspname = 'landlord_guard' AND NOT rolsuper AND rolname <> current_user
    ) THEN
        DROP EVENT TRIGGER IF EXISTS landlord_guard_ddl;
        DROP EVENT TRIGGER IF EXISTS landlord_guard_drop;
        FOR command IN
            SELECT format('DROP ROUTINE %s', oid::regprocedure) FROM pg_proc WHERE pronamespace = 'landlord_guard'::regnamespace
        LOOP
            EXECUTE command;
        END LOOP;
        DROP SCHEMA landlord_guard;
    END IF;
    IF to_regnamespace('landlord_guard') IS NULL THEN
        CREATE SCHEMA landlord_guard;
    END IF;

    FOR command IN
        SELECT format('REVOKE ALL ON SCHEMA landlord_guard FROM %s CASCADE', coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'))
        FROM pg_namespace, aclexplode(nspacl) WHERE nspname = 'landlord_guard' AND grantee <> nspowner
    LOOP
        EXECUTE command;
    END LOOP;
    GRANT USAGE ON SCHEMA landlord_guard TO PUBLIC;
END
$$;
