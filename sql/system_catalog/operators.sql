-- Operators and casts that users made. A cast has no symbol.
SELECT oprname::text, oprcode::oid, oprleft, oprright FROM pg_operator WHERE oid >= 16384 AND oprcode <> 0
UNION ALL
SELECT NULL, castfunc, castsource, casttarget FROM pg_cast WHERE oid >= 16384 AND castfunc <> 0
