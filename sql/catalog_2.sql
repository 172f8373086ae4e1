-- Version 2 of the catalog: the record of `landlord migrate`. It adds tables, and changes nothing that version 1 reads.

SET LOCAL search_path = landlord_catalog, pg_temp;

CREATE TABLE migrations (
    name          text PRIMARY KEY,
    position      bigint GENERATED ALWAYS AS IDENTITY,
    checksum      text NOT NULL, -- Of the file, or of the tool's command line.
    sql           text,          -- Kept for tenants that come later. Null for a tool.
    scope         text[] NOT NULL, -- The kinds of place that it is for, such as 'schemas of app'.
    -- Checksums of the tables at some places, by which the version of a new place is recognised.
    tables_before text[] NOT NULL DEFAULT '{}',
    tables_after  text[] NOT NULL DEFAULT '{}',
    created_at    timestamptz NOT NULL DEFAULT now()
);

-- 'started' means that some or all of it may have been applied, and 'failed' that it is to be run again.
CREATE TABLE migration_places (
    migration  text NOT NULL REFERENCES migrations ON DELETE CASCADE,
    place      text NOT NULL,
    state      text NOT NULL CHECK (state IN ('started', 'failed', 'done')),
    error      text,
    updated_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (migration, place)
);
CREATE INDEX ON migration_places (place);

-- New tenants that are suspended until a tool has migrated their tables. Whoever sets the status takes over.
CREATE TABLE unmigrated_tenants (
    tenant text PRIMARY KEY REFERENCES tenants ON DELETE CASCADE ON UPDATE CASCADE
);

CREATE FUNCTION forget_unmigrated() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM landlord_catalog.unmigrated_tenants WHERE tenant = NEW.name;
    RETURN NULL;
END $$;
CREATE TRIGGER forget_unmigrated AFTER UPDATE OF status ON tenants FOR EACH ROW EXECUTE FUNCTION forget_unmigrated();

-- Default privileges may just have granted these to other roles. Grants on the older tables stay.
DO $$
DECLARE
    other text;
BEGIN
    FOR other IN
        SELECT 'PUBLIC'
        UNION
        SELECT grantee::regrole::text
        FROM pg_default_acl, aclexplode(defaclacl)
        WHERE grantee <> 0 AND pg_get_userbyid(grantee) <> current_user
    LOOP
        EXECUTE format('REVOKE ALL ON migrations, migration_places, unmigrated_tenants FROM %1$s;
                        REVOKE ALL ON FUNCTION forget_unmigrated FROM %1$s', other);
    END LOOP;
END $$;

-- A Landlord refuses a catalog whose `version` it does not know. So that column stays at the oldest version that can
-- work with these tables, and `installed` tells how many steps have been applied.
ALTER TABLE version ADD installed integer NOT NULL DEFAULT 2;
