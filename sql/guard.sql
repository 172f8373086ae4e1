-- The guard: event triggers that refuse DDL which unprotects a table, protect new partitions, and announce DDL.
--
-- They run with the rights of whoever sends DDL, superusers included, so they call nothing outside landlord_guard
-- and pg_catalog. They look only at the objects of the command, by index. The guard prevents accidents, not
-- attacks: Landlord's own functions pass it by setting landlord.past_guard, and so could a table's owner.

CREATE OR REPLACE FUNCTION landlord_guard.refuse(tenant_table regclass, cause text, way_out text DEFAULT NULL)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RAISE insufficient_privilege USING
        MESSAGE = format('%s is protected, and this command would %s; if that is meant, first call landlord.unprotect(%L)',
            tenant_table, cause, tenant_table),
        HINT = coalesce(way_out, 'Call landlord.protect again in the same transaction, and the table is never open.');
END
$$;

-- A restore is let through: with --clean it drops each policy before its table, and it protects a table in several
-- steps. It is known by two settings that every script of pg_dump begins with.
CREATE OR REPLACE FUNCTION landlord_guard.is_passed() RETURNS boolean LANGUAGE sql STABLE
    RETURN current_setting('landlord.past_guard', true) IS NOT DISTINCT FROM 'on'
        OR current_setting('check_function_bodies') = 'off' AND current_setting('row_security') = 'off';

-- PREPARE TRANSACTION fails after a NOTIFY. So where it is enabled, only a command that is sure to commit by itself
-- is announced: one in the message that began its transaction, with no word there that could open a block.
CREATE OR REPLACE FUNCTION landlord_guard.announce() RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    -- The BEGIN of a function's body is told apart by what follows it.
    opens_block CONSTANT text := '\m(transaction|chain)\M|\mbegin\s*($|;|--|/\*|(work|isolation|read|not|deferrable)\M)';
BEGIN
    IF current_setting('max_prepared_transactions') = '0'
        OR statement_timestamp() = transaction_timestamp() AND current_query() !~* opens_block
    THEN
        NOTIFY landlord_ddl;
    END IF;
END
$$;

-- A query is judged by the policies of the table that it names, so a parent and its child need the same.
CREATE OR REPLACE FUNCTION landlord_guard.check_inheritance(changed regclass)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    link record;
BEGIN
    FOR link IN
        SELECT inhparent::regclass AS parent, inhrelid::regclass AS child,
            EXISTS (SELECT FROM pg_policy WHERE polrelid = inhparent AND polname = 'landlord_tenant') AS has_parent,
            EXISTS (SELECT FROM pg_policy WHERE polrelid = inhrelid AND polname = 'landlord_tenant') AS has_child
        FROM pg_inherits WHERE changed IN (inhrelid, inhparent)
    LOOP
        CONTINUE WHEN link.has_parent = link.has_child;
        IF link.has_child THEN
            PERFORM landlord_guard.refuse(link.child, format('show its rows through %s', link.parent),
                format('Or protect %s first.', link.parent))
            FROM pg_class WHERE oid = link.parent AND (NOT relrowsecurity OR EXISTS (
                SELECT FROM pg_policy
                WHERE polrelid = link.parent AND polpermissive AND 0 = ANY (polroles) AND pg_get_expr(polqual, polrelid) = 'true'));
        ELSIF (SELECT relkind FROM pg_class WHERE oid = link.child) = 'f' THEN
            RAISE WARNING '% is a foreign table and cannot have row security; grant nothing on it', link.child;
        ELSE
            PERFORM landlord_guard.protect(link.child, landlord_guard.protected_column(link.parent))
            FROM pg_class WHERE oid = link.child AND relpersistence <> 't';
        END IF;
    END LOOP;
END
$$;

