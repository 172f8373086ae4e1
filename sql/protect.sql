-- Confines a table, with its partitions and children, to the current tenant. Run by the table's owner.
--
-- The guard has its own copy of these functions, made by changing the schema of every name that begins with
-- "protect". So they may call no other function of the landlord schema.

-- The current tenant, as an expression that the column can be compared with.
CREATE OR REPLACE FUNCTION landlord.protected_value(tenant_table regclass, tenant_column name)
    RETURNS text LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    key_type regtype;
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
    RETURN format('landlord.tenant_id()::%s', key_type);
END
$$;

-- The column that a table is protected by, or NULL. If its policy was edited to read several, the one whose
-- default is the tenant.
CREATE OR REPLACE FUNCTION landlord.protected_column(tenant_table regclass)
    RETURNS name LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    RETURN (
        SELECT CASE WHEN count(DISTINCT attname) = 1 THEN min(attname)
            ELSE min(attname) FILTER (WHERE pg_get_expr(adbin, adrelid) LIKE '%landlord.tenant_id()%') END
        FROM pg_policy p
        JOIN pg_depend d ON (d.classid, d.objid, d.refobjid) = ('pg_policy'::regclass, p.oid, polrelid)
        JOIN pg_attribute ON (attrelid, attnum) = (polrelid, d.refobjsubid)
        LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE polrelid = tenant_table AND polname = 'landlord_tenant');
END
$$;

-- Marks the column in its comment, which outlasts a migration tool that drops the policies and the default.
CREATE OR REPLACE FUNCTION landlord.protect_with_mark(tenant_table regclass, tenant_column name, is_marked boolean)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    old text := col_description(tenant_table,
        (SELECT attnum FROM pg_attribute WHERE attrelid = tenant_table AND attname = tenant_column));
BEGIN
    IF tenant_column IS NOT NULL AND is_marked <> coalesce(old ILIKE '%landlord:tenant%', false) THEN
        EXECUTE format('COMMENT ON COLUMN %s.%I IS %L', tenant_table, tenant_column,
            CASE WHEN is_marked THEN concat_ws(' ', old, 'landlord:tenant')
                ELSE regexp_replace(old, ' ?landlord:tenant', '', 'gi') END);
    END IF;
END
$$;

-- Gives a partition the exemptions of its parents, so that a job which names it does not find it empty.
CREATE OR REPLACE FUNCTION landlord.protect_with_parents_exemptions(child regclass)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    command text;
BEGIN
    FOR command IN
        SELECT DISTINCT ON (polname) format('CREATE POLICY %I ON %s FOR %s TO %s USING (true)',
            polname, child, CASE polcmd WHEN '*' THEN 'ALL' ELSE 'SELECT' END, array_to_string(polroles::regrole[], ', '))
        FROM pg_inherits JOIN pg_policy p ON polrelid = inhparent
        WHERE inhrelid = child AND polpermissive AND polcmd IN ('*', 'r') AND 0 <> ALL (polroles)
            AND pg_get_expr(polqual, polrelid) = 'true' AND coalesce(pg_get_expr(polwithcheck, polrelid), 'true') = 'true'
            AND NOT EXISTS (SELECT FROM pg_policy own WHERE (own.polrelid, own.polname) = (child, p.polname))
    LOOP
        EXECUTE command;
    END LOOP;
END
$$;

-- Creates the restrictive policy landlord_tenant and, if asked, the permissive landlord_access.
--
-- PostgreSQL applies two equal conditions once, so the pair costs what one policy does, and either confines the
-- table if the other is dropped. But landlord_access then grants every command to an exempt role. Where an exemption
-- covers only some commands, the two must differ.
CREATE OR REPLACE FUNCTION landlord.protect_with_policies(tenant_table regclass, reads text, writes text, with_access boolean)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    definition CONSTANT text := 'CREATE POLICY %1$s ON %2$s AS %3$s USING (%4$s %6$s) WITH CHECK (%5$s %6$s)';
    are_equal boolean := with_access AND NOT EXISTS (
        SELECT FROM pg_policy
        WHERE polrelid = tenant_table AND polpermissive AND 0 <> ALL (polroles) AND pg_get_expr(polqual, polrelid) = 'true'
            AND (polcmd <> '*' OR pg_get_expr(polwithcheck, polrelid) <> 'true'));
    exempt text := format('OR landlord.is_exempt(%L%s)', tenant_table, CASE WHEN NOT are_equal THEN ', in_part => true' END);
