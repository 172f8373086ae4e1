DO $landlord$
-- Inserts the rows that the COPY before it has put in a temporary table, if it has, and says how many.
DECLARE
    stage pg_catalog.regclass := conrelid FROM pg_catalog.pg_constraint
        WHERE conname OPERATOR(pg_catalog.=) '{stage}' AND connamespace OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema();
    fields pg_catalog.text;
    inserted pg_catalog.int8;
    dropped pg_catalog.text := pg_catalog.current_setting('landlord.dropped_stages', true);
    spare pg_catalog.text := pg_catalog.current_setting('landlord.spare_stage', true);
BEGIN
    IF stage IS NULL THEN
        RETURN;
    ELSIF pg_catalog.to_regclass('pg_temp.{stage}') IS NULL THEN
        EXECUTE pg_catalog.format('ALTER TABLE %s RENAME TO {stage}', stage);
    END IF;
    fields := pg_catalog.string_agg(pg_catalog.quote_ident(attname), ', ' ORDER BY attnum) FROM pg_catalog.pg_attribute
        WHERE attrelid OPERATOR(pg_catalog.=) stage AND attnum OPERATOR(pg_catalog.>) 0;
    -- COPY only appends to a table that is new in its transaction, so a scan returns the rows in their order.
    EXECUTE pg_catalog.format(
        CASE WHEN fields IS NULL THEN 'INSERT INTO %s SELECT FROM pg_temp.{stage}'
            ELSE 'INSERT INTO %s (%s) OVERRIDING SYSTEM VALUE SELECT * FROM pg_temp.{stage}' END,
        {table}::pg_catalog.regclass, fields);
    GET DIAGNOSTICS inserted = ROW_COUNT;
    -- A dropped table keeps its locks until the commit, so a transaction of many COPYs uses its tables again.
    IF COALESCE(pg_catalog.length(dropped), 0) OPERATOR(pg_catalog.<) 4 THEN
        DROP TABLE pg_temp.{stage};
        PERFORM pg_catalog.set_config('landlord.dropped_stages', pg_catalog.concat(dropped, '|'), true);
    ELSE
        TRUNCATE pg_temp.{stage};
        EXECUTE pg_catalog.format('ALTER TABLE pg_temp.{stage} RENAME CONSTRAINT {stage} TO %I', spare);
        EXECUTE pg_catalog.format('ALTER TABLE pg_temp.{stage} RENAME TO %I', spare);
    END IF;
    RAISE INFO '{inserted}%', inserted;
END
$landlord$
