-- Settings, and the routines that the steps call. The routines are temporary, and end with this session.

\set ON_ERROR_STOP on
\set AUTOCOMMIT on
\set QUIET on
\set SHOW_CONTEXT never
\encoding UTF8
\if :{?lock_timeout} \else \set lock_timeout 250ms \endif
\if :{?retry_for} \else \set retry_for 10min \endif
\if :{?keep_old_keys} \else \set keep_old_keys off \endif
\if :{?long_locks} \else \set long_locks off \endif

SET search_path = pg_catalog, pg_temp;
SET standard_conforming_strings = on;
SET default_transaction_isolation = 'read committed';
SET row_security = on;
SET statement_timeout = 0;
SET jit = off;
SET client_min_messages = warning;
-- This is for the waits that hold up no read or write, as of a concurrent index build.
SET lock_timeout = :'retry_for';
SET landlord.brief_lock_timeout = :'lock_timeout';
SET landlord.retry_for = :'retry_for';
SET landlord.keep_old_keys = :'keep_old_keys';
SET landlord.long_locks = :'long_locks';
SET landlord.adopting = on;

DO $$
DECLARE
    deadline timestamptz := clock_timestamp() + current_setting('landlord.retry_for')::interval;
BEGIN
    IF to_regprocedure('landlord.is_exempt(regclass, boolean)') IS NULL THEN
        RAISE 'the landlord schema is missing or out of date: run "landlord install" first';
    END IF;
    -- An interrupted run's last statement may still be at work. Waiting in a transaction would block its index build.
    WHILE NOT pg_try_advisory_lock(hashtext('landlord adopt')) LOOP
        IF clock_timestamp() > deadline THEN
            RAISE 'another run of this script is still at work';
        END IF;
        PERFORM pg_sleep(0.1);
        COMMIT;
    END LOOP;
END $$;

-- A table with its partitions and children, at every level.
CREATE OR REPLACE FUNCTION pg_temp.tree(root regclass) RETURNS SETOF pg_class LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (oid) AS (SELECT root::oid UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = tree.oid)
    SELECT c.* FROM tree JOIN pg_class c USING (oid) ORDER BY c.oid
$$;

-- The table itself or, if it is partitioned, the partitions that hold its rows.
CREATE OR REPLACE FUNCTION pg_temp.leaves(root regclass) RETURNS regclass[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT oid::regclass FROM pg_temp.tree(root) WHERE relkind = 'r' AND (oid = root OR relispartition))
$$;

CREATE OR REPLACE FUNCTION pg_temp.is_not_null(tbl regclass, col name) RETURNS boolean LANGUAGE sql STABLE
    RETURN (SELECT attnotnull FROM pg_attribute WHERE attrelid = tbl AND attname = col);

CREATE OR REPLACE FUNCTION pg_temp.has_constraint(tbl regclass, key name) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (SELECT FROM pg_constraint WHERE conrelid = tbl AND conname = key);

-- Whether a foreign key still lacks the tenant column, and has no validated key beside it that stands in.
CREATE OR REPLACE FUNCTION pg_temp.is_unscoped_key(tbl regclass, col name, key name, beside name) RETURNS boolean
    LANGUAGE sql STABLE
    RETURN EXISTS (
            SELECT FROM pg_constraint JOIN pg_attribute ON attrelid = conrelid AND attname = col
            WHERE conrelid = tbl AND conname = key AND attnum <> ALL (conkey))
        AND NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = tbl AND conname = beside AND convalidated);

CREATE OR REPLACE FUNCTION pg_temp.is_unscoped_index(old_index text, col name) RETURNS boolean LANGUAGE sql STABLE
    RETURN EXISTS (
        SELECT FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attname = col
        WHERE indexrelid = to_regclass(old_index) AND indkey[0] <> attnum);

-- Runs commands that block reads or writes, in a transaction of their own. It gives way if a lock does not come
-- within lock_timeout, so that the application neither queues for long nor loses a deadlock, and tries again.
CREATE OR REPLACE PROCEDURE pg_temp.briefly(tables regclass[], commands text, lock_mode text DEFAULT NULL)
    LANGUAGE plpgsql AS $$
DECLARE
    deadline timestamptz := clock_timestamp() + current_setting('landlord.retry_for')::interval;
