-- Whether the current role has an exemption on a table: a permissive policy USING (true) for named roles.
-- One that covers only some commands counts if `in_part`. The installer defines server_role().

-- A role that the server role can become is never exempt, or one such policy would open the table to tenants.
CREATE OR REPLACE FUNCTION landlord.has_exemption(tenant_table regclass, in_part boolean) RETURNS boolean
    LANGUAGE plpgsql STABLE PARALLEL SAFE SET search_path = pg_catalog, pg_temp
AS $$
BEGIN
    -- The script of `landlord adopt` must see every row. A login that is the owner could turn row security off anyway.
    IF current_setting('landlord.adopting', true) = 'on' THEN
        IF EXISTS (SELECT FROM pg_class WHERE oid = tenant_table AND pg_has_role(session_user, relowner, 'MEMBER')) THEN
            RETURN true;
        END IF;
    END IF;
    RETURN EXISTS (
        SELECT FROM pg_policy, unnest(polroles) AS exempt
        WHERE polrelid = tenant_table AND CASE WHEN polpermissive AND exempt <> 0 THEN
            pg_has_role(exempt, 'USAGE') AND pg_get_expr(polqual, polrelid) = 'true'
            AND (in_part OR polcmd = '*' AND coalesce(pg_get_expr(polwithcheck, polrelid), 'true') = 'true')
            -- This query's snapshot may still show a dropped policy. The function reads the present catalog.
            AND pg_describe_object('pg_policy'::regclass, pg_policy.oid, 0) IS NOT NULL
            AND NOT EXISTS (
                SELECT FROM pg_roles server
                WHERE rolname = landlord.server_role() AND NOT rolsuper AND pg_has_role(server.oid, exempt, 'MEMBER'))
        END);
END
$$;

-- IMMUTABLE on purpose. The planner folds "tenant_id = ... OR false" to the comparison, which costs nothing more
-- for a row and can drive an index scan. PostgreSQL plans a query under row security anew when the role or the
-- table's policies change, as it must to choose the policies themselves.
--
-- This runs for every plan, hence the short cut for tenants and no SET clause.
CREATE OR REPLACE FUNCTION landlord.is_exempt(tenant_table regclass, in_part boolean DEFAULT false) RETURNS boolean
    LANGUAGE plpgsql IMMUTABLE PARALLEL SAFE
AS $$
BEGIN
    RETURN current_user OPERATOR(pg_catalog.<>) landlord.server_role() AND landlord.has_exemption(tenant_table, in_part);
END
$$;
