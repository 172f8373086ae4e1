
-- The routines that keep a new column from breaking the application's functions.

-- The application's functions that may use a table, each with its body in lower case and without comments.
CREATE OR REPLACE FUNCTION pg_temp.functions_on(tbl regclass) RETURNS TABLE (fn regprocedure, lang name, body text)
    LANGUAGE sql STABLE AS $$
    SELECT p.oid, lanname, regexp_replace(lower(source), '"|--[^\n]*|/\*([^*]|\*+[^*/])*\*+/', '', 'g')
    FROM pg_class c, pg_proc p JOIN pg_language l ON l.oid = prolang, coalesce(pg_get_function_sqlbody(p.oid), prosrc) AS source
    WHERE c.oid = tbl AND p.oid >= 16384 AND pronamespace <> pg_my_temp_schema() AND lanname IN ('sql', 'plpgsql')
        AND (strpos(lower(source), lower(relname)) > 0 OR prorettype = reltype
            OR p.oid IN (SELECT tgfoid FROM pg_trigger JOIN pg_temp.tree(tbl) t ON t.oid = tgrelid))
        AND strpos(coalesce(obj_description(p.oid, 'pg_proc'), ''), 'landlord:ignore') = 0
$$;

-- Those of them in SQL that PostgreSQL would accept as the tables are now.
CREATE OR REPLACE FUNCTION pg_temp.valid_functions(tbl regclass) RETURNS SETOF regprocedure LANGUAGE plpgsql
    SET search_path = pg_catalog, pg_temp SET check_function_bodies = on AS $$
DECLARE
    candidate oid;
BEGIN
    FOREACH candidate IN ARRAY ARRAY(SELECT fn FROM pg_temp.functions_on(tbl) WHERE lang = 'sql') LOOP
        BEGIN
            PERFORM set_config('search_path', (SELECT substr(setting, 13) FROM pg_proc, unnest(proconfig) AS setting
                WHERE oid = candidate AND starts_with(setting, 'search_path=')), true);
            PERFORM pg_catalog.fmgr_sql_validator(candidate);
            RETURN NEXT candidate;
        EXCEPTION WHEN syntax_error_or_access_rule_violation OR invalid_schema_name OR feature_not_supported OR data_exception THEN
        END;
    END LOOP;
END $$;

-- Those in PL/pgSQL that rely on the number of its columns: they return its rows as a list of columns, or copy whole
-- rows, as an audit trigger does, to a table that does not end in `col`.
CREATE OR REPLACE FUNCTION pg_temp.positional_functions(tbl regclass, col name) RETURNS SETOF regprocedure
    LANGUAGE sql STABLE AS $$
    SELECT fn FROM pg_temp.functions_on(tbl) JOIN pg_proc p ON p.oid = fn, pg_class c
    WHERE c.oid = tbl AND lang = 'plpgsql' AND (
        prorettype = reltype AND body ~ 'return\s+query\s+select\s[^;*]*,[^;*]*\sfrom\s'
        OR EXISTS (
            SELECT FROM regexp_matches(body, 'insert\s+into\s+(?:\w+\.)?(\w+)\M\s*(\([^)]*\))?(?:[^;]*(?:select\s|,|values\s*\())'
                '\s*(?:(new|old)\.\*\s*(,)?|(?:\w+\.)?\*\s+from\s+(?:\w+\.)?(\w+))', 'g') AS copy
            WHERE (copy[5] = lower(c.relname) OR EXISTS (
                    SELECT FROM pg_trigger JOIN pg_temp.tree(tbl) t ON t.oid = tgrelid
                    WHERE tgfoid = fn AND (copy[3] IS NOT NULL OR copy[5] IN (lower(tgnewtable), lower(tgoldtable)))))
                AND (copy[2] IS NOT NULL OR copy[4] IS NOT NULL OR NOT EXISTS (
                    SELECT FROM pg_class target WHERE lower(target.relname) = copy[1] AND (
                        target.oid IN (SELECT oid FROM pg_temp.tree(tbl))
                        OR col = (SELECT attname FROM pg_attribute WHERE attrelid = target.oid AND NOT attisdropped
                                  ORDER BY attnum DESC LIMIT 1))))))
$$;

-- Runs `commands`, which add the column, and fails if one of the application's functions then would.
CREATE OR REPLACE FUNCTION pg_temp.add_harmlessly(tbl regclass, col name, commands text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    broken regprocedure[] := ARRAY(SELECT pg_temp.positional_functions(tbl, col));
    valid regprocedure[] := ARRAY(SELECT pg_temp.valid_functions(tbl));
BEGIN
    EXECUTE commands;
    IF valid <> '{}' THEN
        broken := broken || ARRAY(SELECT unnest(valid) EXCEPT SELECT pg_temp.valid_functions(tbl));
    END IF;
    IF broken <> '{}' THEN
        RAISE dependent_objects_still_exist
            USING MESSAGE = format('with the column %I in %s, these would fail: %s', col, tbl, array_to_string(broken, ', ')),
            HINT = 'Have them list the columns that they copy, return rows with *, and name each column with its table. '
                'If one is not affected, put landlord:ignore in its comment. Then run this script again.';
    END IF;
END $$;
