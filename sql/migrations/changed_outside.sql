-- A relation outside the schema $1 that this transaction has changed, as its locks tell. $2 are the tables that the
-- schema's foreign keys lead to, which adding or dropping such a key locks. $3 are the relations that public had.
SELECT coalesce(c.oid::regclass::text, 'a relation of schema public')
FROM pg_locks l LEFT JOIN LATERAL (SELECT oid, relkind, relnamespace FROM pg_class WHERE oid = relation OFFSET 0) c ON true
WHERE pid = pg_backend_pid() AND locktype = 'relation' AND mode NOT IN ('AccessShareLock', 'RowShareLock')
    AND CASE WHEN c.oid IS NULL THEN relation = ANY ($3::oid[])
        WHEN relkind IN ('i', 'I') OR relkind = 'S' AND mode = 'RowExclusiveLock' THEN false
        WHEN (SELECT nspname = $1::text::name OR nspname ~ '^(pg_|landlord_migrations$)'
              FROM pg_namespace WHERE oid = relnamespace) THEN false
        WHEN EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = ('pg_class'::regclass, relation, 'e') OFFSET 0)
            THEN false
        WHEN mode IN ('ShareRowExclusiveLock', 'AccessExclusiveLock')
            AND (relation = ANY ($2::oid[]) OR pg_partition_root(relation) = ANY ($2))
            THEN EXISTS (SELECT FROM pg_attribute WHERE attrelid = relation AND age(xmin) <= 0 OFFSET 0)
        ELSE true END
LIMIT 1
