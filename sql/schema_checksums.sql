-- A checksum of each schema but $1, which changes when this transaction creates, alters or drops something
-- there, or writes to a table there. The row with no name is for settings and default privileges that have no schema.
-- Extensions are left out: a database has each only once, so it is right to put them in a shared schema.
WITH relation_parts (relation, version) AS (
    -- Not xmin, which a foreign key to the table changes too.
    SELECT oid, hashtext((relname, relowner, relacl, relrowsecurity, relforcerowsecurity, reloptions, relfilenode,
                          relreplident, relispartition)::text)
    FROM pg_class
    UNION ALL SELECT attrelid, hashtext(xmin::text) FROM pg_attribute WHERE attnum > 0
    UNION ALL SELECT adrelid, hashtext(xmin::text) FROM pg_attrdef
    UNION ALL SELECT conrelid, hashtext(xmin::text) FROM pg_constraint
    UNION ALL SELECT tgrelid, hashtext(xmin::text) FROM pg_trigger WHERE NOT tgisinternal
    UNION ALL SELECT polrelid, hashtext(xmin::text) FROM pg_policy
    UNION ALL SELECT ev_class, hashtext(xmin::text) FROM pg_rewrite
    UNION ALL SELECT seqrelid, hashtext(xmin::text) FROM pg_sequence
    UNION ALL SELECT inhrelid, hashtext(xmin::text) FROM pg_inherits
    UNION ALL SELECT objoid, hashtext(xmin::text) FROM pg_description WHERE classoid = 'pg_class'::regclass
    UNION ALL SELECT relation, 1 FROM pg_locks JOIN pg_class c ON c.oid = relation
    WHERE pid = pg_backend_pid() AND mode = 'RowExclusiveLock' AND relkind IN ('r', 'p', 'f')
), objects (schema, catalog, object, version) AS (
    -- An index counts as its table, which is what an extension lists.
    SELECT relnamespace, c.tableoid, coalesce(indrelid, c.oid), version
    FROM relation_parts JOIN pg_class c ON c.oid = relation LEFT JOIN pg_index ON indexrelid = c.oid
    UNION ALL SELECT pronamespace, tableoid, oid, hashtext(xmin::text) FROM pg_proc
    UNION ALL SELECT typnamespace, tableoid, oid, hashtext(xmin::text) FROM pg_type
    WHERE typrelid = 0 AND typcategory <> 'A'
    UNION ALL SELECT typnamespace, t.tableoid, t.oid, hashtext(e.xmin::text)
    FROM pg_enum e JOIN pg_type t ON t.oid = enumtypid
    UNION ALL SELECT connamespace, 'pg_type'::regclass, contypid, hashtext(xmin::text) FROM pg_constraint
    WHERE contypid <> 0
    UNION ALL SELECT oid, tableoid, oid, hashtext(xmin::text) FROM pg_namespace
    UNION ALL SELECT defaclnamespace, tableoid, oid, hashtext(xmin::text) FROM pg_default_acl
    UNION ALL SELECT 0, tableoid, setrole, hashtext(xmin::text) FROM pg_db_role_setting
    -- Every other kind of object that lives in a schema.
    UNION ALL SELECT refobjid, classid, objid, hashtext(xmin::text) FROM pg_depend
    WHERE refclassid = 'pg_namespace'::regclass AND classid NOT IN ('pg_extension'::regclass, 'pg_type'::regclass)
)
SELECT nspname::text, count(*) || ' ' || sum(version)
FROM objects LEFT JOIN pg_namespace n ON n.oid = schema
WHERE coalesce(nspname <> $1::text AND nspname !~ '^pg_', true)
    AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (catalog, object, 'e'))
GROUP BY nspname
