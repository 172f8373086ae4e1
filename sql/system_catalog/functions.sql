-- A body of more than 4 MiB is left out, which makes the function unreadable.
SELECT p.oid, pronamespace, proname::text, proowner, provolatile, prosecdef,
    CASE WHEN p.oid < 16384 THEN 'built in' WHEN prokind = 'a' THEN 'aggregate' ELSE lanname::text END,
    CASE WHEN p.oid < 16384 THEN NULL WHEN lanname = 'c' THEN probin
        WHEN lanname IN ('sql', 'plpgsql') AND octet_length(prosrc) <= 4194304 THEN prosrc END,
    CASE WHEN p.oid >= 16384 THEN prosqlbody::text END,
    CASE WHEN p.oid >= 16384 THEN proargdefaults::text END,
    coalesce(proconfig, '{}'), prorettype,
    CASE WHEN p.oid < 16384 THEN '{}' ELSE ARRAY(SELECT unnest(coalesce(proallargtypes, proargtypes::oid[]))) END,
    CASE WHEN p.oid < 16384 THEN '{}'
        WHEN prokind <> 'a' AND lanname = 'internal' THEN ARRAY(SELECT oid FROM pg_proc WHERE oid < 16384 AND prosrc = p.prosrc)
        WHEN prokind <> 'a' THEN '{}' ELSE (
        SELECT array_remove(ARRAY[aggtransfn, aggfinalfn, aggcombinefn, aggserialfn, aggdeserialfn,
            aggmtransfn, aggminvtransfn, aggmfinalfn]::oid[], 0::oid)
        FROM pg_aggregate WHERE aggfnoid = p.oid) END,
    CASE WHEN p.oid < 16384 THEN '{}' ELSE ARRAY(SELECT unnest(proargtypes::oid[])) END, pronargdefaults, provariadic <> 0
FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE pronamespace NOT IN (SELECT oid FROM pg_namespace WHERE starts_with(nspname, 'pg_temp_'))
