-- pg_dump of a catalog at version 1, in which a move of initech has left its old copy. Never edit it.
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
CREATE SCHEMA landlord_catalog;
CREATE FUNCTION landlord_catalog.note_change() RETURNS trigger
    LANGUAGE plpgsql SECURITY DEFINER
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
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
CREATE TABLE landlord_catalog.changes (
    xid xid8 DEFAULT pg_current_xact_id() NOT NULL,
    kind text NOT NULL,
    name text,
    changed_at timestamp with time zone DEFAULT clock_timestamp() NOT NULL
);
CREATE TABLE landlord_catalog.memberships (
    name text NOT NULL,
    tenant text NOT NULL
);
CREATE TABLE landlord_catalog.operations (
    tenant text NOT NULL,
    plan jsonb NOT NULL,
    started_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE landlord_catalog.poolers (
    run text NOT NULL,
    name text NOT NULL,
    backend_pid integer NOT NULL,
    seen pg_snapshot,
    busy text[] DEFAULT '{}'::text[] NOT NULL,
    stamps text[] DEFAULT '{}'::text[] NOT NULL,
    heard_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE landlord_catalog.tenants (
    name text NOT NULL,
    id text NOT NULL,
    tier text NOT NULL,
    status text DEFAULT 'active'::text NOT NULL,
    stamp text,
    url text,
    database text,
    schema text,
    role text,
    role_password text,
    overrides jsonb DEFAULT '{}'::jsonb NOT NULL,
    settings jsonb DEFAULT '{}'::jsonb NOT NULL,
    created_at timestamp with time zone DEFAULT now() NOT NULL,
    CONSTRAINT tenants_overrides_check CHECK ((jsonb_typeof(overrides) = 'object'::text)),
    CONSTRAINT tenants_settings_check CHECK ((jsonb_typeof(settings) = 'object'::text)),
    CONSTRAINT tenants_status_check CHECK ((status = ANY (ARRAY['active'::text, 'suspended'::text, 'held'::text])))
);
CREATE TABLE landlord_catalog.tiers (
    name text NOT NULL,
    limits jsonb DEFAULT '{}'::jsonb NOT NULL,
    CONSTRAINT tiers_limits_check CHECK ((jsonb_typeof(limits) = 'object'::text))
);
CREATE TABLE landlord_catalog.usage (
    day date NOT NULL,
    tenant text NOT NULL,
    database text NOT NULL,
    transactions bigint NOT NULL,
    statements bigint NOT NULL,
    rows bigint NOT NULL,
    bytes_in bigint NOT NULL,
    bytes_out bigint NOT NULL,
    errors bigint NOT NULL,
    refusals bigint NOT NULL,
    server_us bigint NOT NULL,
    wait_us bigint NOT NULL,
    updated_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE landlord_catalog.usage_batches (
    run text NOT NULL,
    batch bigint NOT NULL,
    flushed_at timestamp with time zone DEFAULT now() NOT NULL
);
CREATE TABLE landlord_catalog.users (
    name text NOT NULL,
    password text,
    tenant text,
    all_tenants boolean DEFAULT false NOT NULL,
    options jsonb DEFAULT '{}'::jsonb NOT NULL,
    CONSTRAINT users_check CHECK (((tenant IS NULL) OR (NOT all_tenants))),
    CONSTRAINT users_options_check CHECK ((jsonb_typeof(options) = 'object'::text))
);
CREATE TABLE landlord_catalog.version (
    version integer NOT NULL
);
INSERT INTO landlord_catalog.memberships VALUES ('jobs', 'globex');
INSERT INTO landlord_catalog.operations VALUES ('initech', '{"at": {"url": null, "stamp": null, "database": null}, "step": "clear", "moved": true, "extent": "rows"}', '2026-12-26 09:50:56.973126+00');
INSERT INTO landlord_catalog.tenants VALUES ('acme', '1', 'gold', 'active', NULL, NULL, NULL, NULL, NULL, NULL, '{"max_queue": "7"}', '{"app.beta": "on"}', '2026-12-26 09:50:56.670769+00');
INSERT INTO landlord_catalog.tenants VALUES ('globex', '2', 'gold', 'suspended', NULL, NULL, NULL, NULL, NULL, NULL, '{}', '{}', '2026-12-26 09:50:56.705053+00');
INSERT INTO landlord_catalog.tenants VALUES ('initech', '3', 'gold', 'active', 'east', NULL, NULL, NULL, NULL, NULL, '{}', '{}', '2026-12-26 09:50:56.75571+00');
INSERT INTO landlord_catalog.tiers VALUES ('gold', '{"settings": {"app.plan": "gold"}, "max_connections": 3}');
INSERT INTO landlord_catalog.usage VALUES ('2026-02-10', 'acme', 'app', 10, 20, 30, 40, 50, 1, 2, 1500000, 250000, '2026-12-26 09:50:56.866275+00');
INSERT INTO landlord_catalog.users VALUES ('jobs', 'test-password', NULL, false, '{}');
INSERT INTO landlord_catalog.users VALUES ('alice', 'SCRAM-SHA-256$4096:0kujKbvSsO16Qv/ix+PRYA==$cFpHl2/nFF8mOXwnnDxmB4u03HcEC6olToPyU1ekklg=:3iOS0hoRY88OuQW6r1rqN/0qlQdKWw+FzKBE5UaB+IU=', 'acme', false, '{}');
INSERT INTO landlord_catalog.version VALUES (1);
ALTER TABLE ONLY landlord_catalog.memberships
    ADD CONSTRAINT memberships_pkey PRIMARY KEY (name, tenant);
ALTER TABLE ONLY landlord_catalog.operations
    ADD CONSTRAINT operations_pkey PRIMARY KEY (tenant);
ALTER TABLE ONLY landlord_catalog.poolers
    ADD CONSTRAINT poolers_pkey PRIMARY KEY (run);
ALTER TABLE ONLY landlord_catalog.tenants
    ADD CONSTRAINT tenants_id_key UNIQUE (id);
ALTER TABLE ONLY landlord_catalog.tenants
    ADD CONSTRAINT tenants_pkey PRIMARY KEY (name);
ALTER TABLE ONLY landlord_catalog.tiers
    ADD CONSTRAINT tiers_pkey PRIMARY KEY (name);
ALTER TABLE ONLY landlord_catalog.usage_batches
    ADD CONSTRAINT usage_batches_pkey PRIMARY KEY (run);
ALTER TABLE ONLY landlord_catalog.usage
    ADD CONSTRAINT usage_pkey PRIMARY KEY (day, tenant, database);
ALTER TABLE ONLY landlord_catalog.users
    ADD CONSTRAINT users_pkey PRIMARY KEY (name);
CREATE INDEX changes_xid_idx ON landlord_catalog.changes USING btree (xid);
CREATE INDEX memberships_tenant_idx ON landlord_catalog.memberships USING btree (tenant);
CREATE UNIQUE INDEX tenants_folded_id ON landlord_catalog.tenants USING btree (lower(
CASE
    WHEN (length(id) = 36) THEN replace(id, '-'::text, ''::text)
    ELSE id
END));
CREATE INDEX usage_tenant_day_idx ON landlord_catalog.usage USING btree (tenant, day);
CREATE INDEX users_tenant_idx ON landlord_catalog.users USING btree (tenant);
CREATE TRIGGER note_delete AFTER DELETE ON landlord_catalog.memberships REFERENCING OLD TABLE AS old_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_delete AFTER DELETE ON landlord_catalog.tenants REFERENCING OLD TABLE AS old_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tenant');
CREATE TRIGGER note_delete AFTER DELETE ON landlord_catalog.tiers REFERENCING OLD TABLE AS old_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tier');
CREATE TRIGGER note_delete AFTER DELETE ON landlord_catalog.users REFERENCING OLD TABLE AS old_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_insert AFTER INSERT ON landlord_catalog.memberships REFERENCING NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_insert AFTER INSERT ON landlord_catalog.tenants REFERENCING NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tenant');
CREATE TRIGGER note_insert AFTER INSERT ON landlord_catalog.tiers REFERENCING NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tier');
CREATE TRIGGER note_insert AFTER INSERT ON landlord_catalog.users REFERENCING NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_truncate AFTER TRUNCATE ON landlord_catalog.memberships FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_truncate AFTER TRUNCATE ON landlord_catalog.tenants FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tenant');
CREATE TRIGGER note_truncate AFTER TRUNCATE ON landlord_catalog.tiers FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tier');
CREATE TRIGGER note_truncate AFTER TRUNCATE ON landlord_catalog.users FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_update AFTER UPDATE ON landlord_catalog.memberships REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
CREATE TRIGGER note_update AFTER UPDATE ON landlord_catalog.tenants REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tenant');
CREATE TRIGGER note_update AFTER UPDATE ON landlord_catalog.tiers REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('tier');
CREATE TRIGGER note_update AFTER UPDATE ON landlord_catalog.users REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows FOR EACH STATEMENT EXECUTE FUNCTION landlord_catalog.note_change('user');
ALTER TABLE ONLY landlord_catalog.memberships
    ADD CONSTRAINT memberships_name_fkey FOREIGN KEY (name) REFERENCES landlord_catalog.users(name) ON UPDATE CASCADE ON DELETE CASCADE;
ALTER TABLE ONLY landlord_catalog.operations
    ADD CONSTRAINT operations_tenant_fkey FOREIGN KEY (tenant) REFERENCES landlord_catalog.tenants(name) ON DELETE CASCADE;
REVOKE ALL ON FUNCTION landlord_catalog.note_change() FROM PUBLIC;
