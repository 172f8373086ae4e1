SELECT oid, polrelid, polname::text, polcmd, polpermissive, polroles, polqual::text, polwithcheck::text
FROM pg_policy ORDER BY polname
