-- The same rows three times: unprotected, under a plain policy, and to be put under the seal.
-- Tenants 1 to 1,000 have 100 rows each, and the rest up to 100,000 have one.
create role app login;
create role migrator login;
grant create on database app to migrator;
grant create on schema public to migrator;
set role migrator;

create table unprotected (id bigint primary key, tenant_id bigint not null, total int not null);
insert into unprotected
select 100 * tenant + n, tenant, n
from generate_series(1, 100000) tenant, generate_series(0, case when tenant <= 1000 then 99 else 0 end) n;

create table protected (like unprotected including all);
insert into protected table unprotected;
alter table protected enable row level security;
alter table protected force row level security;
create policy own_rows on protected using (tenant_id = current_setting('app.tenant_id')::bigint);

create table sealed (like unprotected including all);
insert into sealed table unprotected;

-- 10 MB to read, and a table that discards what is copied in, so that the disk plays no part.
create table wide as select repeat('x', 999) as line from generate_series(1, 10000);
create table sink (line text);
create function discard_row() returns trigger language plpgsql as 'begin return null; end';
create trigger discard_row before insert on sink for each row execute function discard_row();

grant all on all tables in schema public to app;
reset role;
vacuum (freeze, analyze);
checkpoint;
