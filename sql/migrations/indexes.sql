-- Follows place.sql. Its valid indexes, and the others. That of a partitioned table is not valid until it has all its parts.
SELECT coalesce(array_agg(indexrelid ORDER BY indexrelid) FILTER (WHERE indisvalid OR relkind = 'I'), '{}'),
    coalesce(array_agg(indexrelid ORDER BY indexrelid) FILTER (WHERE NOT indisvalid AND relkind <> 'I'), '{}')
FROM relations, pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = ANY (oids)
