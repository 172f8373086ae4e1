-- Runs a query as a foreign key's action would: see src/manage/lifecycle/rows/unfiltered.rs. All of it is temporary.
DO $do$
BEGIN
    IF to_regclass('pg_temp.landlord_query') IS NOT NULL THEN
        RETURN;
    END IF;
    CREATE TEMP TABLE landlord_query (
        id bigint PRIMARY KEY,
        parent bigint REFERENCES landlord_query ON UPDATE CASCADE,
        query text,
        answer text
    );
    INSERT INTO pg_temp.landlord_query VALUES (0, 0);

    -- With row_security off, a query to which a policy still applies fails, and does not miss rows.
    CREATE FUNCTION pg_temp.landlord_answer() RETURNS trigger LANGUAGE plpgsql SET row_security = off AS $$
    BEGIN
        EXECUTE NEW.query INTO NEW.answer;
        RETURN NEW;
    END $$;
    CREATE TRIGGER answer BEFORE UPDATE OF parent ON pg_temp.landlord_query
        FOR EACH ROW EXECUTE FUNCTION pg_temp.landlord_answer();

    CREATE FUNCTION pg_temp.landlord_unfiltered(text) RETURNS text LANGUAGE plpgsql AS $$
    DECLARE
        result text;
    BEGIN
        UPDATE pg_temp.landlord_query SET id = id + 1, query = $1, answer = NULL;
        SELECT answer INTO STRICT result FROM pg_temp.landlord_query WHERE parent = id;
        RETURN result;
    END $$;
END $do$
