-- Version 1 of the catalog. Landlord applies it in one transaction, as the role in [catalog] url.

CREATE SCHEMA IF NOT EXISTS landlord_catalog;
SET LOCAL search_path = landlord_catalog, pg_temp;

CREATE TABLE version (version integer NOT NULL);
INSERT INTO version VALUES (0);

CREATE TABLE tiers (
    name   text PRIMARY KEY,
    limits jsonb NOT NULL DEFAULT '{}' CHECK (jsonb_typeof(limits) = 'object')
);

CREATE TABLE tenants (
    name          text PRIMARY KEY,
    id            text NOT NULL UNIQUE,
    tier          text NOT NULL, -- No foreign key: the tier may stand in the configuration file.
    status        text NOT NULL DEFAULT 'active' CHECK (status IN ('active', 'suspended', 'held')),
    stamp         text,
    url           text,
    database      text,
    schema        text,
    role          text,
    role_password text,
    overrides     jsonb NOT NULL DEFAULT '{}' CHECK (jsonb_typeof(overrides) = 'object'),
    settings      jsonb NOT NULL DEFAULT '{}' CHECK (jsonb_typeof(settings) = 'object'),
    created_at    timestamptz NOT NULL DEFAULT now()
);
-- Ids that a uuid or case-insensitive column would hold equal.
CREATE UNIQUE INDEX tenants_folded_id ON tenants (lower(CASE WHEN length(id) = 36 THEN replace(id, '-', '') ELSE id END));

CREATE TABLE users (
    name        text PRIMARY KEY,
    password    text,
    tenant      text,
    all_tenants boolean NOT NULL DEFAULT false,
    options     jsonb NOT NULL DEFAULT '{}' CHECK (jsonb_typeof(options) = 'object'),
    CHECK (tenant IS NULL OR NOT all_tenants)
);
CREATE INDEX ON users (tenant);

CREATE TABLE memberships (
    name   text NOT NULL REFERENCES users ON DELETE CASCADE ON UPDATE CASCADE,
    tenant text NOT NULL,
    PRIMARY KEY (name, tenant)
);
CREATE INDEX ON memberships (tenant);

-- Which entries each transaction touched. A pooler asks for those that its last snapshot could not
-- see, so writers need no common lock and a slow commit is never missed. A null name means "all".
CREATE TABLE changes (
    xid        xid8 NOT NULL DEFAULT pg_current_xact_id(),
    kind       text NOT NULL,
    name       text,
    changed_at timestamptz NOT NULL DEFAULT clock_timestamp()
);
CREATE INDEX ON changes (xid);

-- SECURITY DEFINER, so that a sign-up service needs rights on the tables that it writes and no more.
CREATE FUNCTION note_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    names text[];
BEGIN
    IF TG_OP IN ('INSERT', 'UPDATE') THEN
        names := ARRAY(SELECT DISTINCT name FROM new_rows LIMIT 5001);
    END IF;
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
        names := names || ARRAY(SELECT DISTINCT name FROM old_rows LIMIT 5001);
    END IF;
    IF TG_OP = 'TRUNCATE' OR cardinality(names) > 5000 THEN
        names := ARRAY[NULL];
    END IF;
    INSERT INTO landlord_catalog.changes (kind, name) SELECT DISTINCT TG_ARGV[0], unnest(names);
    NOTIFY landlord_catalog;
    RETURN NULL;
END $$;

DO $$
BEGIN
    EXECUTE (
        SELECT string_agg(format(
            'CREATE TRIGGER %I AFTER %s ON %I %s FOR EACH STATEMENT EXECUTE FUNCTION note_change(%L)',
            'note_' || event, event, watched, transition, kind), ';')
        FROM (VALUES ('tiers', 'tier'), ('tenants', 'tenant'), ('users', 'user'), ('memberships', 'user'))
                 AS tables (watched, kind),
             (VALUES ('insert', 'REFERENCING NEW TABLE AS new_rows'),
                     ('update', 'REFERENCING NEW TABLE AS new_rows OLD TABLE AS old_rows'),
                     ('delete', 'REFERENCING OLD TABLE AS old_rows'),
                     ('truncate', '')) AS events (event, transition));
END $$;

-- One row for each running pooler: how far it has read, and for which tenants under an operation
-- it still runs transactions.
CREATE TABLE poolers (
    run         text PRIMARY KEY,
    name        text NOT NULL,
    backend_pid integer NOT NULL,
    seen        pg_snapshot,
    busy        text[] NOT NULL DEFAULT '{}',
    stamps      text[] NOT NULL DEFAULT '{}',
    heard_at    timestamptz NOT NULL DEFAULT now()
);

-- A move, restore or deletion that has begun and not ended: what is needed to finish or undo it.
CREATE TABLE operations (
    tenant     text PRIMARY KEY REFERENCES tenants ON DELETE CASCADE,
    plan       jsonb NOT NULL,
    started_at timestamptz NOT NULL DEFAULT now()
);

-- Days are UTC. Rows outlive their tenant, because the last bill comes after the deletion.
CREATE TABLE usage (
    day          date NOT NULL,
    tenant       text NOT NULL,
    database     text NOT NULL,
    transactions bigint NOT NULL,
    statements   bigint NOT NULL,
    rows         bigint NOT NULL,
    bytes_in     bigint NOT NULL,
    bytes_out    bigint NOT NULL,
    errors       bigint NOT NULL,
    refusals     bigint NOT NULL,
    server_us    bigint NOT NULL,
    wait_us      bigint NOT NULL,
    updated_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (day, tenant, database)
);
CREATE INDEX ON usage (tenant, day);

-- The last batch of usage taken from each run of a pooler, so that a retry adds nothing.
CREATE TABLE usage_batches (
    run        text PRIMARY KEY,
    batch      bigint NOT NULL,
    flushed_at timestamptz NOT NULL DEFAULT now()
);

-- Default privileges may just have granted all this to the server role. Take it back.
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
        EXECUTE format('REVOKE ALL ON SCHEMA landlord_catalog FROM %1$s;
                        REVOKE ALL ON ALL TABLES IN SCHEMA landlord_catalog FROM %1$s;
                        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA landlord_catalog FROM %1$s', other);
    END LOOP;
END $$;