BEGIN
    LOOP
        BEGIN
            -- Waiting for this lock holds up no read or write, and makes autovacuum give way.
            IF tables <> '{}' THEN
                EXECUTE format('LOCK %s IN SHARE UPDATE EXCLUSIVE MODE', array_to_string(tables, ', '));
            END IF;
            PERFORM set_config('lock_timeout', current_setting('landlord.brief_lock_timeout'), true);
            IF lock_mode IS NOT NULL THEN
                EXECUTE format('LOCK %s IN %s MODE', array_to_string(tables, ', '), lock_mode);
            END IF;
            EXECUTE commands;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > deadline THEN
                RAISE lock_not_available USING MESSAGE = 'other transactions kept their locks for too long', DETAIL = commands,
                    HINT = 'End the long ones, which pg_stat_activity shows, and run this script again.';
            END IF;
        END;
        COMMIT;
        PERFORM pg_sleep(0.1 + random() / 2);
        tables := tables[2:] || tables[:1]; -- The application may take them in the other order.
    END LOOP;
    COMMIT;
END $$;

-- This scans the table, and blocks no read or write.
CREATE OR REPLACE PROCEDURE pg_temp.validate(tbl regclass, key name) LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_constraint WHERE conrelid = tbl AND conname = key AND NOT convalidated) THEN
        EXECUTE format('ALTER TABLE %s VALIDATE CONSTRAINT %I', tbl, key);
        COMMIT;
    END IF;
END $$;

-- Forced row security hides rows from the owner, and from the validation of a foreign key too. This policy shows them
-- to an owner's login that has set landlord.adopting, and changes nothing for anyone else.
CREATE OR REPLACE PROCEDURE pg_temp.see_all_rows(tables regclass[]) LANGUAGE plpgsql AS $$
DECLARE
    tbl regclass;
    owner regrole;
BEGIN
    FOR tbl, owner IN SELECT DISTINCT t.oid, relowner FROM unnest(tables) root, pg_temp.tree(root) t WHERE row_security_active(t.oid) LOOP
        IF NOT landlord.is_exempt(tbl) OR EXISTS (
            SELECT FROM pg_policy, unnest(polroles) AS bound
            WHERE polrelid = tbl AND NOT polpermissive AND (bound = 0 OR pg_has_role(bound, 'USAGE'))
                AND (polname <> 'landlord_tenant' OR strpos(pg_get_expr(polqual, polrelid), 'landlord.is_exempt(') = 0)
        ) THEN
            RAISE insufficient_privilege USING MESSAGE = format('row security hides rows of %s from %I', tbl, current_user),
                HINT = 'Run this script as a role that has BYPASSRLS and the rights of the owner.';
        END IF;
        IF NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = tbl AND polname = 'landlord_adopt') THEN
            CALL pg_temp.briefly(ARRAY[tbl],
                format('CREATE POLICY landlord_adopt ON %s TO %s USING (landlord.is_exempt(%1$L))', tbl, owner));
        END IF;
    END LOOP;
END $$;

CREATE OR REPLACE PROCEDURE pg_temp.stop_seeing_all_rows() LANGUAGE plpgsql AS $$
DECLARE
    tbl regclass;
BEGIN
    FOREACH tbl IN ARRAY ARRAY(SELECT polrelid FROM pg_policy WHERE polname = 'landlord_adopt') LOOP
        CALL pg_temp.briefly(ARRAY[tbl], format('DROP POLICY landlord_adopt ON %s', tbl));
    END LOOP;
END $$;

-- Stops the script if `query` finds a row.
CREATE OR REPLACE PROCEDURE pg_temp.require_none(tables regclass[], query text, problem text, remedy text)
    LANGUAGE plpgsql AS $$
DECLARE
    total bigint;
BEGIN
    CALL pg_temp.see_all_rows(tables);
    EXECUTE format('SELECT count(*) FROM (%s) AS found', query) INTO total;
    IF total > 0 THEN
        RAISE check_violation USING MESSAGE = format('%s: %s', problem, total), HINT = remedy || ' Then run this script again.',
            DETAIL = format(E'This lists them:\n%s%s;',
                (SELECT 'SET landlord.adopting = on; ' FROM unnest(tables) t WHERE row_security_active(t) LIMIT 1), query);
    END IF;
END $$;

