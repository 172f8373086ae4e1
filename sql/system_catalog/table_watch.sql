-- Writes a query whose result changes when an existing relation or domain does, and which scans no catalog.
--
-- PostgreSQL parses a prepared statement again after any change to a relation whose oid is a constant in it, and
-- 'now' is read at parsing. Nothing is locked. The planner drops the array, so an execution does not pay for it.
SELECT format($$
    SELECT concat_ws(' ', 'now'::timestamptz,
        (SELECT sum(xmin::text::bigint) FROM pg_type WHERE oid = ANY (%2$L)),
        (SELECT sum(xmin::text::bigint) FROM pg_constraint WHERE contypid = ANY (%2$L)))
    WHERE true OR ARRAY[%1$s]::oid[] IS NULL$$,
    (SELECT string_agg(quote_literal(oid), ',') FROM pg_class
        WHERE oid >= 16384 AND relkind NOT IN ('i', 'I', 't') AND relpersistence <> 't'),
    ARRAY(SELECT oid FROM pg_type WHERE oid >= 16384 AND typtype = 'd'))
