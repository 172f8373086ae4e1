-- What `landlord check` needs beside the schema model, as one JSON document: see src/manage/audit/snapshot.rs.
-- It runs as the server role, with only pg_catalog on the search path, so that names print qualified.

WITH acting AS (
    -- Every role that a tenant's SQL can become with SET ROLE. For a superuser that would be all of them.
    SELECT oid FROM pg_roles
    WHERE rolname = session_user OR pg_has_role(session_user, oid, 'MEMBER') AND NOT current_setting('is_superuser')::boolean
), spaces AS (
    SELECT oid, nspname, nspowner, nspacl FROM pg_namespace
    WHERE nspname !~ '^pg_' AND nspname NOT IN ('information_schema', 'landlord', 'landlord_catalog', 'landlord_fence', 'landlord_guard',
        'landlord_migrations')
), ignored AS (
    SELECT classoid, objoid FROM pg_description WHERE objsubid = 0 AND description ILIKE '%landlord:ignore%'
), relations AS (
    SELECT c.*, nspname FROM pg_class c JOIN spaces s ON s.oid = relnamespace
    WHERE relkind IN ('r', 'p', 'f', 'v', 'm') AND nspname <> ALL ($1)
), functions AS (
    SELECT p.* FROM pg_proc p JOIN spaces s ON s.oid = pronamespace
    WHERE prokind IN ('f', 'p') AND prolang NOT IN (SELECT oid FROM pg_language WHERE lanname IN ('c', 'internal'))
)
SELECT json_build_object(
    'roles', ARRAY(
        SELECT json_build_object(
            'oid', r.oid::int8, 'name', r.oid::regrole::text, 'bare_name', rolname,
            'is_login', rolname = session_user, 'is_acting', r.oid IN (TABLE acting),
            'attributes', array_remove(ARRAY[
                CASE WHEN rolsuper THEN 'SUPERUSER' END,
                CASE WHEN rolbypassrls THEN 'BYPASSRLS' END,
                CASE WHEN rolreplication THEN 'REPLICATION' END,
                -- Before version 16 it can grant itself any role that is no superuser.
                CASE WHEN rolcreaterole AND current_setting('server_version_num')::int < 160000 THEN 'CREATEROLE' END
            ], NULL),
            'granted_through', ARRAY(
                SELECT DISTINCT roleid::regrole::text FROM pg_auth_members
                WHERE pg_get_userbyid(member) = session_user AND pg_has_role(roleid, r.oid, 'MEMBER')
                    AND (roleid = r.oid OR NOT (SELECT rolsuper FROM pg_roles WHERE oid = roleid))))
        FROM pg_roles r
        WHERE r.oid IN (TABLE acting UNION SELECT relowner FROM relations WHERE relkind IN ('v', 'm') UNION SELECT proowner FROM functions WHERE prosecdef)
        ORDER BY rolname),
    'schemas', ARRAY(
        SELECT json_build_object(
            'name', quote_ident(nspname), 'bare_name', nspname,
            'may_use', EXISTS (SELECT FROM acting WHERE has_schema_privilege(oid, s.oid, 'USAGE')),
            'may_create', EXISTS (SELECT FROM acting WHERE has_schema_privilege(oid, s.oid, 'CREATE')),
            'grants', ARRAY(
                SELECT json_build_object('role', coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), 'privilege', privilege_type)
                FROM aclexplode(coalesce(nspacl, acldefault('n', nspowner))) WHERE grantee = 0 OR grantee IN (TABLE acting)))
        FROM spaces s ORDER BY nspname),
    'relations', ARRAY(
        SELECT json_build_object(
            'oid', c.oid::int8, 'name', c.oid::regclass::text, 'kind', relkind, 'owner', relowner::regrole::text,
            'row_security', relrowsecurity, 'forced', relforcerowsecurity,
            'security_invoker', EXISTS (SELECT FROM pg_options_to_table(reloptions)
                WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END),
            'bare_name', relname, 'schema', quote_ident(nspname),
            'is_partitioned', relkind = 'p', 'is_partition', relispartition,
            'in_extension', EXISTS (SELECT FROM pg_depend WHERE classid = classes AND objid = c.oid AND deptype = 'e'),
            'children', ARRAY(SELECT inhrelid::int8 FROM pg_inherits WHERE inhparent = c.oid ORDER BY 1),
            'update_triggers', ARRAY(
                SELECT json_build_object('name', quote_ident(tgname), 'fires_always', tgenabled = 'A') FROM pg_trigger
                WHERE tgrelid = c.oid AND NOT tgisinternal AND tgtype & 16 <> 0 AND tgenabled IN ('O', 'A') ORDER BY tgname),
            'parent', (SELECT min(inhparent)::regclass::text FROM pg_inherits WHERE inhrelid = c.oid),
            'readable', has_schema_privilege(relnamespace, 'USAGE') AND has_any_column_privilege(c.oid, 'SELECT'),
            'reachable', EXISTS (SELECT FROM acting a WHERE has_table_privilege(a.oid, c.oid, 'DELETE')
                OR has_any_column_privilege(a.oid, c.oid, 'SELECT, INSERT, UPDATE')),
            'grants', ARRAY(
                SELECT json_build_object('role', coalesce(nullif(grantee, 0)::regrole::text, 'PUBLIC'), 'privilege', privilege_type)
                FROM aclexplode(relacl) WHERE grantee <> relowner AND (grantee = 0 OR grantee IN (TABLE acting))),
            'columns', ARRAY(
                SELECT json_build_object('name', quote_ident(attname), 'bare_name', attname, 'type', format_type(atttypid, -1),
                    'not_null', attnotnull, 'comment', col_description(attrelid, attnum),
                    'is_generated', attidentity <> '' OR atthasdef AND EXISTS (
                        SELECT FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)
                            AND pg_get_expr(adbin, adrelid) ~ '(nextval|random|uuid|ulid|cuid|nanoid)[a-z0-9_]*[(]'))
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            'reads', ARRAY(
                SELECT DISTINCT refobjid::int8
                FROM pg_rewrite w JOIN pg_depend ON classid = w.tableoid AND objid = w.oid
                WHERE ev_class = c.oid AND refclassid = classes AND refobjid <> c.oid),
            'indexes', ARRAY(
                SELECT json_build_object(
                    'name', indexrelid::regclass::text, 'definition', pg_get_indexdef(indexrelid),
                    'oid', indexrelid::int8, 'bare_name', (SELECT relname FROM pg_class WHERE oid = indexrelid),
                    'unique', indisunique OR indisexclusion, 'whole', indisvalid AND indpred IS NULL, 'valid', indisvalid,
                    'primary', indisprimary, 'exclusion', indisexclusion, 'deferrable', NOT indimmediate, 'replica_identity', indisreplident,
                    'comment', coalesce(obj_description(k.oid, 'pg_constraint'), obj_description(indexrelid, 'pg_class')),
                    'groups_a_view', EXISTS (
                        SELECT FROM pg_depend WHERE (refclassid, refobjid) = (k.tableoid, k.oid) AND classid = 'pg_rewrite'::regclass),
                    'inherited', EXISTS (SELECT FROM pg_inherits WHERE inhrelid = indexrelid),
                    'ignored', (classes, indexrelid) IN (TABLE ignored) OR ((k.tableoid, k.oid) IN (TABLE ignored)) IS TRUE,
                    'columns', ARRAY(SELECT pg_get_indexdef(indexrelid, n, true) FROM generate_series(1, indnkeyatts) n),
                    'constraint', CASE WHEN k.oid IS NOT NULL THEN
                        json_build_object('name', quote_ident(conname), 'definition', pg_get_constraintdef(k.oid)) END)
                FROM pg_index LEFT JOIN pg_constraint k
                    ON conrelid = indrelid AND conindid = indexrelid AND contype IN ('p', 'u', 'x')
                WHERE indrelid = c.oid ORDER BY indexrelid),
            'foreign_keys', ARRAY(
                SELECT json_build_object(
                    'name', quote_ident(conname), 'definition', pg_get_constraintdef(k.oid),
                    'ignored', (k.tableoid, k.oid) IN (TABLE ignored), 'target', confrelid::int8,
                    'oid', k.oid::int8, 'bare_name', conname, 'index', conindid::int8, 'valid', convalidated, 'comment', obj_description(k.oid, 'pg_constraint'),
                    'operators', ARRAY(
                        SELECT CASE oprnamespace WHEN 'pg_catalog'::regnamespace THEN oprname::text
                            ELSE format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) END
                        FROM unnest(conpfeqop) WITH ORDINALITY AS used (oid, n) JOIN pg_operator USING (oid) ORDER BY n),
                    'pairs', ARRAY(
                        SELECT ARRAY[quote_ident(f.attname), quote_ident(t.attname)]
                        FROM unnest(conkey, confkey) WITH ORDINALITY AS pair (here, there, n)
                        JOIN pg_attribute f ON (f.attrelid, f.attnum) = (conrelid, here)
                        JOIN pg_attribute t ON (t.attrelid, t.attnum) = (confrelid, there) ORDER BY n))
                FROM pg_constraint k WHERE conrelid = c.oid AND contype = 'f' AND conparentid = 0 ORDER BY conname))
        FROM relations c, CAST('pg_class'::regclass AS oid) AS classes ORDER BY nspname, relname),
    'functions', ARRAY(
        SELECT json_build_object(
            'oid', p.oid::int8, 'name', p.oid::regprocedure::text, 'owner', proowner::regrole::text,
            'security_definer', prosecdef,
            'callable', prorettype <> ALL ('{trigger,event_trigger}'::regtype[])
                AND EXISTS (SELECT FROM acting a WHERE has_function_privilege(a.oid, p.oid, 'EXECUTE')),
            'in_extension', EXISTS (
                SELECT FROM pg_depend WHERE classid = 'pg_proc'::regclass AND objid = p.oid AND deptype = 'e'))
        FROM functions p ORDER BY proname, p.oid),
    'landlord', (
        SELECT json_build_object('owner', proowner::regrole::text, 'sealed', prosecdef,
            'names_login', (SELECT strpos(pg_get_function_sqlbody(s.oid), quote_literal(session_user)) > 0
                FROM pg_proc s WHERE s.pronamespace = pg_proc.pronamespace AND s.proname = 'server_role' LIMIT 1))
        FROM pg_proc WHERE pronamespace = to_regnamespace('landlord') AND proname = 'tenant_id' AND pronargs = 0),
    'sees_activity', has_function_privilege('pg_stat_get_activity(integer)', 'EXECUTE')
)