CREATE OR REPLACE PROCEDURE pg_temp.require_tenant(tbl regclass, col name) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM landlord.protected_value(tbl, col); -- It fails for a type that cannot be protected.
    IF NOT pg_temp.is_not_null(tbl, col) AND NOT EXISTS (SELECT FROM pg_policy WHERE polrelid = tbl AND polname = 'landlord_tenant') THEN
        CALL pg_temp.require_none(ARRAY[tbl], format('SELECT * FROM %s WHERE %I IS NULL', tbl, col),
            format('rows of %s that belong to no tenant, and that no tenant would see', tbl),
            format('Set their %I or delete them. If tenants share the table, put landlord:ignore in its comment and print a new script.', col));
    END IF;
END $$;

CREATE OR REPLACE PROCEDURE pg_temp.require_same_tenant(
    tbl regclass, col name, key name, target regclass, query text, beside name DEFAULT NULL) LANGUAGE plpgsql AS $$
BEGIN
    IF pg_temp.is_unscoped_key(tbl, col, key, beside) THEN
        CALL pg_temp.require_none(ARRAY[tbl, target], query,
            format('rows of %s that cross tenants, as %I leads to another tenant''s row of %s', tbl, key, target),
            'Correct or delete them. If the key is meant to cross tenants, put landlord:ignore in its comment and print a new script.');
    END IF;
END $$;

CREATE OR REPLACE PROCEDURE pg_temp.add_column(tbl regclass, col name, commands text) LANGUAGE plpgsql AS $$
BEGIN
    IF pg_temp.is_not_null(tbl, col) IS NULL THEN
        CALL pg_temp.briefly(ARRAY[tbl], format('SELECT pg_temp.add_harmlessly(%L, %L, %L)', tbl, col, commands));
    END IF;
END $$;

-- Fills a table's own rows, 20 pages to a transaction. Its triggers and rules are off only inside each transaction,
-- so they miss no write of the application's and see none of these.
CREATE OR REPLACE PROCEDURE pg_temp.fill_pages(tbl regclass, col name, tenant text) LANGUAGE plpgsql AS $$
DECLARE
    disable text;
    enable text;
BEGIN
    FOR page IN 0 .. pg_relation_size(tbl) / current_setting('block_size')::int - 1 BY 20 LOOP
        SELECT string_agg(format('ALTER TABLE ONLY %s DISABLE %s;', tbl, what), ''),
            string_agg(format('ALTER TABLE ONLY %s ENABLE %s %s;', tbl, CASE mode WHEN 'A' THEN 'ALWAYS' END, what), '')
        INTO disable, enable
        FROM (
            SELECT format('TRIGGER %I', tgname), tgenabled FROM pg_trigger
            WHERE tgrelid = tbl AND NOT tgisinternal AND tgtype & 16 <> 0 AND tgname <> 'zz_landlord_fill'
            UNION ALL
            SELECT format('RULE %I', rulename), ev_enabled FROM pg_rewrite WHERE ev_class = tbl AND ev_type = '2'
        ) AS on_update (what, mode) WHERE mode IN ('O', 'A');
        CALL pg_temp.briefly(CASE WHEN disable IS NULL THEN '{}' ELSE ARRAY[tbl] END, format(
            'SET CONSTRAINTS ALL IMMEDIATE; %s UPDATE ONLY %s AS new SET %I = %s
             WHERE ctid >= ''(%s,0)'' AND ctid < ''(%s,0)'' AND %3$I IS NULL AND %4$s IS NOT NULL; %7$s',
            disable, tbl, col, tenant, page, page + 20, enable));
    END LOOP;
END $$;

-- Adds the trigger that fills new rows, fills the old ones, and makes the column NOT NULL with no scan under a lock.
CREATE OR REPLACE PROCEDURE pg_temp.backfill(tbl regclass, col name, parents regclass[], tenant text, add_trigger text)
    LANGUAGE plpgsql AS $$
DECLARE
    part regclass;
    unfilled bigint;
    unfilled_before bigint;
