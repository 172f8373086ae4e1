-- Rules, and the queries of views. The columns are those of attachments.sql.
SELECT ev_class, CASE ev_type WHEN '1' THEN 'r' WHEN '2' THEN 'w' WHEN '3' THEN 'a' ELSE 'd' END, 0::oid,
    '(' || ev_qual::text || ' ' || ev_action::text || ')', 0::int2
FROM pg_rewrite WHERE oid >= 16384 AND ev_enabled <> 'D'
