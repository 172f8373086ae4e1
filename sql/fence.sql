-- The functions of a move's fence: see src/manage/lifecycle/rows/fence.rs. A database that was fenced earlier may
-- have only some of them.
--
-- Landlord's own connections set landlord.past_fence. The fence prevents accidents, not attacks: whoever
-- sets it loses only their own writes.

SELECT pg_advisory_xact_lock(hashtext('landlord_fence'));

DO $do$
BEGIN
    IF to_regnamespace('landlord_fence') IS NULL THEN
        CREATE SCHEMA landlord_fence;
        CREATE FUNCTION landlord_fence.refuse() RETURNS trigger
        LANGUAGE plpgsql SET search_path = pg_catalog AS $$
        BEGIN
            IF current_setting('landlord.past_fence', true) = 'on' THEN
                RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
            END IF;
            RAISE object_not_in_prerequisite_state USING
                MESSAGE = 'this tenant is moving or has moved to another database';
        END $$;
    END IF;

    -- For a table with no tenant column. The argument is a query that tells from the old and the new row
    -- whether either is a fenced tenant's.
    IF to_regproc('landlord_fence.refuse_by_parent') IS NULL THEN
        CREATE FUNCTION landlord_fence.refuse_by_parent() RETURNS trigger
        LANGUAGE plpgsql SET search_path = pg_catalog AS $$
        DECLARE
            is_fenced boolean;
        BEGIN
            IF current_setting('landlord.past_fence', true) IS DISTINCT FROM 'on' THEN
                BEGIN
                    EXECUTE TG_ARGV[0] INTO is_fenced USING OLD, NEW;
                -- The writer may not read the parent, or a migration has renamed it. The fence stays for
                -- good, so it must not stop the writes of tenants that never moved.
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
            END IF;
            IF is_fenced THEN
                RAISE object_not_in_prerequisite_state USING
                    MESSAGE = 'this tenant is moving or has moved to another database';
            END IF;
            RETURN CASE TG_OP WHEN 'DELETE' THEN OLD ELSE NEW END;
        END $$;
    END IF;

    -- The gate of a move: see src/manage/lifecycle/rows/change_log.rs. The arguments are the key of its lock, the oid
    -- of its sequence and, for a table with no tenant column, a query as above.
    IF to_regproc('landlord_fence.pass_gate') IS NULL THEN
        CREATE FUNCTION landlord_fence.pass_gate() RETURNS trigger
        LANGUAGE plpgsql SET search_path = pg_catalog AS $$
        DECLARE
            is_moving boolean := TG_NARGS = 2;
        BEGIN
            IF current_setting('landlord.past_fence', true) = 'on' THEN
                RETURN NULL;
            ELSIF NOT is_moving THEN
                BEGIN
                    EXECUTE TG_ARGV[2] INTO is_moving USING OLD, NEW;
                EXCEPTION WHEN OTHERS THEN
                    NULL;
                END;
            END IF;
            IF is_moving THEN
                PERFORM pg_advisory_xact_lock_shared(TG_ARGV[0]::bigint);
                IF pg_sequence_last_value(TG_ARGV[1]::oid) = 1 THEN
                    RAISE object_not_in_prerequisite_state USING
                        MESSAGE = 'this tenant is moving or has moved to another database';
                END IF;
            END IF;
            RETURN NULL;
        END $$;
    END IF;
END $do$;
