-- What has been applied in this database. A row commits with the statements that it tells of, which the catalog's
-- record cannot, and it goes wherever the database is copied or restored.
DO $$
DECLARE
    other text;
BEGIN
    IF to_regnamespace('landlord_migrations') IS NOT NULL THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('landlord_migrations'));
    IF EXISTS (SELECT FROM pg_namespace WHERE nspname = 'landlord_migrations') THEN
        RETURN;
    END IF;
    CREATE SCHEMA landlord_migrations;
    CREATE TABLE landlord_migrations.applied (
        schema     text NOT NULL, -- Empty for the tables that are in no tenant's schema.
        name       text NOT NULL,
        checksum   text NOT NULL,
        is_done    boolean NOT NULL DEFAULT true,
        -- Only for work that is not one transaction, and until it is done:
        statements integer NOT NULL DEFAULT 0, -- How many have been applied.
        relations  oid[],                      -- Those from before the migration.
        indexes    oid[],                      -- Those from before a statement that is running outside a transaction.
        updated_at timestamptz NOT NULL DEFAULT now(),
        PRIMARY KEY (schema, name)
    );
    FOR other IN
        SELECT DISTINCT coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC')
        FROM pg_default_acl, aclexplode(defaclacl) WHERE pg_get_userbyid(grantee) <> current_user
    LOOP
        EXECUTE format('REVOKE ALL ON SCHEMA landlord_migrations FROM %1$s;
                        REVOKE ALL ON landlord_migrations.applied FROM %1$s', other);
    END LOOP;
END $$
