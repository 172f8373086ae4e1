-- pgbench: a wrong answer divides by zero, which aborts the run.
\set id random(1, 10)
select tenant_id as tenant from orders where id = :id \gset
\set checked 1 / case when :tenant = 1 then 1 else 0 end
begin;
select 1 / (count(*) = 10)::int from orders;
insert into notes values (:id);
commit;
