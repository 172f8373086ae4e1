-- landlord.tenant_id() for a database with no seal key: it believes the setting.

CREATE OR REPLACE FUNCTION landlord.tenant_id() RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN nullif(current_setting(landlord.tenant_setting(), true), '');
