-- Brings one table of outdated_tables.sql up to date. Run by the table's owner.
--
-- Version 1 gave a table the one policy landlord_tenant: permissive, or restrictive beside policies of the table's
-- own. Calling protect again would lose any edit to it, and take its grant from a table that has since gained a policy.

CREATE OR REPLACE FUNCTION landlord.upgrade_table(tenant_table regclass)
    RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
AS $$
DECLARE
    past_guard text := current_setting('landlord.past_guard', true);
    tenant_column name;
    old record;
BEGIN
    EXECUTE format('LOCK TABLE ONLY %s', tenant_table);
    PERFORM set_config('landlord.past_guard', 'on', true);
    SELECT polpermissive, polroles, pg_get_expr(polqual, polrelid) AS reads,
        pg_get_expr(coalesce(polwithcheck, polqual), polrelid) AS writes
    INTO old FROM pg_policy WHERE polrelid = tenant_table AND polname = 'landlord_tenant';

    IF NOT FOUND THEN -- A partition that was added after its parent was protected.
        SELECT min(landlord.protected_column(inhparent)) INTO tenant_column FROM pg_inherits WHERE inhrelid = tenant_table;
        PERFORM landlord.protect(tenant_table, tenant_column);
    ELSIF strpos(old.reads, 'landlord.is_exempt(') = 0 THEN
        PERFORM landlord.protect_with_mark(tenant_table, landlord.protected_column(tenant_table), true);
        EXECUTE format('DROP POLICY landlord_tenant ON %s', tenant_table);
        PERFORM landlord.protect_with_policies(tenant_table, old.reads, old.writes, with_access => old.polpermissive);
        IF old.polpermissive AND 0 <> ALL (old.polroles) THEN
            EXECUTE format('ALTER POLICY landlord_access ON %s TO %s', tenant_table, array_to_string(old.polroles::regrole[], ', '));
        END IF;
    END IF;
    PERFORM set_config('landlord.past_guard', coalesce(past_guard, ''), true);
END
$$;
