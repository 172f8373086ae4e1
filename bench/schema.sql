-- The same rows twice: unprotected, and under a plain policy. Tenant 1 has the ids below 200, and tenant 2 the rest.
create role app login;
create role migrator login;
grant create on database app to migrator;
grant create on schema public to migrator;
set role migrator;

create table unprotected (id bigint primary key, tenant_id bigint not null, total int not null);
insert into unprotected
select id, id / 200 + 1, id % 100 from generate_series(1, 299) id;
comment on table unprotected is 'landlord:ignore';

create table protected (like unprotected including all);
insert into protected table unprotected;
alter table protected enable row level security;
alter table protected force row level security;
create policy own_rows on protected using (tenant_id = current_setting('app.tenant_id')::bigint);

-- 10 MB to read, and a table that discards what is copied in, so that the disk plays no part.
create table wide as select repeat('x', 999) as line from generate_series(1, 10000);
create table sink (line text);
create function discard_row() returns trigger language plpgsql as 'begin return null; end';
create trigger discard_row before insert on sink for each row execute function discard_row();

grant all on all tables in schema public to app;
reset role;
vacuum (freeze, analyze);
checkpoint;
