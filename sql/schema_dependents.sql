-- What DROP SCHEMA $1 CASCADE would drop or change outside that schema.
WITH RECURSIVE inside (class, object) AS (
    SELECT classid, objid FROM pg_depend
    WHERE refclassid = 'pg_namespace'::regclass AND refobjid = (SELECT oid FROM pg_namespace WHERE nspname = $1::text)
    UNION
    -- The parts of those objects: indexes, defaults, triggers, policies and so on.
    SELECT d.classid, d.objid
    FROM inside JOIN pg_depend d ON (d.refclassid, d.refobjid) = (class, object)
    WHERE (d.deptype <> 'n' OR d.classid = 'pg_cast'::regclass)
      AND coalesce((pg_identify_object(d.classid, d.objid, 0)).schema IN (quote_ident($1::text), 'pg_toast'), true)
)
SELECT format('%s %s', found.type, found.identity)
FROM inside JOIN pg_depend d ON (d.refclassid, d.refobjid) = (class, object),
     pg_identify_object(d.classid, d.objid, d.objsubid) AS found
WHERE NOT EXISTS (SELECT FROM inside part WHERE (part.class, part.object) = (d.classid, d.objid))
UNION
-- A partition may hold rows of anyone who uses its table.
SELECT format('partitioned table %s', inhparent::regclass)
FROM inside JOIN pg_inherits ON class = 'pg_class'::regclass AND inhrelid = object
JOIN pg_class parent ON parent.oid = inhparent AND parent.relkind = 'p'
WHERE NOT EXISTS (SELECT FROM inside part WHERE (part.class, part.object) = ('pg_class'::regclass::oid, inhparent))
ORDER BY 1