BEGIN
    IF pg_temp.is_not_null(tbl, col) THEN
        RETURN;
    END IF;
    RAISE INFO 'filling %.%', tbl, quote_ident(col);
    CALL pg_temp.see_all_rows(tbl || parents);
    IF NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = tbl AND tgname = 'zz_landlord_fill') THEN
        CALL pg_temp.briefly(ARRAY[tbl], add_trigger);
    END IF;
    LOOP -- A row may have to wait for another row of the same table.
        FOREACH part IN ARRAY ARRAY(SELECT oid FROM pg_temp.tree(tbl) WHERE relkind = 'r') LOOP
            CALL pg_temp.fill_pages(part, col, tenant);
        END LOOP;
        EXECUTE format('SELECT count(*) FROM %s WHERE %I IS NULL', tbl, col) INTO unfilled;
        EXIT WHEN unfilled = 0 OR unfilled >= unfilled_before;
        unfilled_before := unfilled;
    END LOOP;
    IF unfilled > 0 THEN
        CALL pg_temp.require_tenant(tbl, col);
    END IF;
    IF NOT pg_temp.has_constraint(tbl, 'landlord_has_tenant') THEN
        CALL pg_temp.briefly(ARRAY[tbl], format('ALTER TABLE %s ADD CONSTRAINT landlord_has_tenant CHECK (%I IS NOT NULL) NOT VALID', tbl, col));
    END IF;
    CALL pg_temp.validate(tbl, 'landlord_has_tenant');
    CALL pg_temp.briefly(ARRAY[tbl], format('ALTER TABLE %s ALTER %I SET NOT NULL; ALTER TABLE %1$s DROP CONSTRAINT landlord_has_tenant', tbl, col));
    EXECUTE format('ANALYZE %s (%I)', tbl, col);
END $$;

-- The commands, for \gexec, that build an index concurrently, in place of one that a failed build left invalid.
-- A partitioned table takes over its partitions' indexes, and so builds nothing under its lock.
CREATE OR REPLACE FUNCTION pg_temp.build_index(
    tbl regclass, index_name name, kind text, definition text,
    replaces text DEFAULT NULL, col name DEFAULT NULL, as_constraint text DEFAULT NULL) RETURNS SETOF text
    LANGUAGE plpgsql AS $$
DECLARE
    leaf regclass;
    leaf_index name;
    existing record;
    attach text := '';
BEGIN
    IF replaces IS NOT NULL AND NOT pg_temp.is_unscoped_index(replaces, col) OR EXISTS (
        SELECT FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = tbl AND relname = index_name AND indisvalid
    ) THEN
        RETURN;
    END IF;
    RAISE INFO 'building % on %', quote_ident(index_name), tbl;
    FOREACH leaf IN ARRAY pg_temp.leaves(tbl) LOOP
        leaf_index := CASE leaf WHEN tbl THEN index_name ELSE left(md5(leaf::text || index_name), 8) || '_' || index_name END;
        SELECT indexrelid::regclass AS name, indisvalid INTO existing
        FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE indrelid = leaf AND relname = leaf_index;
        IF NOT existing.indisvalid THEN
            RETURN NEXT format('DROP INDEX CONCURRENTLY %s', existing.name);
        END IF;
        IF existing.indisvalid IS NOT TRUE THEN
            RETURN NEXT format('CREATE %s CONCURRENTLY %I ON %s %s', kind, leaf_index, leaf, definition);
        END IF;
        attach := attach || format('ALTER TABLE %s ADD UNIQUE USING INDEX %I; ', leaf, leaf_index);
    END LOOP;
    IF (SELECT relkind FROM pg_class WHERE oid = tbl) = 'p' THEN
        RETURN NEXT format('CALL pg_temp.briefly(%L, %L)', ARRAY[tbl], CASE WHEN as_constraint IS NULL
            THEN format('CREATE %s %I ON %s %s', kind, index_name, tbl, definition)
            ELSE attach || format('ALTER TABLE %s ADD CONSTRAINT %I %s', tbl, index_name, as_constraint) END);
    END IF;
END $$;

-- Adds a foreign key NOT VALID, validates it while writes go on, and runs `swap`, which puts it in the old one's place.
-- With no `swap` the old one stays. A partitioned table takes over its partitions' keys.
CREATE OR REPLACE PROCEDURE pg_temp.scope_foreign_key(
    tbl regclass, col name, key name, target regclass, new_key name, definition text, swap text DEFAULT NULL)
    LANGUAGE plpgsql AS $$
DECLARE
    add CONSTANT text := 'ALTER TABLE %s ADD CONSTRAINT %I %s %s';
    -- Rows that the old key never checked may have no parent at all.
    was_valid boolean := (SELECT convalidated FROM pg_constraint WHERE conrelid = tbl AND conname = key);
    leaf regclass;
