DO $landlord$
-- Makes a temporary table for the rows of the COPY that follows, unless that can go to its own table.
DECLARE
    path pg_catalog.text := pg_catalog.current_setting('search_path');
    target pg_catalog.oid := {table}::pg_catalog.regclass;
    copied_into pg_catalog.text := {copied_into};
    listed pg_catalog.name[];
    in_condition pg_catalog.name[];
    relation pg_catalog.pg_class;
    field pg_catalog.record;
    fields pg_catalog.text[] := '{}';
    changes pg_catalog.text[] := '{ADD CONSTRAINT {stage} CHECK (true)}';
    stage pg_catalog.oid;
    spare pg_catalog.text;
BEGIN
    IF NOT pg_catalog.row_security_active(target) AND pg_catalog.to_regclass(copied_into) OPERATOR(pg_catalog.=) target THEN
        RETURN;
    END IF;
    PERFORM pg_catalog.set_config('search_path', 'pg_catalog, pg_temp', true);
    SELECT * INTO relation FROM pg_class WHERE oid = target;
    listed := ARRAY(SELECT (parse_ident(word))[1] FROM unnest({listed}) AS word);
    in_condition := ARRAY(SELECT (parse_ident(word))[1] FROM unnest({in_condition}) AS word);
    FOR field IN
        SELECT attname, attgenerated <> '' AS is_generated, attname = ANY (listed) AS is_listed,
            CASE WHEN attidentity = '' THEN pg_get_expr(adbin, adrelid)
                ELSE format('nextval(%L)', pg_get_serial_sequence(target::regclass::text, attname)) END AS default_value
        FROM pg_attribute LEFT JOIN pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = target AND attnum > 0 AND NOT attisdropped
            AND (attname = ANY (listed) OR attgenerated = '' AND (listed = '{}' OR attname = ANY (in_condition)))
        ORDER BY attnum
    LOOP
        IF field.is_generated THEN
            RAISE invalid_column_reference USING MESSAGE = format('column "%s" is a generated column', field.attname),
                DETAIL = 'Generated columns cannot be used in COPY.';
        ELSIF NOT has_column_privilege(target, field.attname, 'INSERT') THEN
            RAISE insufficient_privilege USING MESSAGE = format('permission denied for table %s', relation.relname);
        END IF;
        -- The row type gives each column's type, length and collation, and takes no right to read the table.
        fields := fields || format('(NULL::%s).%I', relation.reltype::regtype, field.attname);
        IF field.default_value IS NOT NULL AND ({marks_defaults} OR listed <> '{}' AND NOT field.is_listed) THEN
            changes := changes || format('ALTER %I SET DEFAULT %s', field.attname, field.default_value);
        END IF;
    END LOOP;

    IF current_setting('transaction_read_only') = 'on' THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'cannot execute COPY FROM in a read-only transaction';
    ELSIF EXISTS (SELECT FROM pg_rewrite WHERE ev_class = target AND ev_type = '3' AND ev_enabled <> 'D') THEN
        RAISE feature_not_supported USING HINT = 'Use INSERT, or a trigger in place of the rule.', MESSAGE = format(
            'COPY into %s, which has row-level security, runs as an INSERT and would fire its rules', relation.relname);
    ELSIF NOT has_database_privilege(current_database(), 'TEMPORARY') THEN
        RAISE insufficient_privilege USING
            MESSAGE = format('COPY into %s, which has row-level security, needs a temporary table', relation.relname),
            HINT = format('Run GRANT TEMPORARY ON DATABASE %I TO %I.', current_database(), current_user);
    END IF;
    spare := '{stage}_' || left(encode(sha256(textsend(concat(current_user, fields, changes))), 'hex'), 32);
    PERFORM set_config('landlord.spare_stage', spare, true);
    IF to_regclass('pg_temp.' || spare) IS NULL THEN
        EXECUTE format('CREATE TEMP TABLE {stage} USING heap ON COMMIT DROP AS SELECT %s WITH NO DATA', array_to_string(fields, ', '));
        EXECUTE format('ALTER TABLE pg_temp.{stage} %s', array_to_string(changes, ', '));
    ELSE
        EXECUTE format('ALTER TABLE pg_temp.%1$I RENAME CONSTRAINT %1$I TO {stage}', spare);
        EXECUTE format('ALTER TABLE pg_temp.%I RENAME TO {stage}', spare);
    END IF;
    stage := to_regclass('pg_temp.{stage}');
    IF copied_into <> 'pg_temp.{stage}' THEN
        EXECUTE format('ALTER TABLE pg_temp.{stage} RENAME TO %I', relation.relname);
    END IF;
    PERFORM set_config('search_path', path, true);
    IF (pg_catalog.to_regclass(copied_into) OPERATOR(pg_catalog.=) stage) IS NOT TRUE
        OR relation.relname OPERATOR(pg_catalog.=) '{stage}'
    THEN
        RAISE feature_not_supported USING HINT = 'Take pg_temp out of search_path.', MESSAGE = pg_catalog.format(
            'COPY into %s, which has row-level security, cannot reach its temporary table', relation.relname);
    END IF;
END
$landlord$
