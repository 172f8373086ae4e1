-- Follows place.sql. Its tables that bind their owner by row security, among those that the error message $3 may mean.
-- That names one table, without its schema, and in quotes that depend on the server's language.
SELECT c.oid FROM relations, pg_class c
WHERE c.oid = ANY (oids) AND relforcerowsecurity AND pg_has_role(relowner, 'USAGE')
    AND strpos($3::text, CASE WHEN strpos($3, '"') > 0 THEN format('"%s"', relname) ELSE relname::text END) > 0
