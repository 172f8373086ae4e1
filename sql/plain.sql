-- landlord.tenant_id() and landlord.claim() for a database with no seal key: they believe the settings.

CREATE OR REPLACE FUNCTION landlord.tenant_id() RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN nullif(current_setting(landlord.tenant_setting(), true), '');

CREATE OR REPLACE FUNCTION landlord.claim(setting text) RETURNS text
    LANGUAGE sql STABLE PARALLEL SAFE
    RETURN nullif(current_setting(setting, true), '');