BEGIN
    EXECUTE format(definition, 'landlord_tenant', tenant_table, 'RESTRICTIVE', reads, writes, exempt);
    IF with_access THEN
        EXECUTE format(definition, 'landlord_access', tenant_table, 'PERMISSIVE', reads, writes, CASE WHEN are_equal THEN exempt END);
    END IF;
END
$$;

CREATE OR REPLACE FUNCTION landlord.protect(tenant_table regclass, tenant_column name DEFAULT 'tenant_id')
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tenant text := landlord.protected_value(tenant_table, tenant_column);
    -- The sub-select is evaluated once for a statement, and its result can drive an index scan.
    is_own text := format('%I = (SELECT %s)', tenant_column, tenant);
    past_guard text := current_setting('landlord.past_guard', true);
    policy name;
    others text;
    child regclass;
BEGIN
    PERFORM set_config('landlord.past_guard', 'on', true);
    EXECUTE format('ALTER TABLE ONLY %s ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY', tenant_table);
    -- The table of the tenants themselves goes on making the ids of new ones.
    IF NOT EXISTS (
        SELECT FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = tenant_table AND attname = tenant_column AND (attidentity <> '' OR attgenerated <> ''
            OR pg_get_expr(adbin, adrelid) LIKE '%(%' AND pg_get_expr(adbin, adrelid) !~ 'current_setting|landlord.tenant_id'
                AND EXISTS (SELECT FROM pg_index WHERE indrelid = attrelid AND indisunique AND indnkeyatts = 1 AND indkey[0] = attnum))
    ) THEN
        EXECUTE format('ALTER TABLE ONLY %s ALTER COLUMN %I SET DEFAULT %s', tenant_table, tenant_column, tenant);
    END IF;
    FOR policy IN
        SELECT polname FROM pg_policy WHERE polrelid = tenant_table AND polname IN ('landlord_tenant', 'landlord_access', 'landlord_adopt')
    LOOP
        EXECUTE format('DROP POLICY %I ON %s', policy, tenant_table);
    END LOOP;
    IF NOT FOUND THEN
        PERFORM landlord.protect_with_parents_exemptions(tenant_table);
    END IF;

    -- A restrictive policy grants nothing. But permissive policies add up, so beside the table's own, ours would
    -- show what they hide. An exemption does not count as one of those.
    SELECT string_agg(quote_ident(polname), ', ' ORDER BY polname) INTO others
    FROM pg_policy
    WHERE polrelid = tenant_table AND polpermissive
        AND (0 = ANY (polroles) OR pg_get_expr(polqual, polrelid) IS DISTINCT FROM 'true');
    IF others IS NOT NULL THEN
        RAISE NOTICE '% has policies of its own (%), so landlord_tenant only narrows them', tenant_table, others
            USING HINT = 'If you drop them, protect the table again in the same transaction.';
    END IF;
    PERFORM landlord.protect_with_policies(tenant_table, is_own, is_own, with_access => others IS NULL);
    PERFORM landlord.protect_with_mark(tenant_table, tenant_column, true);

    -- A query that names a partition directly is judged by that partition's policies alone.
    FOR child IN SELECT inhrelid FROM pg_inherits WHERE inhparent = tenant_table ORDER BY 1 LOOP
        IF (SELECT relkind FROM pg_class WHERE oid = child) = 'f' THEN
            RAISE WARNING '% is a foreign table and cannot have row security; grant nothing on it', child;
        ELSE
            PERFORM landlord.protect(child, tenant_column);
        END IF;
    END LOOP;
    PERFORM set_config('landlord.past_guard', coalesce(past_guard, ''), true);
END
$$;
