-- As stamps.sql, for the catalogs that have several rows for each table.
WITH temporary AS (
    SELECT oid FROM pg_namespace WHERE starts_with(nspname, 'pg_temp_')
), temporary_relations AS (
    SELECT oid FROM pg_class WHERE relpersistence = 't'
), sums (catalog, rows, ages) AS (
    SELECT 'attribute', count(*), sum(age(xmin)) FROM pg_attribute
        WHERE attnum > 0 AND attrelid >= 16384 AND attrelid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'class', count(*), sum(age(xmin)) FROM pg_class WHERE oid >= 16384 AND relpersistence <> 't'
    UNION ALL SELECT 'attrdef', count(*), sum(age(xmin)) FROM pg_attrdef WHERE adrelid NOT IN (TABLE temporary_relations)
    UNION ALL SELECT 'constraint', count(*), sum(age(xmin)) FROM pg_constraint
        WHERE oid >= 16384 AND connamespace NOT IN (TABLE temporary)
    UNION ALL SELECT 'type', count(*), sum(age(xmin)) FROM pg_type
        WHERE oid >= 16384 AND typnamespace NOT IN (TABLE temporary)
)
SELECT catalog, rows, coalesce((ages - rows * age('3'::xid)) & 4294967295, 0) FROM sums
