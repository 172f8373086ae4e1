-- Types that users made, with the types of their parts and a domain's default and constraints.
SELECT t.oid, typarray, typnamespace, typname::text,
    ARRAY(SELECT typbasetype WHERE typbasetype <> 0
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)),
    CASE WHEN typtype = 'd' THEN concat('(', typdefaultbin, ' ',
        (SELECT string_agg(conbin::text, ' ') FROM pg_constraint WHERE contypid = t.oid), ')') END
FROM pg_type t
WHERE t.oid >= 16384 AND typarray <> 0 AND (typrelid = 0 OR typrelid IN (SELECT oid FROM pg_class WHERE relkind = 'c')
    -- Making a row of a table's type runs the constraints of its columns' domains.
    OR typrelid IN (SELECT attrelid FROM pg_attribute WHERE atttypid IN (
        SELECT unnest(ARRAY[oid, typarray]) FROM pg_type WHERE oid >= 16384 AND typtype = 'd')
        AND attrelid NOT IN (SELECT oid FROM pg_class WHERE relpersistence = 't')))