BEGIN
    IF NOT pg_temp.is_unscoped_key(tbl, col, key, CASE WHEN swap IS NULL THEN new_key END) THEN
        RETURN;
    END IF;
    RAISE INFO 'scoping % on %', quote_ident(key), tbl;
    CALL pg_temp.see_all_rows(ARRAY[tbl, target]);
    FOREACH leaf IN ARRAY CASE WHEN was_valid THEN pg_temp.leaves(tbl) ELSE '{}' END LOOP
        EXIT WHEN leaf <> tbl AND pg_temp.has_constraint(tbl, new_key);
        IF NOT pg_temp.has_constraint(leaf, new_key) THEN
            CALL pg_temp.briefly(ARRAY[target, leaf], format(add, leaf, new_key, definition, 'NOT VALID'), 'SHARE ROW EXCLUSIVE');
        END IF;
        CALL pg_temp.validate(leaf, new_key);
    END LOOP;
    IF NOT pg_temp.has_constraint(tbl, new_key) THEN
        CALL pg_temp.briefly(ARRAY[target, tbl], format(add, tbl, new_key, definition, CASE WHEN NOT was_valid THEN 'NOT VALID' END), 'ACCESS EXCLUSIVE');
    END IF;
    IF swap IS NOT NULL THEN
        CALL pg_temp.briefly(ARRAY[target, tbl], swap, 'ACCESS EXCLUSIVE');
    END IF;
END $$;

-- Runs `swap`, which replaces a unique key, unless that would break an ON CONFLICT or lock a large table for long.
CREATE OR REPLACE PROCEDURE pg_temp.scope_unique_key(tbl regclass, col name, old_index text, swap text, builds boolean DEFAULT false)
    LANGUAGE plpgsql AS $$
DECLARE
    callers text;
BEGIN
    IF NOT pg_temp.is_unscoped_index(old_index, col) OR current_setting('landlord.keep_old_keys')::boolean THEN
        RETURN;
    END IF;
    SELECT string_agg(DISTINCT p.oid::regprocedure::text, ', ') INTO callers
    FROM pg_proc p,
        regexp_matches(lower(replace(coalesce(pg_get_function_sqlbody(p.oid), prosrc), '"', '')),
            'insert\s+into\s+(?:\w+\.)?(\w+)[^;]*\mon\s+conflict\s*\(([^)]*)\)', 'g') AS upsert
    WHERE p.oid >= 16384 AND upsert[1] = (SELECT lower(relname) FROM pg_class WHERE oid = tbl)
        AND ARRAY(SELECT regexp_split_to_table(regexp_replace(upsert[2], '\s', '', 'g'), ',') ORDER BY 1) = ARRAY(
            SELECT lower(translate(pg_get_indexdef(indexrelid, n, true), '" )', ''))
            FROM pg_index, generate_series(1, indnkeyatts) n WHERE indexrelid = old_index::regclass ORDER BY 1);
    IF callers IS NOT NULL THEN
        RAISE WARNING '% still spans tenants, as ON CONFLICT in % needs it', old_index, callers
            USING HINT = format('Add %I to that ON CONFLICT, and run this script again.', col);
    ELSIF builds AND NOT current_setting('landlord.long_locks')::boolean
        AND (SELECT sum(pg_relation_size(oid)) FROM pg_temp.tree(tbl)) > 4 * 1024 * 1024
    THEN
        RAISE WARNING '% still spans tenants, as it can only be built while % is locked', old_index, tbl
            USING HINT = 'At a quiet time, run this script with -v long_locks=on.';
    ELSE
        CALL pg_temp.briefly(ARRAY[tbl], swap);
    END IF;
END $$;

CREATE OR REPLACE PROCEDURE pg_temp.protect(tbl regclass, col name) LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (
        SELECT FROM pg_temp.tree(tbl) t WHERE relkind <> 'f' AND NOT (relrowsecurity AND relforcerowsecurity
            AND EXISTS (SELECT FROM pg_policy WHERE polrelid = t.oid AND polname = 'landlord_tenant'))
    ) THEN
        RAISE INFO 'protecting %', tbl;
        CALL pg_temp.briefly(ARRAY[tbl], format('SELECT landlord.protect(%L, %L)', tbl, col));
    END IF;
END $$;

-- For a command on something that another role may own.
CREATE OR REPLACE PROCEDURE pg_temp.if_owner(relation regclass, command text) LANGUAGE plpgsql AS $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = relation);
BEGIN
    IF pg_has_role(owner, 'USAGE') THEN
        CALL pg_temp.briefly('{}', command);
    ELSE
        RAISE WARNING 'only % can run: %', owner, command;
    END IF;
END $$;
