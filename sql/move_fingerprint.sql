-- A number that changes with DDL in `schemas`, and with a TRUNCATE of one of the tables $3. The caller puts
-- `WITH schemas AS (footprint_schemas.sql),` ahead of this.
-- VACUUM, ANALYZE, GRANT and the triggers of moves leave it alone. The second value changes with what the move
-- itself changes: the triggers whose names begin with $4, and which materialized views are populated.
relations AS MATERIALIZED (
    SELECT oid, relname, relnamespace, relkind, relispopulated, relrowsecurity, relforcerowsecurity
    FROM pg_class WHERE relnamespace = ANY (ARRAY(SELECT oid FROM schemas))
), parts AS MATERIALIZED (
    SELECT unnest($3::oid[]) AS oid UNION SELECT relid FROM unnest($3::oid[]) root, pg_partition_tree(root)
), facts (fact) AS (
    SELECT (oid, relname, relnamespace, relrowsecurity, relforcerowsecurity)::text FROM relations
    UNION ALL SELECT (oid, pg_relation_filenode(oid))::text FROM parts
    UNION ALL SELECT (attrelid, attnum, xmin)::text FROM pg_attribute
        WHERE attrelid = ANY (ARRAY(SELECT oid FROM relations WHERE relkind IN ('r', 'p') UNION TABLE parts)) AND attnum > 0
    UNION ALL SELECT (oid, xmin)::text FROM pg_constraint WHERE conrelid = ANY (ARRAY(TABLE parts))
    UNION ALL SELECT (oid, xmin)::text FROM pg_attrdef WHERE adrelid = ANY (ARRAY(TABLE parts))
    UNION ALL SELECT (oid, xmin)::text FROM pg_policy WHERE polrelid = ANY (ARRAY(TABLE parts))
    UNION ALL SELECT (inhrelid, inhparent)::text FROM pg_inherits WHERE inhrelid = ANY (ARRAY(TABLE parts))
    -- A move disables the application's triggers and rules for a moment, which changes their xmin.
    UNION ALL SELECT oid::text FROM pg_trigger
        WHERE tgrelid = ANY (ARRAY(TABLE parts)) AND NOT starts_with(tgname, 'landlord_')
    UNION ALL SELECT (oid, CASE ev_type WHEN '1' THEN xmin END)::text FROM pg_rewrite
        WHERE ev_class = ANY (ARRAY(SELECT oid FROM relations))
    UNION ALL SELECT (oid, xmin)::text FROM pg_proc WHERE oid >= 16384 AND pronamespace = ANY (ARRAY(SELECT oid FROM schemas))
    UNION ALL SELECT (e.oid, e.xmin)::text FROM pg_enum e JOIN pg_type t ON t.oid = enumtypid
        WHERE typnamespace = ANY (ARRAY(SELECT oid FROM schemas))
)
SELECT (SELECT coalesce(sum(hashtextextended(fact, 0)), 0) FROM facts)::text,
       (SELECT coalesce(sum(hashtextextended((oid, xmin)::text, 0)), 0) FROM pg_trigger
        WHERE tgrelid = ANY (ARRAY(TABLE parts)) AND starts_with(tgname, $4))::text
       || ARRAY(SELECT oid FROM relations WHERE NOT relispopulated ORDER BY oid)::text
