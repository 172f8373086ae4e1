SELECT objoid, objsubid::int2 FROM pg_description
WHERE objoid >= 16384 AND objsubid > 0 AND description ILIKE '%landlord:tenant%'
