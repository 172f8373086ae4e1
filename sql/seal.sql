-- landlord.tenant_id() and landlord.claim() for a database with a seal key.
-- src/protocol/seal/mod.rs holds the other half.
--
-- The installer defines binding(), tenant_setting() and current_key_id(), and privileges.sql keeps the
-- helpers private. All are PARALLEL RESTRICTED, as a worker has another pid: the leader evaluates a
-- policy's (SELECT landlord.tenant_id()) and hands the result to its workers.

-- For each stored key, HMAC-SHA-256 of this backend's identity.
CREATE OR REPLACE FUNCTION landlord.connection_keys() RETURNS TABLE (id integer, key bytea)
    LANGUAGE sql STABLE PARALLEL RESTRICTED
BEGIN ATOMIC
    SELECT id, sha256(outer_block || sha256(inner_block || convert_to(landlord.binding(), 'UTF8')))
    FROM landlord.seal_keys;
END;

-- IMMUTABLE on purpose. The planner folds the result into tenant_id()'s cached plan, which is private to
-- the backend, so the table is read once for a connection and not once for a statement. Every install
-- replaces tenant_id(), which discards that plan.
CREATE OR REPLACE FUNCTION landlord.folded_key() RETURNS bytea
    LANGUAGE plpgsql IMMUTABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    -- Anyone may turn this on, and would be sent the plan that is being made, constants and all.
    IF current_setting('debug_print_plan')::boolean THEN
        RETURN NULL;
    END IF;
    RETURN (SELECT key FROM landlord.connection_keys() WHERE id = landlord.current_key_id());
END
$$;

-- Every case but the usual one: no tenant, a token's claims, the other key of a rotation, no folded key, a forgery.
CREATE OR REPLACE FUNCTION landlord.verify_with_every_key() RETURNS text
    LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tenant text := nullif(current_setting(landlord.tenant_setting(), true), '');
    seal text := current_setting('landlord.seal', true);
    claims text := substr(seal, 65);
    message bytea := convert_to(tenant, 'UTF8');
BEGIN
    IF tenant IS NULL THEN
        RETURN NULL;
    END IF;
    IF claims <> '' THEN
        message := decode('00', 'hex') || message || decode('00', 'hex') || convert_to(claims, 'UTF8');
        IF encode(sha256(landlord.folded_key() || message), 'hex') = left(seal, 64) THEN
            RETURN tenant;
        END IF;
    END IF;
    IF EXISTS (
        SELECT FROM landlord.connection_keys() WHERE encode(sha256(key || message), 'hex') = left(seal, 64)
    ) THEN
        RETURN tenant;
    END IF;
    RAISE insufficient_privilege USING
        MESSAGE = format('%s does not match the seal of this connection', landlord.tenant_setting()),
        HINT = 'Only the pooler can choose a tenant. If it did, run "landlord install" with its seal_key.';
END
$$;

-- This runs for every statement, hence one expression and no SET clause, each of which would cost about as
-- much as the hash. Instead every function and operator is qualified, so search_path has nothing to decide.
CREATE OR REPLACE FUNCTION landlord.tenant_id() RETURNS text
    LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SECURITY DEFINER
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

-- The claim of the client's token that was configured for this setting, or NULL. It is read from the seal, which
-- tenant_id() has just verified, so what SQL does to the setting itself changes nothing.
CREATE OR REPLACE FUNCTION landlord.claim(setting text) RETURNS text
    LANGUAGE plpgsql STABLE PARALLEL RESTRICTED SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    claims text := nullif(substr(current_setting('landlord.seal', true), 65), '');
BEGIN
    IF landlord.tenant_id() IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN nullif(convert_from(decode(claims, 'hex'), 'UTF8')::jsonb ->> lower(setting COLLATE "C"), '');
END
$$;
