-- The foreign keys from or to the tables in $1. A partition's key counts as its root table's.
SELECT * FROM (
    SELECT k.conname::text AS name,
           coalesce(pg_partition_root(k.conrelid)::oid, k.conrelid) AS child,
           coalesce(pg_partition_root(k.confrelid)::oid, k.confrelid) AS parent,
           k.conrelid::regclass::text AS child_name, k.confrelid::regclass::text AS parent_name,
           pairs.*
    FROM pg_constraint k, LATERAL (
        SELECT array_agg(c.attname::text ORDER BY place) AS child_columns,
               array_agg(p.attname::text ORDER BY place) AS parent_columns,
               bool_and(c.attnotnull) AS required
        FROM unnest(k.conkey, k.confkey) WITH ORDINALITY AS pair (child, parent, place)
        JOIN pg_attribute c ON (c.attrelid, c.attnum) = (k.conrelid, pair.child)
        JOIN pg_attribute p ON (p.attrelid, p.attnum) = (k.confrelid, pair.parent)) AS pairs
    WHERE k.contype = 'f' AND k.conparentid = 0) AS links
WHERE child = ANY ($1) OR parent = ANY ($1)
ORDER BY name