-- A trigger sees only the state after a command. So that a fault from before the guard does not block every later
-- migration, a command is blamed only if its text has the keyword that it would need. `sql` is NULL if unknown.
CREATE OR REPLACE FUNCTION landlord_guard.check_table(changed regclass, tag text, sql text)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    IF coalesce(sql ~* '\msecurity\M', true) THEN
        PERFORM landlord_guard.refuse(changed, 'leave it without forced row security',
            'For work across tenants, give the role BYPASSRLS or an exemption.')
        FROM pg_class c JOIN pg_policy ON polrelid = c.oid AND polname = 'landlord_tenant'
        WHERE c.oid = changed AND NOT (relrowsecurity AND relforcerowsecurity);
    END IF;
    IF tag LIKE 'CREATE%' OR coalesce(sql ~* '\m(attach|inherit)\M', true) THEN
        PERFORM landlord_guard.check_inheritance(changed);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION landlord_guard.check_policy(changed oid)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    PERFORM landlord_guard.refuse(polrelid, 'alter one of the policies that protect it')
    FROM pg_policy p
    WHERE oid = changed AND (polname IN ('landlord_tenant', 'landlord_access')
        -- landlord_tenant under a new name.
        OR strpos(pg_get_expr(polqual, polrelid), 'landlord.is_exempt(') > 0
            AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = p.polrelid AND polname = 'landlord_tenant'));
END
$$;

-- Without seqscan and JIT, a plan that was made while the catalogs were small stays quick as they grow.
CREATE OR REPLACE FUNCTION landlord_guard.after_ddl() RETURNS event_trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    command record;
    stack text;
BEGIN
    GET DIAGNOSTICS stack = PG_CONTEXT;
    FOR command IN
        SELECT classid, objid, command_tag, object_type, schema_name, object_identity FROM pg_event_trigger_ddl_commands()
    LOOP
        -- A trigger, policy, rule or constraint has no schema of its own.
        IF (command.schema_name = 'pg_temp' OR command.object_identity ~ ' on pg_temp(_\d+)?\.') IS NOT TRUE
            AND command.command_tag <> 'REFRESH MATERIALIZED VIEW'
        THEN
            PERFORM landlord_guard.announce();
        END IF;
        CONTINUE WHEN command.command_tag = 'COMMENT' OR landlord_guard.is_passed();

        IF command.object_type IN ('table', 'foreign table') THEN
            -- Under another function, the client's query is not the command's text.
            PERFORM landlord_guard.check_table(
                command.objid, command.command_tag, CASE WHEN strpos(stack, E'\n') = 0 THEN current_query() END);
        ELSIF command.command_tag = 'ALTER POLICY' THEN
            PERFORM landlord_guard.check_policy(command.objid);
        ELSIF command.object_type = 'function' AND command.schema_name = 'landlord'
            AND command.object_identity <> 'landlord.prepared_statements()' -- Hardening's.
        THEN
            PERFORM landlord_guard.refuse(polrelid, format('change %s', command.object_identity),
                'Leave the functions of the landlord schema to "landlord install".')
            FROM (SELECT polrelid FROM pg_policy WHERE polname = 'landlord_tenant' LIMIT 1) AS any_table;
        END IF;
    END LOOP;
END
$$;

CREATE OR REPLACE FUNCTION landlord_guard.after_drop() RETURNS event_trigger
    LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off
AS $$
DECLARE
    policy text[];
BEGIN
    IF EXISTS (
        SELECT FROM pg_event_trigger_dropped_objects()
        WHERE original AND NOT is_temporary AND (address_names[1] ~ '^pg_temp(_\d+)?$') IS NOT TRUE
    ) THEN
        PERFORM landlord_guard.announce();
    END IF;
    IF landlord_guard.is_passed() THEN
        RETURN;
    END IF;

    -- A policy also goes with its column and its functions. It may go only with its table.
    FOR policy IN
        SELECT address_names FROM pg_event_trigger_dropped_objects()
        WHERE object_type = 'policy' AND address_names[3] IN ('landlord_tenant', 'landlord_access')
    LOOP
        PERFORM landlord_guard.refuse(oid, format('drop its policy %s', policy[3]))
        FROM pg_class
        WHERE relname = policy[2]::name AND relnamespace = (SELECT oid FROM pg_namespace WHERE nspname = policy[1]::name);
    END LOOP;
END
$$;

GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA landlord_guard TO PUBLIC;

DROP EVENT TRIGGER IF EXISTS landlord_guard_ddl;
DROP EVENT TRIGGER IF EXISTS landlord_guard_drop;
CREATE EVENT TRIGGER landlord_guard_ddl ON ddl_command_end EXECUTE FUNCTION landlord_guard.after_ddl();
CREATE EVENT TRIGGER landlord_guard_drop ON sql_drop EXECUTE FUNCTION landlord_guard.after_drop();

-- Also under session_replication_role = replica, which migrations set to skip foreign keys.
ALTER EVENT TRIGGER landlord_guard_ddl ENABLE ALWAYS;
ALTER EVENT TRIGGER landlord_guard_drop ENABLE ALWAYS;
