DO $landlord$
-- Inserts the rows that the COPY before it has put in a temporary table, if it has, and says how many.
DECLARE
    stage pg_catalog.regclass := conrelid FROM pg_catalog.pg_constraint
        WHERE conname OPERATOR(pg_catalog.=) '{stage}' AND connamespace OPERATOR(pg_catalog.=) pg_catalog.pg_my_temp_schema();
    fields pg_catalog.text;
    inserted pg_catalog.int8;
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
    DROP TABLE pg_temp.{stage};
    RAISE INFO '{inserted}%', inserted;
END
$landlord$
