-- Confines a table, with its partitions and children, to the current tenant. Run by the table's owner.

CREATE OR REPLACE FUNCTION landlord.protect(tenant_table regclass, tenant_column name DEFAULT 'tenant_id')
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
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
$$;
