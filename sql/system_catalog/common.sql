-- 2200 is the schema public.
SELECT classoid::regclass::text, objoid FROM pg_description
WHERE (objoid >= 16384 OR objoid = 2200) AND objsubid = 0 AND description ILIKE '%landlord:common%'
