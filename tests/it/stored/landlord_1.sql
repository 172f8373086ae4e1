-- pg_dump of a sealed database at version 1, which the tenant with id 3 has left. Never edit it.
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
CREATE SCHEMA landlord;
CREATE SCHEMA landlord_fence;
CREATE FUNCTION landlord.binding() RETURNS text
    LANGUAGE sql STABLE PARALLEL RESTRICTED
    RETURN (SELECT format('%s %s %s %s'::text, pg_backend_pid(), encode(timestamptz_send(pg_postmaster_start_time()), 'hex'::text), inet_client_addr(), inet_client_port()) AS format);
CREATE TABLE landlord.seal_keys (
    id integer NOT NULL,
    inner_block bytea NOT NULL,
    outer_block bytea NOT NULL
);
CREATE FUNCTION landlord.connection_keys() RETURNS TABLE(id integer, key bytea)
    LANGUAGE sql STABLE PARALLEL RESTRICTED
    BEGIN ATOMIC
 SELECT seal_keys.id,
     sha256((seal_keys.outer_block || sha256((seal_keys.inner_block || convert_to(landlord.binding(), 'UTF8'::name))))) AS sha256
    FROM landlord.seal_keys;
END;
CREATE FUNCTION landlord.current_key_id() RETURNS integer
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN 1;
CREATE FUNCTION landlord.folded_key() RETURNS bytea
    LANGUAGE plpgsql IMMUTABLE PARALLEL RESTRICTED
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
BEGIN
    -- Anyone may turn this on, and would be sent the plan that is being made, constants and all.
    IF current_setting('debug_print_plan')::boolean THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT key FROM landlord.connection_keys() WHERE id = landlord.current_key_id());
END
$$;
CREATE FUNCTION landlord.protect(tenant_table regclass, tenant_column name DEFAULT 'tenant_id'::name) RETURNS void
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $_$
DECLARE
    key_type regtype;
    tenant text;
    others text;
    child regclass;
BEGIN
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = tenant_table AND relkind IN ('r', 'p')) THEN
        RAISE wrong_object_type USING MESSAGE = format('%s is not a table that can have row security', tenant_table);
    END IF;
    -- The type is taken without its length or domain: a cast to varchar(4) would cut an id down to another's.
    SELECT coalesce(nullif(t.typbasetype, 0), t.oid) INTO key_type
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE attrelid = tenant_table AND attname = tenant_column AND attnum > 0;
    IF NOT FOUND THEN
        RAISE undefined_column USING MESSAGE = format('%s has no column %I', tenant_table, tenant_column);
    END IF;
    IF key_type <> ALL ('{smallint,integer,bigint,uuid,text,varchar}'::regtype[]) THEN
        RAISE datatype_mismatch USING
            MESSAGE = format('%s.%I has type %s, which cannot be a tenant key', tenant_table, tenant_column, key_type),
            HINT = 'Use an integer type, uuid, text or varchar.';
    END IF;
    tenant := format('landlord.tenant_id()::%s', key_type);
    EXECUTE format(
        'ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY, ALTER COLUMN %I SET DEFAULT %s',
        tenant_table, tenant_column, tenant);
    IF EXISTS (SELECT FROM pg_policy WHERE polrelid = tenant_table AND polname = 'landlord_tenant') THEN
        EXECUTE format('DROP POLICY landlord_tenant ON %s', tenant_table);
    END IF;
    -- Permissive policies add up, so beside another ours would neither close what that one opens nor keep
    -- what it hides. A plain USING (true) for named roles is a deliberate exemption, and stays one.
    SELECT string_agg(quote_ident(polname), ', ' ORDER BY polname) INTO others
    FROM pg_policy
    WHERE polrelid = tenant_table AND polpermissive
        AND (0 = ANY (polroles) OR pg_get_expr(polqual, polrelid) IS DISTINCT FROM 'true');
    IF others IS NOT NULL THEN
        RAISE NOTICE '% has policies of its own (%), so landlord_tenant only narrows them', tenant_table, others
            USING HINT = 'If you drop them, call landlord.protect again in the same transaction.';
    END IF;
    -- The sub-select is evaluated once for a statement, and its result can drive an index scan.
    EXECUTE format(
        'CREATE POLICY landlord_tenant ON %1$s AS %2$s USING (%3$I = (SELECT %4$s)) WITH CHECK (%3$I = (SELECT %4$s))',
        tenant_table, CASE WHEN others IS NULL THEN 'PERMISSIVE' ELSE 'RESTRICTIVE' END, tenant_column, tenant);
    -- A query that names a partition directly is judged by that partition's policies alone.
    FOR child IN SELECT inhrelid FROM pg_inherits WHERE inhparent = tenant_table ORDER BY 1 LOOP
        IF (SELECT relkind FROM pg_class WHERE oid = child) = 'f' THEN
            RAISE WARNING '% is a foreign table and cannot have row security; grant nothing on it', child;
        ELSE
            PERFORM landlord.protect(child, tenant_column);
        END IF;
    END LOOP;
END
$_$;
CREATE FUNCTION landlord.tenant_id() RETURNS text
    LANGUAGE plpgsql STABLE SECURITY DEFINER PARALLEL RESTRICTED
    AS $$
