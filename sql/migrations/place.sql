-- The start of a query on one place. $1 is its schema, or empty for all but the tenants' schemas in $2.
-- Objects are found through pg_depend, by index, so that the cost does not grow with the number of other places.
WITH schemas (oid) AS (
    SELECT oid FROM pg_namespace WHERE nspname = $1::text::name
    UNION ALL
    SELECT oid FROM pg_namespace
    WHERE $1 = '' AND nspname !~ '^(pg_|information_schema$|landlord(_(catalog|fence|guard|migrations))?$)'
        AND nspname <> ALL ($2::text[])
        AND coalesce(obj_description(oid, 'pg_namespace'), '') NOT LIKE 'landlord tenant %'
), objects (catalog, oid) AS (
    SELECT classid, objid FROM pg_depend d
    WHERE refclassid = 'pg_namespace'::regclass AND refobjid = ANY (ARRAY(TABLE schemas))
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (d.classid, d.objid, 'e') OFFSET 0)
), relations (oids) AS (
    SELECT ARRAY(SELECT oid FROM objects WHERE catalog = 'pg_class'::regclass)
), version_tables (pattern) AS ( -- The names of the tables in which tools list what they have applied.
    SELECT '(migrations|_db_version|alembic_version|schema_history|databasechangelog|sequelizemeta|migrationshistory)$'
)
