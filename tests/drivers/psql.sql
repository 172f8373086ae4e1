-- psql: settings, savepoints after errors, cursors, COPY and the describe commands.
\set ON_ERROR_STOP on
set timezone = 'Europe/Paris';
select count(*), min(tenant_id), current_setting('TimeZone') from orders;

\set ON_ERROR_STOP off
\set ON_ERROR_ROLLBACK on
begin;
insert into notes values (1);
insert into orders values (2, 99);
\echo :LAST_ERROR_SQLSTATE
insert into notes values (2);
commit;
\set ON_ERROR_STOP on

\set FETCH_COUNT 2
select id from orders where id > 7 order by 1;
\unset FETCH_COUNT

\copy notes (n) from stdin
3
\.
\copy (select max(id) from orders) to stdout
select tenant_id from orders \gdesc
\dt orders
