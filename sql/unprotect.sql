-- Undoes landlord.protect on a table, with its partitions and children. Run by the table's owner.

CREATE OR REPLACE FUNCTION landlord.unprotect(tenant_table regclass)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    tenant_column name := landlord.protected_column(tenant_table);
    past_guard text := current_setting('landlord.past_guard', true);
    policy name;
BEGIN
    PERFORM set_config('landlord.past_guard', 'on', true);
    FOR policy IN
        SELECT polname FROM pg_policy WHERE polrelid = tenant_table AND polname IN ('landlord_tenant', 'landlord_access', 'landlord_adopt')
    LOOP
        EXECUTE format('DROP POLICY %I ON %s', policy, tenant_table);
    END LOOP;

    -- Policies of the table's own stay in force. Exemptions alone would only shut everyone else out.
    IF FOUND AND NOT EXISTS (
        SELECT FROM pg_policy
        WHERE polrelid = tenant_table
            AND (NOT polpermissive OR 0 = ANY (polroles) OR pg_get_expr(polqual, polrelid) IS DISTINCT FROM 'true')
    ) THEN
        EXECUTE format('ALTER TABLE ONLY %s DISABLE ROW LEVEL SECURITY, NO FORCE ROW LEVEL SECURITY', tenant_table);
    END IF;
    IF EXISTS (
        SELECT FROM pg_attribute JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = tenant_table AND attname = tenant_column
            AND pg_get_expr(adbin, adrelid) LIKE '%landlord.tenant_id()%'
    ) THEN
        EXECUTE format('ALTER TABLE ONLY %s ALTER COLUMN %I DROP DEFAULT', tenant_table, tenant_column);
    END IF;

    PERFORM landlord.protect_with_mark(tenant_table, tenant_column, false);
    PERFORM landlord.unprotect(inhrelid) FROM pg_inherits WHERE inhparent = tenant_table;
    PERFORM set_config('landlord.past_guard', coalesce(past_guard, ''), true);
END
$$;
