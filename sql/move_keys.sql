-- What tells the rows of the tables $1 apart: the primary key, or else a unique index on columns that are never null.
-- `identities` are the columns that UPDATE cannot set, and `unique_columns` those on which two rows can conflict.
SELECT t.oid, coalesce(key.columns, '{}') AS columns, coalesce(key.operators, '{}') AS operators,
       ARRAY(SELECT attname::text FROM pg_attribute
             WHERE attrelid = t.oid AND attidentity = 'a' AND NOT attisdropped) AS identities,
       ARRAY(SELECT DISTINCT attname::text FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum > 0
             WHERE indrelid = ANY (t.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(t.oid)))
               AND (indisunique OR indisexclusion)
               AND (attnum = ANY (indkey) OR EXISTS (
                   SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = indexrelid
                                           AND (refobjid, refobjsubid) = (attrelid, attnum)))) AS unique_columns
FROM unnest($1::oid[]) AS t (oid) LEFT JOIN LATERAL (
    SELECT array_agg(attname::text ORDER BY place) AS columns, array_agg(coalesce(equals, '=') ORDER BY place) AS operators
    FROM pg_index
    CROSS JOIN unnest(indkey::int2[], indclass::oid[]) WITH ORDINALITY AS part (number, class, place)
    LEFT JOIN pg_attribute ON (attrelid, attnum) = (indrelid, number)
    LEFT JOIN LATERAL (
        SELECT format('OPERATOR(%s.%s)', oprnamespace::regnamespace, oprname) AS equals
        FROM pg_opclass c
        JOIN pg_am m ON m.oid = opcmethod AND amname = 'btree'
        JOIN pg_amop ON (amopfamily, amoplefttype, amoprighttype, amopstrategy) = (opcfamily, opcintype, opcintype, 3)
        JOIN pg_operator o ON o.oid = amopopr
        WHERE c.oid = class) AS operator ON true
    WHERE indrelid = t.oid AND indisunique AND indisvalid AND indpred IS NULL AND place <= indnkeyatts
    GROUP BY indexrelid, indisprimary
    HAVING bool_and(coalesce(attnotnull AND attgenerated = '', false) AND NOT EXISTS (
        SELECT FROM pg_constraint WHERE conrelid = t.oid AND contype = 'n' AND NOT convalidated AND number = ANY (conkey)))
    ORDER BY indisprimary DESC, indexrelid LIMIT 1) AS key ON true
