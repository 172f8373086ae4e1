-- The schemas that may hold a tenant's rows. $1 those of other tenants; $2 the tenant's own, or null.
SELECT oid, nspname::text FROM pg_namespace
WHERE nspname !~ '^pg_'
  AND nspname NOT IN ('information_schema', 'landlord', 'landlord_catalog', 'landlord_fence', 'landlord_migrations')
  AND nspname <> ALL ($1::text[])
  -- Also the schemas that other tenants have moved out of.
  AND (nspname = $2::text OR coalesce(obj_description(oid, 'pg_namespace'), '') NOT LIKE 'landlord tenant %')
