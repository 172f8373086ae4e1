-- Code that a relation runs: the relation, the commands that run it, a function, an expression and a default's column.
-- Commands have the letters of their privileges: a for INSERT, r for SELECT, w for UPDATE, d for DELETE and
-- D for TRUNCATE. An event trigger has no relation.
SELECT tgrelid,
    concat(CASE WHEN tgtype & 4 > 0 THEN 'a' END, CASE WHEN tgtype & 8 > 0 THEN 'd' END,
        CASE WHEN tgtype & 16 > 0 THEN 'w' END, CASE WHEN tgtype & 32 > 0 THEN 'D' END),
    tgfoid, tgqual::text, 0::int2
FROM pg_trigger WHERE NOT tgisinternal AND tgenabled <> 'D'
UNION ALL
SELECT 0, '', evtfoid, NULL, 0::int2 FROM pg_event_trigger WHERE evtenabled <> 'D' AND evtevent <> 'login'
UNION ALL
-- Only a generated column's expression refers to other columns, and only that is computed by every UPDATE.
SELECT adrelid, CASE WHEN strpos(adbin::text, '{VAR ') > 0 THEN 'aw' ELSE 'a' END, 0, adbin::text, adnum
FROM pg_attrdef WHERE NOT starts_with(adbin::text, '{CONST ')
UNION ALL
SELECT conrelid, 'aw', 0, conbin::text, 0::int2 FROM pg_constraint WHERE conrelid >= 16384 AND conbin IS NOT NULL
UNION ALL
SELECT indrelid, 'aw', 0, concat('(', indexprs, ' ', indpred, ')'), 0::int2
FROM pg_index WHERE indexprs IS NOT NULL OR indpred IS NOT NULL
UNION ALL
SELECT partrelid, 'aw', 0, partexprs::text, 0::int2 FROM pg_partitioned_table WHERE partexprs IS NOT NULL
