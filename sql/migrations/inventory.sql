-- Follows place.sql. Its relations; the tables that its foreign keys lead to; the relations of public;
-- whether it exists; and the extensions in its schema.
SELECT oids, ARRAY(SELECT confrelid FROM pg_constraint WHERE conrelid = ANY (oids) AND contype = 'f'),
    ARRAY(SELECT objid FROM pg_depend
          WHERE $1 <> '' AND (refclassid, refobjid, classid) =
              ('pg_namespace'::regclass, to_regnamespace('public'), 'pg_class'::regclass)),
    $1 = '' OR EXISTS (TABLE schemas),
    ARRAY(SELECT extname::text FROM pg_extension WHERE $1 <> '' AND extnamespace IN (TABLE schemas))
FROM relations
