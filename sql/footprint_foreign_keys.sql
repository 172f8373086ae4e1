-- The foreign keys from or to the tables in $1. A partition's key counts as its root table's.
SELECT * FROM (
    SELECT k.oid, k.conname::text AS name,
           coalesce(pg_partition_root(k.conrelid)::oid, k.conrelid) AS child,
           coalesce(pg_partition_root(k.confrelid)::oid, k.confrelid) AS parent,
           k.conrelid::regclass::text AS child_name, child.relkind = 'p' AS child_partitioned,
           k.confrelid::regclass::text AS parent_name, parent.relkind = 'p' AS parent_partitioned,
           (SELECT nspname::text FROM pg_namespace WHERE oid = parent.relnamespace) AS parent_schema,
           parent.relname::text AS parent_bare_name,
           k.confdeltype::text AS on_delete,
           row_security_active(k.conrelid) OR row_security_active(k.confrelid) AS secured,
           pairs.*
    FROM pg_constraint k
    JOIN pg_class child ON child.oid = k.conrelid
    JOIN pg_class parent ON parent.oid = k.confrelid, LATERAL (
        SELECT array_agg(c.attname::text ORDER BY place) AS child_columns,
               array_agg(p.attname::text ORDER BY place) AS parent_columns,
               array_agg(format_type(p.atttypid, p.atttypmod) ORDER BY place) AS parent_types,
               -- Equality, except for a PERIOD, which overlaps its parent's.
               array_agg(format('OPERATOR(%s.%s)', o.oprnamespace::regnamespace, o.oprname) ORDER BY place) AS operators,
               bool_and(c.attnotnull) AS required
        FROM unnest(k.conkey, k.confkey, k.conpfeqop) WITH ORDINALITY AS pair (child, parent, operator, place)
        JOIN pg_attribute c ON (c.attrelid, c.attnum) = (k.conrelid, pair.child)
        JOIN pg_attribute p ON (p.attrelid, p.attnum) = (k.confrelid, pair.parent)
        JOIN pg_operator o ON o.oid = pair.operator) AS pairs
    WHERE k.contype = 'f' AND k.conparentid = 0) AS links
WHERE child = ANY ($1) OR parent = ANY ($1)
ORDER BY name, oid
