-- Follows place.sql. Its tables that $3 names, with or without their schema, and their sequences. For a tool's table of
-- versions it writes a query for a checksum of the columns that name a version, as the times of two places differ.
, common AS (
    SELECT c.oid, relname, nspname FROM relations, pg_class c JOIN pg_namespace n ON n.oid = relnamespace
    WHERE c.oid = ANY (oids) AND (relname = ANY ($3::text[]) OR nspname || '.' || relname = ANY ($3))
)
SELECT oid::regclass::text, CASE WHEN relname ~* (TABLE version_tables) THEN format(
    $$SELECT md5(coalesce(string_agg(entry, ',' ORDER BY entry COLLATE "C"), '')) FROM %I.%I AS t, LATERAL (
        SELECT coalesce(string_agg(value, ' ' ORDER BY key COLLATE "C"), '?') FROM jsonb_each_text(to_jsonb(t.*))
        WHERE key ~* '^(app|name|filename|hash|migration(_name|id)?|version(_num|_id)?)$') AS e (entry)$$,
    nspname, relname) END
FROM common
UNION ALL
SELECT c.oid::regclass::text, NULL
FROM common JOIN pg_depend d ON (refclassid, refobjid) = ('pg_class'::regclass, common.oid)
    JOIN pg_class c ON (c.tableoid, c.oid) = (d.classid, d.objid) AND relkind = 'S'
