-- Each role, with those whose rights it inherits directly and the search_path with which it would log in.
WITH paths AS (
    SELECT setrole, setdatabase, substr(setting, length('search_path=') + 1) AS path
    FROM pg_db_role_setting, unnest(setconfig) AS setting
    WHERE starts_with(setting, 'search_path=')
        AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
)
SELECT r.oid, rolname::text, rolsuper, rolbypassrls, rolcanlogin, rolname = session_user,
    ARRAY(
        -- Before version 16, inheritance belongs to the member and not to the grant.
        SELECT roleid FROM pg_auth_members m
        WHERE member = r.oid AND coalesce((to_jsonb(m) ->> 'inherit_option')::boolean, rolinherit)
        UNION ALL
        SELECT 'pg_database_owner'::regrole::oid FROM pg_database WHERE datname = current_database() AND datdba = r.oid),
    (SELECT path FROM paths WHERE setrole IN (0, r.oid) ORDER BY setrole DESC, setdatabase DESC LIMIT 1),
    ARRAY(SELECT roleid FROM pg_auth_members WHERE member = r.oid)
FROM pg_roles r
