-- A view or function that a tenant in the schema $2, or else in public, can use, and that reads the namesakes of its
-- tables $3 in the schema $4. $5 is the server role. The caller puts `WITH RECURSIVE schemas AS (footprint_schemas.sql),`
-- ahead of this.
own AS (
    SELECT oid FROM pg_namespace WHERE nspname = coalesce($2::text, 'public')
), namesakes AS MATERIALIZED (
    SELECT c.oid, lower(c.relname) AS name, c.relnamespace FROM pg_class c
    JOIN pg_namespace n ON n.oid = c.relnamespace AND nspname = $4::text
    JOIN pg_class twin ON twin.relname = c.relname AND twin.oid = ANY ($3::oid[]) AND twin.relnamespace IN (TABLE own)
), readers (class, object) AS (
    SELECT 'pg_class'::regclass::oid, oid FROM namesakes
    UNION
    -- A body that is kept as text leaves no dependency. It is bound by the schema's name, or by a search_path of its own.
    SELECT 'pg_proc'::regclass::oid, f.oid FROM pg_proc f,
    LATERAL (SELECT regexp_split_to_array(lower(replace(prosrc, '"', '')), '[^[:alnum:]_.]+') AS words,
                    (SELECT regexp_split_to_array(replace(substr(setting, 13), '"', ''), ', *')
                     FROM unnest(proconfig) setting WHERE starts_with(setting, 'search_path=')) AS path
             OFFSET 0) body
    WHERE pronamespace IN (SELECT oid FROM schemas) AND prorettype <> 'trigger'::regtype
      AND (words && ARRAY(SELECT lower($4::text) || '.' || name FROM namesakes)
           OR words && ARRAY(SELECT name FROM namesakes)
              AND array_position(path, $4::text) < coalesce(array_position(path, coalesce($2::text, 'public')), 1000))
    UNION
    SELECT CASE WHEN r.oid IS NULL THEN d.classid ELSE 'pg_class'::regclass::oid END, coalesce(r.ev_class, d.objid)
    FROM readers
    JOIN pg_depend d ON (d.refclassid, d.refobjid) = (class, object)
    LEFT JOIN pg_rewrite r ON d.classid = 'pg_rewrite'::regclass AND r.oid = d.objid AND r.ev_type = '1'
    WHERE r.oid IS NOT NULL OR d.classid = 'pg_proc'::regclass
), usable AS (
    SELECT class, object, 'view' AS kind, relnamespace AS schema, quote_ident(relname) AS name,
           EXISTS (SELECT FROM pg_class twin WHERE twin.relname = c.relname AND twin.relnamespace IN (TABLE own)) AS has_twin
    FROM readers JOIN pg_class c ON class = 'pg_class'::regclass AND c.oid = object
    WHERE relkind = 'v' AND has_any_column_privilege($5::text::name, c.oid, 'SELECT')
    UNION ALL
    SELECT class, object, 'routine', pronamespace, format('%I(%s)', proname, oidvectortypes(proargtypes)),
           EXISTS (SELECT FROM pg_proc twin WHERE twin.proname = f.proname AND twin.pronamespace IN (TABLE own))
    FROM readers JOIN pg_proc f ON class = 'pg_proc'::regclass AND f.oid = object
    WHERE has_function_privilege($5::text::name, f.oid, 'EXECUTE')
)
SELECT kind, format('%I.%s', nspname, name) AS name
FROM usable JOIN schemas ON schemas.oid = schema
WHERE has_schema_privilege($5::text::name, schema, 'USAGE')
  -- The tenant finds a twin ahead of one in public, and no longer looks in a schema that it has left.
  AND CASE WHEN schema IN (TABLE own) THEN true WHEN nspname = 'public' THEN NOT has_twin ELSE nspname <> $4::text END
  AND NOT EXISTS (
      SELECT FROM pg_description
      WHERE (classoid, objoid) IN ((class, object), ('pg_namespace'::regclass::oid, schema)) AND objsubid = 0
        AND description ILIKE ANY ('{%landlord:common%,%landlord:ignore%}'))
ORDER BY 2 LIMIT 1