BEGIN
    RETURN CASE
        WHEN pg_catalog.current_setting('landlord.seal', true) OPERATOR(pg_catalog.=) pg_catalog.encode(
            pg_catalog.sha256(landlord.folded_key() OPERATOR(pg_catalog.||) pg_catalog.convert_to(
                pg_catalog.current_setting(landlord.tenant_setting(), true), 'UTF8')), 'hex')
        THEN pg_catalog.current_setting(landlord.tenant_setting(), true)
        ELSE landlord.verify_with_every_key()
    END;
END
$$;
CREATE FUNCTION landlord.tenant_setting() RETURNS text
    LANGUAGE sql IMMUTABLE PARALLEL SAFE
    RETURN 'app.tenant_id'::text;
CREATE FUNCTION landlord.verify_with_every_key() RETURNS text
    LANGUAGE plpgsql STABLE PARALLEL RESTRICTED
    SET search_path TO 'pg_catalog', 'pg_temp'
    AS $$
DECLARE
    tenant text := nullif(current_setting(landlord.tenant_setting(), true), '');
BEGIN
    IF tenant IS NULL THEN
        RETURN NULL;
    END IF;
    IF EXISTS (
        SELECT FROM landlord.connection_keys()
        WHERE encode(sha256(key || convert_to(tenant, 'UTF8')), 'hex') = current_setting('landlord.seal', true)
    ) THEN
        RETURN tenant;
    END IF;
    RAISE insufficient_privilege USING
        MESSAGE = format('%s does not match the seal of this connection', landlord.tenant_setting()),
        HINT = 'Only the pooler can choose a tenant. If it did, run "landlord install" with its seal_key.';
END
$$;
CREATE FUNCTION landlord_fence.refuse() RETURNS trigger
    LANGUAGE plpgsql
    SET search_path TO 'pg_catalog'
    AS $$
            BEGIN
                IF current_setting('landlord.past_fence', true) = 'on' THEN
                    RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
                END IF;
                RAISE 'this tenant is moving or has moved to another database'
                    USING ERRCODE = 'object_not_in_prerequisite_state';
            END $$;
CREATE TABLE landlord.schema_version (
    version integer NOT NULL,
    installed_at timestamp with time zone DEFAULT now() NOT NULL
);
ALTER TABLE landlord.seal_keys ALTER COLUMN id ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME landlord.seal_keys_id_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE public.orders (
    tenant_id bigint DEFAULT (landlord.tenant_id())::bigint NOT NULL,
    id integer NOT NULL,
    item text
);
ALTER TABLE ONLY public.orders FORCE ROW LEVEL SECURITY;
INSERT INTO landlord.schema_version VALUES (1, '2026-12-26 09:50:56.368293+00');
INSERT INTO landlord.seal_keys OVERRIDING SYSTEM VALUE VALUES (1, '\x68686868686868686868686868686868686868686868686868686868686868683636363636363636363636363636363636363636363636363636363636363636', '\x02020202020202020202020202020202020202020202020202020202020202025c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c5c');
INSERT INTO public.orders VALUES (1, 1, 'anvil');
INSERT INTO public.orders VALUES (1, 2, 'rocket	skates');
INSERT INTO public.orders VALUES (2, 1, 'hammock');
INSERT INTO public.orders VALUES (3, 1, 'stapler');
SELECT pg_catalog.setval('landlord.seal_keys_id_seq', 1, true);
ALTER TABLE ONLY landlord.schema_version
    ADD CONSTRAINT schema_version_pkey PRIMARY KEY (version);
ALTER TABLE ONLY landlord.seal_keys
    ADD CONSTRAINT seal_keys_pkey PRIMARY KEY (id);
ALTER TABLE ONLY public.orders
    ADD CONSTRAINT orders_pkey PRIMARY KEY (tenant_id, id);
CREATE TRIGGER landlord_fence BEFORE INSERT OR DELETE OR UPDATE OR TRUNCATE ON public.orders FOR EACH STATEMENT WHEN ((current_setting('app.tenant_id'::text, true) = '3'::text)) EXECUTE FUNCTION landlord_fence.refuse('3');
CREATE TRIGGER landlord_fence_new BEFORE INSERT OR UPDATE ON public.orders FOR EACH ROW WHEN ((new.tenant_id = '3'::bigint)) EXECUTE FUNCTION landlord_fence.refuse();
CREATE TRIGGER landlord_fence_old BEFORE DELETE OR UPDATE ON public.orders FOR EACH ROW WHEN ((old.tenant_id = '3'::bigint)) EXECUTE FUNCTION landlord_fence.refuse();
ALTER TABLE landlord.seal_keys ENABLE ROW LEVEL SECURITY;
CREATE POLICY landlord_tenant ON public.orders USING ((tenant_id = ( SELECT (landlord.tenant_id())::bigint AS tenant_id))) WITH CHECK ((tenant_id = ( SELECT (landlord.tenant_id())::bigint AS tenant_id)));
ALTER TABLE public.orders ENABLE ROW LEVEL SECURITY;
GRANT USAGE ON SCHEMA landlord TO PUBLIC;
REVOKE ALL ON FUNCTION landlord.binding() FROM PUBLIC;
REVOKE ALL ON FUNCTION landlord.connection_keys() FROM PUBLIC;
REVOKE ALL ON FUNCTION landlord.current_key_id() FROM PUBLIC;
REVOKE ALL ON FUNCTION landlord.folded_key() FROM PUBLIC;
REVOKE ALL ON FUNCTION landlord.verify_with_every_key() FROM PUBLIC;
GRANT SELECT,INSERT,DELETE,UPDATE ON TABLE public.orders TO app;
