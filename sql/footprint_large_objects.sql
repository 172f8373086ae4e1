-- The columns that name large objects, in all tables that we can read: oid, and its domains and arrays.
WITH RECURSIVE types (oid) AS (
    SELECT 'oid'::regtype::oid
    UNION
    SELECT t.oid FROM pg_type t JOIN types ON types.oid IN (t.typbasetype, t.typelem)
)
SELECT c.oid, format('%s%s', CASE c.relkind WHEN 'r' THEN 'ONLY ' END, c.oid::regclass) AS relation,
       format(CASE t.typcategory WHEN 'A' THEN 'unnest(%I)::oid' ELSE '%I::oid' END, a.attname) AS value,
       row_security_active(c.oid) AS secured
FROM pg_attribute a
JOIN pg_type t ON t.oid = a.atttypid
JOIN pg_class c ON c.oid = a.attrelid
JOIN pg_namespace n ON n.oid = c.relnamespace
WHERE t.oid IN (TABLE types) AND a.attnum > 0 AND NOT a.attisdropped
  AND c.relkind IN ('r', 'p') AND NOT c.relispartition
  AND n.nspname !~ '^pg_' AND n.nspname NOT IN ('information_schema', 'landlord_fence')
  AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
